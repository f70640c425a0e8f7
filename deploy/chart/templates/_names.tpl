{{/* Names and labels. */}}

{{- define "sidelane.instance" -}}
{{- if .Values.instance }}
{{- .Values.instance }}
{{- else if eq .Chart.Name "sidelane" }}
{{- .Release.Name }}
{{- else }}
{{- $instance := printf "%s-%s" .Release.Name (.Chart.Name | lower | replace "_" "-") }}
{{- if gt (len $instance) 54 }}
{{- fail (printf "%s is too long for the name of a Service: set instance, to at most 54 characters" $instance) }}
{{- end }}
{{- $instance }}
{{- end }}
{{- end }}

{{- define "sidelane.name" -}}
{{ include "sidelane.instance" . }}-sidelane
{{- end }}

{{/* Unlike other names, a Service's must start with a letter and have no dot. */}}
{{- define "sidelane.serviceName" -}}
{{- $instance := include "sidelane.instance" . | replace "." "-" }}
{{- regexMatch "^[a-z]" $instance | ternary (print $instance "-sidelane") (print "sidelane-" $instance) }}
{{- end }}

{{- define "sidelane.labels" -}}
{{- $labels := dict
  "app.kubernetes.io/name" "sidelane"
  "app.kubernetes.io/instance" (include "sidelane.instance" .)
  "app.kubernetes.io/version" .Chart.AppVersion
  "app.kubernetes.io/managed-by" .Release.Service
  "helm.sh/chart" (printf "sidelane-%s" .Chart.Version | replace "+" "_") }}
{{- mergeOverwrite $labels (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Parameters: root; optionally name, namespace and labels. */}}
{{- define "sidelane.metadata" -}}
metadata:
  name: {{ .name | default (include "sidelane.name" .root) | quote }}
  {{- if and .namespace (ne .namespace .root.Release.Namespace) }}
  namespace: {{ quote .namespace }}
  {{- end }}
  labels: {{- mergeOverwrite (include "sidelane.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 4 }}
{{- end }}

{{/* Returns the namespaces in which this release has pods, as a JSON list. */}}
{{- define "sidelane.namespaces" -}}
{{- concat (list .Release.Namespace) (.Values.namespaces | default list) | uniq | toJson }}
{{- end }}

{{- define "sidelane.secretName" -}}
{{- if and .Values.certManager.issuerRef (eq .Values.credentials.secretName "sidelane") }}
{{- include "sidelane.name" . }}-tls
{{- else }}
{{- .Values.credentials.secretName }}
{{- end }}
{{- end }}
