{{- define "sidelane.workloadPod" -}}
{{- $workload := .Values.workload }}
{{- $labels := omit (include "sidelane.labels" . | fromYaml) "helm.sh/chart" "app.kubernetes.io/version" }}
{{- $labels = mergeOverwrite $labels ($workload.podLabels | default dict) (dict "app.kubernetes.io/instance" (include "sidelane.instance" .)) }}
{{- $spec := pick $workload "terminationGracePeriodSeconds" }}
{{- if not $workload.automountServiceAccountToken }}
  {{- $_ := set $spec "automountServiceAccountToken" false }}
{{- end }}
{{- range $field, $value := pick $workload "serviceAccountName" "securityContext" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "resources" "volumes" "initContainers" "containers" }}
  {{- if $value }}{{ $_ := set $spec $field $value }}{{ end }}
{{- end }}
{{- include "sidelane.podTemplate" (dict "sidelane" . "template" (dict "metadata" (dict "labels" $labels "annotations" $workload.podAnnotations) "spec" $spec)) }}
{{- end }}

{{- if .Values.workload.enabled }}
{{- $instance := include "sidelane.instance" . }}
{{- $own := get (.Values.workload.podAnnotations | default dict) "sidelane/config" }}
apiVersion: apps/v1
kind: Deployment
{{ include "sidelane.metadata" (dict "root" . "name" $instance) }}
spec:
  replicas: {{ .Values.workload.replicas }}
  {{- if regexMatch "^[0-9]+$" (toString .Values.workload.minReadySeconds) }}
  minReadySeconds: {{ .Values.workload.minReadySeconds }}
  {{- else if include "sidelane.hasService" ($own | default .Values.config) }}
  minReadySeconds: 40
  {{- end }}
  {{- with .Values.workload.strategy }}
  strategy: {{ toJson . }}
  {{- end }}
  {{- /* A selector can never change. */}}
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ quote $instance }}
      sidelane/inject: {{ quote $instance }}
  template: {{- include "sidelane.workloadPod" . | nindent 4 }}
{{- end }}
