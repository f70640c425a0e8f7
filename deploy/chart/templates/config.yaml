{{- range include "sidelane.namespaces" . | fromJsonArray }}
---
apiVersion: v1
kind: ConfigMap
{{ include "sidelane.metadata" (dict "root" $ "namespace" .) }}
  annotations:
    sidelane/chart: {{ quote $.Chart.Name }}
    sidelane/restart-checksum: {{ include "sidelane.restartChecksum" $ | quote }}
data:
  sidelane.ini: |
    {{- include "sidelane.ini" $ | nindent 4 }}
{{- end }}
{{- if .Values.preload.enabled }}
{{- range include "sidelane.namespaces" . | fromJsonArray }}
---
{{- /* Kubernetes leaves $(NAME) as literal text if NAME is undefined, so envFrom defines these first. */}}
apiVersion: v1
kind: ConfigMap
{{ include "sidelane.metadata" (dict "root" $ "namespace" . "name" (include "sidelane.preload" $ | fromYaml).defaults.configMapRef.name) }}
data:
  LD_PRELOAD: ""
  SIDELANE_FORMER_PRELOAD: ""
{{- end }}
{{- end }}
