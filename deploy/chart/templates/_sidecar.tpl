{{/* The containers and volumes that both the pod template and injection add. */}}

{{- define "sidelane.image" -}}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- with .Values.image.digest }}
{{- $image = printf "%s@%s" $image . }}
{{- end -}}
image: {{ quote $image }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Returns the sidecar's uid, or nothing if the platform assigns it. The capture rules need it. */}}
{{- define "sidelane.user" -}}
{{- $user := .Values.runAsUser }}
{{- if not (kindIs "string" $user) }}
{{- int64 $user }}
{{- else if or .Values.capture (and (eq $user "auto") (not (.Capabilities.APIVersions.Has "security.openshift.io/v1"))) }}
{{- 65532 }}
{{- end }}
{{- end }}

{{/* Parameters: root; optionally capability, which is effective only for uid 0. */}}
{{- define "sidelane.securityContext" -}}
securityContext:
  runAsNonRoot: {{ not .capability }}
  {{- with empty .capability | ternary (include "sidelane.user" .root) "0" }}
  runAsUser: {{ . }}
  {{- end }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
  capabilities:
    drop: [ALL]
    {{- with .capability }}
    add: [{{ . }}]
    {{- end }}
{{- end }}

{{/* For containers that run once. Init containers count towards a pod's QoS class. */}}
{{- define "sidelane.jobResources" -}}
resources:
  requests: {cpu: 250m, memory: 64Mi}
  limits: {cpu: 250m, memory: 64Mi}
{{- end }}

{{/* A quantity of CPU or memory as a plain number, so that 1 and 1000m are the same. */}}
{{- define "sidelane.quantity" -}}
{{- $factors := dict "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $suffix := regexFind "[a-zA-Z]+$" (toString .) }}
{{- mulf (toString . | trimSuffix $suffix | float64) (get $factors $suffix | default 1) }}
{{- end }}

{{/* Parameter: a list of a unit, such as m or Ki, and a quantity. Returns a whole number of that unit. */}}
{{- define "sidelane.quantityIn" -}}
{{- round (divf (include "sidelane.quantity" (last .)) (include "sidelane.quantity" (print 1 (first .)))) 0 | int64 }}
{{- end }}

{{/* Returns the sidecar's resources as JSON. Parameters: root, guaranteed (the pod's QoS class). */}}
{{- define "sidelane.resources" -}}
{{- $values := .root.Values }}
{{- $resources := deepCopy ($values.resources | default dict) }}
{{- if .guaranteed }}
  {{- $limits := deepCopy $values.guaranteedLimits }}
  {{- range $name, $request := pick ($resources.requests | default dict) "cpu" "memory" }}
    {{- if gt (include "sidelane.quantity" $request | float64) (include "sidelane.quantity" (get $limits $name) | float64) }}
      {{- $_ := set $limits $name $request }}
    {{- end }}
  {{- end }}
  {{- $limits = mergeOverwrite $limits (pick ($resources.limits | default dict) "cpu" "memory") }}
  {{- $resources = mergeOverwrite $resources (dict "limits" $limits "requests" (deepCopy $limits)) }}
{{- end }}
{{- with $values.rdma.resource }}
  {{- $resources = merge $resources (dict "limits" (dict . "1")) }}
{{- end }}
{{- if or $values.rdma.claim $values.rdma.claimTemplate }}
  {{- $_ := set $resources "claims" (append ($resources.claims | default list) (dict "name" "sidelane-rdma")) }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{/* "true" if pods may have Istio's proxy, which intercepts the kubelet's HTTP requests. */}}
{{- define "sidelane.hasIstio" -}}
{{- if kindIs "bool" .Values.istio | ternary .Values.istio (.Capabilities.APIVersions.Has "networking.istio.io/v1beta1") }}true{{ end }}
{{- end }}

{{/*
Returns the preStop hook that delays the SIGTERM of a serving pod's application until the sidecar has
drained, as YAML. The hook also runs when only that container restarts, so it has a timeout.
Parameters: root, timeout (in seconds).
*/}}
{{- define "sidelane.appHook" -}}
{{- $values := .root.Values }}
{{- if not (include "sidelane.hasIstio" .root) -}}
httpGet: {path: {{ printf "/drained?delay=%v&timeout=%v" $values.appDelaySeconds .timeout | quote }}, port: {{ $values.ports.admin }}}
{{- else if semverCompare ">=1.30.0-0" .root.Capabilities.KubeVersion.Version -}}
sleep: {seconds: {{ add 5 (include "sidelane.extraGrace" .root | default 0) }}}
{{- end }}
{{- end }}

{{/* Returns the seconds to add to a serving pod's grace period, or nothing. */}}
{{- define "sidelane.extraGrace" -}}
{{- add .Values.drainDelaySeconds (max 0 (sub .Values.appDelaySeconds 5)) | default "" }}
{{- end }}

{{/*
Returns what the added containers contribute to pod-level resources, as JSON: for cpu and memory, the
sidecar's request and limit, and the minimum that the pod's own amount is raised to, since init
containers run beside the sidecar. The numbers are in `unit`. Parameters: root, guaranteed.
*/}}
{{- define "sidelane.podResourceIncrease" -}}
{{- $sidecar := include "sidelane.resources" . | fromJson }}
{{- $bounded := include "sidelane.resources" (dict "root" .root "guaranteed" true) | fromJson }}
{{- $job := (include "sidelane.jobResources" . | fromYaml).resources.requests }}
{{- $hasJobs := or .root.Values.capture .root.Values.preload.enabled }}
{{- $increase := dict }}
{{- range $name, $unit := dict "cpu" "m" "memory" "Ki" }}
  {{- $amounts := dict
    "requests" (dig "requests" $name (dig "limits" $name 0 $sidecar) $sidecar)
    "limits" (get $bounded.limits $name)
    "minimum" ($hasJobs | ternary (get $job $name) 0) }}
  {{- range $key, $amount := $amounts }}
    {{- $_ := set $amounts $key (include "sidelane.quantityIn" (list $unit $amount) | int64) }}
  {{- end }}
  {{- $_ := set $increase $name (set $amounts "unit" $unit) }}
{{- end }}
{{- toJson $increase }}
{{- end }}

{{/*
Returns the items to prepend to each list of a pod's spec. Parameters: root, and the booleans serves,
guaranteed and ownConfig.
*/}}
{{- define "sidelane.additions" -}}
{{- $root := .root }}
{{- $values := .root.Values }}
{{- if and $values.capture (or $values.hostNetwork $values.ipcLock) }}
{{- fail "capture excludes hostNetwork, where it would redirect the whole node, and ipcLock, where it could not tell the sidecar from other root processes" }}
{{- end }}
{{- if and $values.rdma.claim $values.rdma.claimTemplate }}
{{- fail "set rdma.claim or rdma.claimTemplate, not both" }}
{{- end }}
{{- if and (or $values.rdma.claim $values.rdma.claimTemplate) (semverCompare "<1.31.0-0" $root.Capabilities.KubeVersion.Version) }}
{{- fail "a DRA claim needs Kubernetes 1.31 or later; use rdma.resource" }}
{{- end }}
{{- $admin := printf "127.0.0.1:%v" $values.ports.admin }}
{{- $istio := include "sidelane.hasIstio" $root }}
{{- /* The application may have the sidecar's user, as distroless images do, but not this group. */}}
{{- $captureGroup := 65471 }}
{{- $env := include "sidelane.env" $root | fromJsonArray }}
{{- $hasLibrary := include "sidelane.hasLibrary" $root }}
{{- $preload := include "sidelane.preload" $root | fromYaml }}
{{- if $hasLibrary }}
{{- $env = append $env $preload.captureFile }}
{{- end }}
initContainers:
  - name: sidelane
    {{- include "sidelane.image" $root | nindent 4 }}
    restartPolicy: Always
    args: [run, /etc/sidelane/sidelane.ini]
    env: {{ toJson $env }}
    ports:
      {{- with include "sidelane.peerPort" . }}
      - {name: sidelane-peer, containerPort: {{ . }}}
      {{- end }}
      - {name: sidelane-admin, containerPort: {{ $values.ports.admin }}}
    startupProbe:
      {{- /* Istio sends HTTP probes to its own proxy, which may start only after this one has passed. */}}
      {{- if $istio }}
      exec: {command: [/usr/bin/sidelane, status, {{ quote $admin }}]}
      {{- else }}
      httpGet: {path: /readyz, port: {{ $values.ports.admin }}}
      {{- end }}
      periodSeconds: 1
      timeoutSeconds: 5
      failureThreshold: 60
    readinessProbe:
      httpGet: {path: /readyz, port: {{ $values.ports.admin }}}
      periodSeconds: 5
      timeoutSeconds: 5
    livenessProbe:
      {{- if $istio }}
      exec: {command: [/usr/bin/sidelane, status, {{ quote $admin }}]}
      {{- else }}
      httpGet: {path: /healthz, port: {{ $values.ports.admin }}}
      {{- end }}
      timeoutSeconds: 5
    {{- /* SIGTERM reaches a sidecar only after the application has gone: too late to notify peers. */}}
    lifecycle:
      preStop:
        exec:
          command:
            - /usr/bin/sidelane
            - drain
            {{- if and .serves $values.drainDelaySeconds }}
            - --after
            - {{ quote $values.drainDelaySeconds }}
            {{- end }}
            - {{ quote $admin }}
    resources: {{ include "sidelane.resources" . }}
    {{- include "sidelane.securityContext" (dict "root" $root "capability" (ternary "IPC_LOCK" "" $values.ipcLock)) | nindent 4 }}
      {{- if $values.capture }}
      runAsGroup: {{ $captureGroup }}
      {{- end }}
    volumeMounts:
      - {name: sidelane-config, mountPath: /etc/sidelane, readOnly: true}
      - {name: sidelane-credentials, mountPath: /etc/sidelane-credentials, readOnly: true}
      {{- if $hasLibrary }}
      - {{ omit $preload.captureMount "readOnly" | toJson }}
      {{- end }}
      {{- if $values.shmDirectory }}
      - {name: sidelane-shm, mountPath: /run/sidelane}
      {{- end }}
  {{- if $values.capture }}
  - name: sidelane-capture
    {{- include "sidelane.image" $root | nindent 4 }}
    args: [capture, install, /etc/sidelane/sidelane.ini, --uid, "{{ include "sidelane.user" $root }}", --gid, "{{ $captureGroup }}"]
    env: {{ include "sidelane.env" $root }}
    {{- include "sidelane.jobResources" . | nindent 4 }}
    {{- include "sidelane.securityContext" (dict "root" $root "capability" "NET_ADMIN") | nindent 4 }}
    volumeMounts:
      - {name: sidelane-config, mountPath: /etc/sidelane, readOnly: true}
  {{- end }}
  {{- if $values.preload.enabled }}
  - name: sidelane-preload
    {{- include "sidelane.image" $root | nindent 4 }}
    args: [preload, /sidelane-preload]
    {{- include "sidelane.jobResources" . | nindent 4 }}
    {{- include "sidelane.securityContext" (dict "root" $root) | nindent 4 }}
    volumeMounts:
      - {name: sidelane-preload, mountPath: /sidelane-preload}
  {{- end }}
volumes:
  {{- if .ownConfig }}
  - {{- include "sidelane.ownFileVolume" . | nindent 4 }}
  {{- else }}
  - name: sidelane-config
    configMap: {name: {{ include "sidelane.name" $root | quote }}}
  {{- end }}
  - name: sidelane-credentials
    secret: {secretName: {{ include "sidelane.secretName" $root | quote }}}
  {{- with $values.shmDirectory }}
  - name: sidelane-shm
    hostPath: {path: {{ quote . }}, type: Directory}
  {{- end }}
  {{- if $values.preload.enabled }}
  - name: sidelane-preload
    emptyDir: {}
  {{- end }}
  {{- if $hasLibrary }}
  - name: sidelane-capture
    emptyDir: {}
  {{- end }}
{{- with $values.rdma.claimTemplate }}
resourceClaims: [{name: sidelane-rdma, resourceClaimTemplateName: {{ quote . }}}]
{{- end }}
{{- with $values.rdma.claim }}
resourceClaims: [{name: sidelane-rdma, resourceClaimName: {{ quote . }}}]
{{- end }}
{{- end }}

{{/* "true" if the application's containers load the library, or else nothing. */}}
{{- define "sidelane.hasLibrary" -}}
{{- if or .Values.preload.enabled .Values.preload.inImage }}true{{ end }}
{{- end }}

{{/*
The settings that load the library into a container. glibc expands $PLATFORM; musl does not.
The sidecar writes the captured ranges at each reload, to a volume that holds no code.
*/}}
{{- define "sidelane.preload" -}}
library: /sidelane-preload/$PLATFORM/libsidelane-preload.so
mount: {name: sidelane-preload, mountPath: /sidelane-preload, readOnly: true}
defaults: {configMapRef: {name: {{ print (include "sidelane.name" .) "-env" | quote }}}}
captureMount: {name: sidelane-capture, mountPath: /sidelane-capture, readOnly: true}
captureFile: {name: SIDELANE_CAPTURE_FILE, value: /sidelane-capture/ranges}
{{- /* nftables already fails closed, and captures the Go programs that the library would refuse. */}}
{{- if not .Values.capture }}
capture: {name: SIDELANE_CAPTURE, value: "@/sidelane-capture/ranges"}
{{- end }}
fileMount: {name: sidelane-preload, mountPath: /etc/ld.so.preload, subPath: ld.so.preload, readOnly: true}
{{- with include "sidelane.user" . }}
{{- if ne . "65532" }}
user: {name: SIDELANE_UID, value: {{ quote . }}}
{{- end }}
{{- end }}
{{- end }}

{{/* Multus takes NAMESPACE/NAME@INTERFACE separated by commas, or a JSON list. Returns JSON. */}}
{{- define "sidelane.networksAsJson" -}}
{{- if hasPrefix "[" (trim .) }}
{{- trim . }}
{{- else }}
  {{- $networks := list }}
  {{- range nospace . | splitList "," }}
    {{- $network := dict "name" (splitList "@" . | first | base) }}
    {{- if contains "/" . }}{{ $_ := set $network "namespace" (splitList "/" . | first) }}{{ end }}
    {{- if contains "@" . }}{{ $_ := set $network "interface" (splitList "@" . | last) }}{{ end }}
    {{- $networks = append $networks $network }}
  {{- end }}
  {{- toJson $networks }}
{{- end }}
{{- end }}
