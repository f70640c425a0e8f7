{{- if .Values.service.enabled }}
{{- range include "sidelane.namespaces" . | fromJsonArray }}
---
apiVersion: v1
kind: Service
{{ include "sidelane.metadata" (dict "root" $ "namespace" . "name" (include "sidelane.serviceName" $)) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: {{ $.Values.service.publishNotReadyAddresses }}
  selector:
    sidelane/inject: {{ include "sidelane.instance" $ | quote }}
  ports:
    {{- with include "sidelane.peerPort" (dict "root" $ "serves" (include "sidelane.hasService" $.Values.config)) }}
    - {name: peer, port: {{ . }}}
    {{- end }}
    - {name: admin, port: {{ $.Values.ports.admin }}}
{{- end }}
{{- end }}
