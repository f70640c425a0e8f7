{{/* Adds the sidecar to a pod's template. injection.yaml does the same, in CEL. */}}

{{/*
For your own chart, which has this one as a dependency:

  template: {{- include "sidelane.podTemplate" (dict "sidelane" .Subcharts.sidelane "template" $pod) | nindent 4 }}

where $pod is a map with the metadata and spec of the pod.
*/}}
{{- define "sidelane.podTemplate" -}}
{{- $root := .sidelane }}
{{- $values := $root.Values }}
{{- $pod := deepCopy .template }}
{{- $spec := $pod.spec }}
{{- $metadata := $pod.metadata | default dict }}
{{- $annotations := $metadata.annotations | default dict }}
{{- $own := get $annotations "sidelane/config" }}
{{- $serves := include "sidelane.hasService" ($own | default $values.config) }}
{{- $containers := concat ($spec.initContainers | default list) $spec.containers }}
{{- $hasPodResources := or ($spec.resources).requests ($spec.resources).limits }}
{{- if $hasPodResources }}
  {{- include "sidelane.defaultPodRequests" (dict "resources" $spec.resources "containers" $containers) }}
{{- end }}
{{- $guaranteed := include "sidelane.isGuaranteed" (empty $hasPodResources | ternary $containers (list $spec)) }}
{{- $parameters := dict "root" $root "serves" $serves "ownConfig" $own "guaranteed" $guaranteed }}
{{- if $hasPodResources }}
  {{- include "sidelane.raisePodResources" (dict "root" $root "guaranteed" $guaranteed "resources" $spec.resources) }}
{{- end }}

{{- if $own }}
  {{- $_ := include "sidelane.sections" (dict "source" "sidelane/config" "Values" (set (omit $values "config") "config" $own)) }}
  {{- $_ := set $annotations "sidelane/file" (print (include "sidelane.iniHead" $parameters) $own) }}
{{- else }}
  {{- $_ := set $annotations "sidelane/restart-checksum" (include "sidelane.restartChecksum" $root) }}
{{- end }}
{{- with $values.rdma.network }}
  {{- $key := "k8s.v1.cni.cncf.io/networks" }}
  {{- $_ := set $annotations $key (include "sidelane.joinNetworks" (list (get $annotations $key | trim) .)) }}
{{- end }}
{{- $_ := set $metadata "annotations" $annotations }}
{{- $_ := set $metadata "labels" (set ($metadata.labels | default dict) "sidelane/inject" (include "sidelane.instance" $root)) }}
{{- $_ := set $pod "metadata" $metadata }}

{{- $skipped := get $annotations "sidelane/preload-skip" | nospace | splitList "," }}
{{- range $containers }}
  {{- if and (include "sidelane.hasLibrary" $root) (not (or (has .name $skipped) (has "*" $skipped))) }}
    {{- if $values.preload.enabled }}
      {{- include "sidelane.addPreload" (dict "root" $root "container" . "annotations" $annotations) }}
    {{- end }}
    {{- include "sidelane.addCaptureSettings" (dict "root" $root "container" .) }}
  {{- end }}
{{- end }}
{{- if $serves }}
  {{- include "sidelane.delayShutdown" (dict "root" $root "spec" $spec) }}
{{- end }}
{{- if and $values.capture $spec.hostNetwork }}
  {{- fail "capture would redirect the whole node of a pod with hostNetwork" }}
{{- end }}
{{- if $values.hostNetwork }}
  {{- $_ := mergeOverwrite $spec (dict "hostNetwork" true "dnsPolicy" "ClusterFirstWithHostNet") }}
{{- end }}
{{- with $values.imagePullSecrets }}
  {{- $_ := set $spec "imagePullSecrets" (concat ($spec.imagePullSecrets | default list) . | uniq) }}
{{- end }}
{{- range $field, $items := include "sidelane.additions" $parameters | fromYaml }}
  {{- $_ := set $spec $field (concat $items (get $spec $field | default list)) }}
{{- end }}
{{- toYaml $pod }}
{{- end }}

{{/* Parameter: a list of containers, or of one pod spec. An omitted request equals the limit. */}}
{{- define "sidelane.isGuaranteed" -}}
{{- $all := true }}
{{- range $container := . }}
  {{- range list "cpu" "memory" }}
    {{- $limit := get (($container.resources).limits | default dict) . }}
    {{- $request := get (($container.resources).requests | default dict) . | default $limit }}
    {{- $all = and $all $limit (eq (include "sidelane.quantity" $limit) (include "sidelane.quantity" $request)) }}
  {{- end }}
{{- end }}
{{- if $all }}true{{ end }}
{{- end }}

{{/* Parameter: a list of the pod's existing networks and the networks to add. */}}
{{- define "sidelane.joinNetworks" -}}
{{- $existing := first . }}
{{- $added := last . }}
{{- if not $existing }}
  {{- $added }}
{{- else if or (hasPrefix "[" $existing) (hasPrefix "[" (trim $added)) }}
  {{- $networks := include "sidelane.networksAsJson" $existing | mustFromJson }}
  {{- range include "sidelane.networksAsJson" $added | mustFromJson }}
    {{- if not (contains (toJson .name) (toJson $networks)) }}{{ $networks = append $networks . }}{{ end }}
  {{- end }}
  {{- toJson $networks }}
{{- else }}
  {{- $networks := nospace $existing | splitList "," }}
  {{- range nospace $added | splitList "," }}
    {{- if not (has . $networks) }}{{ $networks = append $networks . }}{{ end }}
  {{- end }}
  {{- join "," $networks }}
{{- end }}
{{- end }}

{{/* Modifies `container`. Parameters: root, container, annotations (the pod's). */}}
{{- define "sidelane.addPreload" -}}
{{- $preload := include "sidelane.preload" .root | fromYaml }}
{{- $container := .container }}
{{- $byFile := get .annotations "sidelane/preload-by-file" | nospace | splitList "," }}
{{- $mounts := append ($container.volumeMounts | default list) $preload.mount }}
{{- $env := $container.env | default list }}
{{- $named := dict }}
{{- range $env }}{{ $_ := set $named .name . }}{{ end }}
{{- $previous := $named.LD_PRELOAD }}
{{- if or (has $container.name $byFile) (has "*" $byFile) }}
  {{- $mounts = append $mounts $preload.fileMount }}
{{- else if and $previous (not $previous.valueFrom) }}
  {{- $_ := set $previous "value" (list $previous.value $preload.library | compact | join ":") }}
{{- else }}
  {{- $inherited := $container.envFrom | empty | ternary "" "$(LD_PRELOAD):" }}
  {{- if or $inherited $previous }}
    {{- $_ := set $container "envFrom" (prepend ($container.envFrom | default list) $preload.defaults) }}
  {{- end }}
  {{- if $previous }}
    {{- /* Later variables may refer to $(LD_PRELOAD), so it keeps its position. */}}
    {{- $_ := set $previous "name" "SIDELANE_FORMER_PRELOAD" }}
    {{- $reordered := list }}
    {{- range $env }}
      {{- $reordered = append $reordered . }}
      {{- if eq .name $previous.name }}
        {{- $reordered = append $reordered (dict "name" "LD_PRELOAD" "value" (print "$(SIDELANE_FORMER_PRELOAD):" $preload.library)) }}
      {{- end }}
    {{- end }}
    {{- $env = $reordered }}
  {{- else }}
    {{- $env = append $env (dict "name" "LD_PRELOAD" "value" (print $inherited $preload.library)) }}
  {{- end }}
{{- end }}
{{- $_ := set $container "env" $env }}
{{- $_ := set $container "volumeMounts" $mounts }}
{{- end }}

{{/* Modifies `container`, whose own variables take precedence. Parameters: root, container. */}}
{{- define "sidelane.addCaptureSettings" -}}
{{- $preload := include "sidelane.preload" .root | fromYaml }}
{{- $env := .container.env | default list }}
{{- $names := list }}
{{- range $env }}{{ $names = append $names .name }}{{ end }}
{{- range list $preload.user $preload.capture | compact }}
  {{- if not (has .name $names) }}{{ $env = append $env . }}{{ end }}
{{- end }}
{{- $_ := set .container "env" $env }}
{{- $_ := set .container "volumeMounts" (append (.container.volumeMounts | default list) $preload.captureMount) }}
{{- end }}

{{/* Modifies `spec`, except containers that have a preStop hook. Parameters: root, spec. */}}
{{- define "sidelane.delayShutdown" -}}
{{- $grace := dig "terminationGracePeriodSeconds" 30 .spec | int }}
{{- with include "sidelane.extraGrace" .root }}
  {{- $_ := set $.spec "terminationGracePeriodSeconds" (add $grace .) }}
{{- end }}
{{- $hook := include "sidelane.appHook" (dict "root" .root "timeout" (add $grace .root.Values.drainDelaySeconds -5)) | fromYaml }}
{{- if and $hook (ge $grace 10) }}
  {{- range .spec.containers }}
    {{- if not (.lifecycle).preStop }}
      {{- $_ := set . "lifecycle" (set (.lifecycle | default dict) "preStop" $hook) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Modifies pod-level `resources` as the API server's defaulting does before injection: a missing
     request is the containers' total, or else the limit. Parameters: resources, containers. */}}
{{- define "sidelane.defaultPodRequests" -}}
{{- range $name, $limit := pick (.resources.limits | default dict) "cpu" "memory" }}
  {{- $total := 0.0 }}
  {{- range $.containers }}
    {{- $own := .resources | default dict }}
    {{- $total = addf $total (include "sidelane.quantity" (dig "requests" $name (dig "limits" $name 0 $own) $own)) }}
  {{- end }}
  {{- $_ := set $.resources "requests" (merge ($.resources.requests | default dict) (dict $name ($total | default $limit))) }}
{{- end }}
{{- end }}

{{/* Modifies pod-level `resources` to cover the added containers. Parameters: those of
     podResourceIncrease, and resources. */}}
{{- define "sidelane.raisePodResources" -}}
{{- range $name, $increase := include "sidelane.podResourceIncrease" . | fromJson }}
  {{- range $kind, $amounts := pick $.resources "requests" "limits" }}
    {{- with get $amounts $name }}
      {{- $own := max (include "sidelane.quantityIn" (list $increase.unit .)) $increase.minimum }}
      {{- $_ := set $amounts $name (print (add $own (get $increase $kind)) $increase.unit) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
