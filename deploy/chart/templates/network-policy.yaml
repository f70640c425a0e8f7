{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- range include "sidelane.namespaces" . | fromJsonArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "sidelane.metadata" (dict "root" $ "namespace" .) }}
spec:
  podSelector:
    matchLabels:
      sidelane/inject: {{ include "sidelane.instance" $ | quote }}
  policyTypes: [Ingress]
  ingress:
    {{- with include "sidelane.peerPort" (dict "root" $ "serves" true) }}
    - ports: [{port: {{ . }}, protocol: TCP}]
      {{- if $policy.peersFrom }}
      from: {{ toJson $policy.peersFrom }}
      {{- else }}
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ include "sidelane.namespaces" $ }}}
          podSelector:
            matchExpressions: [{key: sidelane/inject, operator: Exists}]
      {{- end }}
    {{- end }}
    - ports: [{port: {{ $.Values.ports.admin }}, protocol: TCP}]
      {{- if $policy.adminFrom }}
      from: {{ toJson $policy.adminFrom }}
      {{- else }}
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      {{- end }}
    {{- range $policy.extraIngress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
