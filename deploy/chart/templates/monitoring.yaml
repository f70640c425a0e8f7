{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "sidelane.metadata" (dict "root" . "labels" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      sidelane/inject: {{ include "sidelane.instance" . | quote }}
  namespaceSelector:
    matchNames: {{ include "sidelane.namespaces" . }}
  jobLabel: app.kubernetes.io/instance
  podMetricsEndpoints:
    - port: sidelane-admin
      path: /metrics
      {{- /* `service` is a label of the proxy's own. */}}
      honorLabels: true
      {{- with .Values.podMonitor.interval }}
      interval: {{ quote . }}
      {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "sidelane.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "sidelane.metadata" (dict "root" . "name" (print (include "sidelane.name" .) "-dashboard") "labels" (.Values.dashboard.labels | default (dict "grafana_dashboard" "1"))) }}
data:
  sidelane.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
