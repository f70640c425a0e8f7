{{- if .Values.configCheck }}
{{- $annotations := dict "sidelane/file" (include "sidelane.ini" .) }}
{{- if .Values.workload.enabled }}
  {{- range $key, $value := (include "sidelane.workloadPod" . | fromYaml).metadata.annotations }}
    {{- if hasPrefix "sidelane/" $key }}{{ $_ := set $annotations $key $value }}{{ end }}
  {{- end }}
{{- end }}
{{- /* By the name of the container that checks each. The workload may have a file of its own. */}}
{{- $files := dict "check" "sidelane/file" }}
{{- if ne (get $annotations "sidelane/file") (include "sidelane.ini" .) }}
  {{- $_ := set $annotations "sidelane/shared-file" (include "sidelane.ini" .) }}
  {{- $_ := set $files "check-shared" "sidelane/shared-file" }}
{{- end }}
{{- $scheduling := merge (pick .Values.workload "nodeSelector" "tolerations") (dict "imagePullSecrets" .Values.imagePullSecrets "affinity" (pick (.Values.workload.affinity | default dict) "nodeAffinity")) }}
apiVersion: batch/v1
kind: Job
{{ include "sidelane.metadata" (dict "root" . "name" (print (include "sidelane.instance" . | trunc 53) "-ini-check")) }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 600
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- merge (dict "app.kubernetes.io/name" "sidelane-check" "sidecar.istio.io/inject" "false") (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{- toYaml $annotations | nindent 8 }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      {{- range $field, $value := $scheduling }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      containers:
        {{- range $name, $_ := $files }}
        - name: {{ $name }}
          {{- include "sidelane.image" $ | nindent 10 }}
          args: [check, /etc/sidelane/sidelane.ini]
          env: {{ include "sidelane.env" $ }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "sidelane.jobResources" $ | nindent 10 }}
          {{- include "sidelane.securityContext" (dict "root" $) | nindent 10 }}
          volumeMounts:
            - {name: {{ $name }}, mountPath: /etc/sidelane, readOnly: true}
        {{- end }}
      volumes:
        {{- range $name, $annotation := $files }}
        - name: {{ $name }}
          downwardAPI:
            items:
              - {path: sidelane.ini, fieldRef: {fieldPath: "metadata.annotations['{{ $annotation }}']"}}
        {{- end }}
{{- end }}
