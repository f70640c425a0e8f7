{{/* Returns those of `names` that belong to `namespace`, as JSON. With another namespace's name,
     its pods could impersonate that namespace's. Parameters: root, namespace, names. */}}
{{- define "sidelane.namesIn" -}}
{{- $names := list }}
{{- range .names }}
  {{- $name := replace "${POD_NAMESPACE}" $.namespace . }}
  {{- $owner := ne $name . | ternary $.namespace $.root.Release.Namespace }}
  {{- range include "sidelane.namespaces" $.root | fromJsonArray }}
    {{- if regexMatch (printf `\.%s(\.svc(\.|$)|$)|/ns/%s(/|$)` . .) $name }}{{ $owner = . }}{{ end }}
  {{- end }}
  {{- if eq $owner $.namespace }}{{ $names = append $names $name }}{{ end }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{- if .Values.certManager.issuerRef }}
{{- $name := include "sidelane.serviceName" . }}
{{- range include "sidelane.namespaces" . | fromJsonArray }}
{{- $names := list $name (print $name "." .) (print $name "." . ".svc") (print $name "." . ".svc.cluster.local") }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "sidelane.metadata" (dict "root" $ "namespace" .) }}
spec:
  secretName: {{ include "sidelane.secretName" $ | quote }}
  issuerRef: {{ toJson $.Values.certManager.issuerRef }}
  dnsNames: {{ concat $names (include "sidelane.namesIn" (dict "root" $ "namespace" . "names" $.Values.certManager.dnsNames) | fromJsonArray) | toJson }}
  {{- with include "sidelane.namesIn" (dict "root" $ "namespace" . "names" $.Values.certManager.uris) | fromJsonArray }}
  uris: {{ toJson . }}
  {{- end }}
  usages: [digital signature, server auth, client auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
{{- end }}
{{- end }}
