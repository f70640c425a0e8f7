{{- /* Does to a new pod what _pod.tpl does to a template. ApplyConfiguration is unsuitable: it
       refuses `args`, and would put the sidecar last. */}}

{{- define "sidelane.injectionVersion" -}}
{{- $apis := .Capabilities.APIVersions }}
{{- $version := .Capabilities.KubeVersion.Version }}
{{- $instead := "Use the template sidelane.podTemplate in your own chart, or the Kustomize component" }}
{{- if $apis.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" }}
  {{- "v1" }}
{{- else if semverCompare "<1.34.0-0" $version }}
  {{- fail (printf "injection needs MutatingAdmissionPolicy, and so Kubernetes 1.34 or later, not %s. %s" $version $instead) }}
{{- else if $apis.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" }}
  {{- "v1beta1" }}
{{- else if $apis.Has "apps/v1/Deployment" }}
  {{- /* Helm knows of kinds only when it has asked a cluster. */}}
  {{- fail (printf "injection needs MutatingAdmissionPolicy, which this cluster has switched off. %s; or give the API server --feature-gates MutatingAdmissionPolicy=true and --runtime-config admissionregistration.k8s.io/v1beta1=true" $instead) }}
{{- else }}
  {{- semverCompare ">=1.36.0-0" $version | ternary "v1" "v1beta1" }}
{{- end }}
{{- end }}

{{- define "sidelane.injectionScope" -}}
{{- $namespaces := include "sidelane.namespaces" . | fromJsonArray }}
{{- range $namespaces }}
{{- if hasPrefix "kube-" . }}
{{- fail "sidelane is never injected in a system namespace" }}
{{- end }}
{{- end -}}
matchConstraints:
  namespaceSelector:
    {{- if rest $namespaces }}
    matchExpressions:
      - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson $namespaces }}}
    {{- else }}
    matchLabels:
      kubernetes.io/metadata.name: {{ first $namespaces | quote }}
    {{- end }}
  objectSelector:
    matchLabels:
      sidelane/inject: {{ include "sidelane.instance" . | quote }}
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
{{- end }}

{{/* Each mutation sees the result of the previous ones. */}}
{{- define "sidelane.injectPreload" -}}
{{- $preload := include "sidelane.preload" . | fromYaml }}
{{- $library := toJson $preload.library }}
{{- $chosen := `!variables.skipped.exists(n, n == c.name || n == "*")` }}
{{- $byFile := `variables.byFile.exists(n, n == c.name || n == "*")` }}
{{- $byEnv := printf "%s && !%s" $chosen $byFile }}
{{- $index := `c.?env.orValue([]).map(e, string(e.name)).lastIndexOf("LD_PRELOAD")` }}
{{- $hasPrevious := printf "%s && %s >= 0" $byEnv $index }}
{{- $previousPath := printf `"/env/" + string(%s)` $index }}
{{- $isIndirect := printf "%s && has(c.env[%s].valueFrom)" $hasPrevious $index }}
{{- $hasEnvFrom := "size(c.?envFrom.orValue([])) > 0" }}
{{- $renamedIndex := `c.?env.orValue([]).map(e, string(e.name)).lastIndexOf("SIDELANE_FORMER_PRELOAD")` }}
{{- $defaults := include "sidelane.cel" $preload.defaults }}
{{- range $field := list "initContainers" "containers" }}
{{- if $.Values.preload.enabled }}
{{ include "sidelane.appendInContainers" (list $field $chosen "volumeMounts" (include "sidelane.cel" $preload.mount)) }}
{{ include "sidelane.appendInContainers" (list $field (print $chosen " && " $byFile) "volumeMounts" (include "sidelane.cel" $preload.fileMount)) }}
{{ include "sidelane.patchContainers" (list $field (printf "(%s) || (%s && %s < 0 && %s)" $isIndirect $byEnv $index $hasEnvFrom) (printf `(%s ? "/envFrom/0" : "/envFrom")` $hasEnvFrom) (printf "%s ? dyn(%s) : dyn([%s])" $hasEnvFrom $defaults $defaults)) }}
{{ include "sidelane.patchContainers" (list $field $isIndirect (print $previousPath ` + "/name"`) `"SIDELANE_FORMER_PRELOAD"`) }}
{{ include "sidelane.patchContainers" (list $field $hasPrevious (print $previousPath ` + "/value"`) (printf `(has(c.env[%s].value) ? c.env[%s].value + ":" : "") + %s` $index $index $library)) }}
{{ include "sidelane.patchContainers" (list $field (printf "%s && %s < 0 && %s >= 0" $byEnv $index $renamedIndex) (printf `"/env/" + string(%s + 1)` $renamedIndex) (printf `{"name": "LD_PRELOAD", "value": "$(SIDELANE_FORMER_PRELOAD):" + %s}` $library)) }}
{{ include "sidelane.appendInContainers" (list $field (printf "%s && %s < 0" $byEnv $index) "env" (printf `{"name": "LD_PRELOAD", "value": (%s ? "$(LD_PRELOAD):" : "") + %s}` $hasEnvFrom $library)) }}
{{- end }}
{{ include "sidelane.appendInContainers" (list $field $chosen "volumeMounts" (include "sidelane.cel" $preload.captureMount)) }}
{{- range list $preload.user $preload.capture | compact }}
{{ include "sidelane.appendInContainers" (list $field (printf `%s && !c.?env.orValue([]).exists(e, e.name == %q)` $chosen .name) "env" (include "sidelane.cel" .)) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Parameter: a CEL expression for a container or a pod spec. */}}
{{- define "sidelane.celIsGuaranteed" -}}
["cpu", "memory"].all(r, {{ . }}.?resources.?limits[?r].hasValue() && quantity(string(dyn({{ . }}.resources.limits[r]))).compareTo(quantity(string(dyn({{ . }}.resources.?requests[?r].orValue({{ . }}.resources.limits[r]))))) == 0)
{{- end }}

{{/* As sidelane.raisePodResources. */}}
{{- define "sidelane.injectPodResources" -}}
{{- $burstable := include "sidelane.podResourceIncrease" (dict "root" .) | fromJson }}
{{- range $name, $guaranteed := include "sidelane.podResourceIncrease" (dict "root" . "guaranteed" true) | fromJson }}
{{- range $kind := list "requests" "limits" }}
{{- $amount := printf `object.spec.?resources.?%s[?"%s"]` $kind $name }}
- patchType: JSONPatch
  jsonPatch:
    expression: >-
      !{{ $amount }}.hasValue() ? [] : [JSONPatch{op: "add", path: "/spec/resources/{{ $kind }}/{{ $name }}",
      value: string([{{ int64 $guaranteed.minimum }}, int(quantity(string(dyn({{ $amount }}.value()))).asApproximateFloat()
      / quantity("1{{ $guaranteed.unit }}").asApproximateFloat() + 0.5)].max()
      + (variables.guaranteed ? {{ get $guaranteed $kind | int64 }} : {{ get (get $burstable $name) $kind | int64 }})) + "{{ $guaranteed.unit }}"}]
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.injection.enabled }}
{{- $version := include "sidelane.injectionVersion" . }}
{{- $name := printf "sidelane.%s.%s" .Release.Namespace (include "sidelane.instance" .) }}
{{- $hasSidecar := `object.spec.?initContainers.orValue([]).exists(c, c.name == "sidelane")` }}
{{- $client := dict "root" . "ownConfig" true }}
{{- $server := dict "root" . "ownConfig" true "serves" true }}
{{- $shared := dict "root" . "serves" (include "sidelane.hasService" .Values.config) }}
{{- $additions := include "sidelane.additions" $shared | fromYaml }}
{{- $sidecar := first $additions.initContainers }}
{{- $clientSidecar := first (include "sidelane.additions" $client | fromYaml).initContainers }}
{{- $serverSidecar := first (include "sidelane.additions" $server | fromYaml).initContainers }}
{{- $choices := dict
  "ports" (list "variables.ownConfig" (dict "$cel" (include "sidelane.celChoice" (list "variables.serves" $serverSidecar.ports $clientSidecar.ports))) $sidecar.ports)
  "lifecycle" (list "variables.serves" $serverSidecar.lifecycle $clientSidecar.lifecycle)
  "resources" (list "variables.guaranteed" (include "sidelane.resources" (dict "root" . "guaranteed" true) | fromJson) $sidecar.resources) }}
{{- range $field, $choice := $choices }}
  {{- $_ := set $sidecar $field (dict "$cel" (include "sidelane.celChoice" $choice)) }}
{{- end }}
{{- $file := include "sidelane.celChoice" (list "variables.ownConfig" (include "sidelane.ownFileVolume" . | fromYaml) (first $additions.volumes)) }}
{{- $_ := set $additions "volumes" (prepend (rest $additions.volumes) (dict "$cel" $file)) }}
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "sidelane.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  {{- include "sidelane.injectionScope" . | nindent 2 }}
  matchConditions:
    - name: has-no-sidecar
      expression: >-
        !has(object.spec.initContainers) || !object.spec.initContainers.exists(c, c.name == "sidelane")
  variables:
    {{- range $variable, $annotation := dict "config" "sidelane/config" "networks" "k8s.v1.cni.cncf.io/networks" }}
    - name: {{ $variable }}
      expression: string(object.metadata.?annotations[?"{{ $annotation }}"].orValue(""))
    {{- end }}
    {{- range $variable, $annotation := dict "skipped" "sidelane/preload-skip" "byFile" "sidelane/preload-by-file" }}
    - name: {{ $variable }}
      expression: string(object.metadata.?annotations[?"{{ $annotation }}"].orValue("")).split(",").map(n, n.trim())
    {{- end }}
    - name: ownConfig
      expression: variables.config != ""
    - name: serves
      expression: >-
        variables.ownConfig ? variables.config.matches(r"(?im)^\s*\[\s*service\b") : {{ not (empty $shared.serves) }}
    - name: guaranteed
      expression: >-
        object.spec.?resources.?requests.hasValue() || object.spec.?resources.?limits.hasValue()
        ? {{ include "sidelane.celIsGuaranteed" "object.spec" }}
        : [object.spec.?initContainers.orValue([]), object.spec.containers].all(list, list.all(c,
        {{ include "sidelane.celIsGuaranteed" "c" }}))
  mutations:
    {{- if include "sidelane.hasLibrary" . }}
    {{- include "sidelane.injectPreload" . | trim | nindent 4 }}
    {{- end }}
    {{- $hook := include "sidelane.appHook" (dict "root" . "timeout" "") | fromYaml }}
    {{- with $hook.httpGet }}
      {{- $timeout := printf "object.spec.?terminationGracePeriodSeconds.orValue(30) + %v - 5" $.Values.drainDelaySeconds }}
      {{- $_ := set . "path" (dict "$cel" (printf "%s + string(%s)" (toJson .path) $timeout)) }}
    {{- end }}
    {{- $waits := "variables.serves && object.spec.?terminationGracePeriodSeconds.orValue(30) >= 10 && !c.?lifecycle.?preStop.hasValue()" }}
    {{- include "sidelane.patchContainers" (list "containers" $waits `(has(c.lifecycle) ? "/lifecycle/preStop" : "/lifecycle")` (include "sidelane.celChoice" (list "has(c.lifecycle)" $hook (dict "preStop" $hook)))) | nindent 4 }}
    {{- include "sidelane.injectPodResources" . | trim | nindent 4 }}
    {{- with include "sidelane.extraGrace" . }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.serves ? [] : [JSONPatch{op: "add", path: "/spec/terminationGracePeriodSeconds",
          value: object.spec.?terminationGracePeriodSeconds.orValue(30) + {{ . }}}]
    {{- end }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (has(object.metadata.annotations) ? [] : [JSONPatch{op: "add", path: "/metadata/annotations", value: {}}])
          + (variables.ownConfig
          ? [JSONPatch{op: "add", path: "/metadata/annotations/sidelane~1file", value: string(
          {{ include "sidelane.celChoice" (list "variables.serves" (include "sidelane.iniHead" $server) (include "sidelane.iniHead" $client)) }}) + variables.config}]
          : [JSONPatch{op: "add", path: "/metadata/annotations/sidelane~1restart-checksum", value: "{{ include "sidelane.restartChecksum" . }}"}])
    {{- with .Values.rdma.network }}
    {{- $added := list }}
    {{- range include "sidelane.networksAsJson" . | mustFromJson }}
      {{- $added = append $added (list (toJson .name) (toJson .)) }}
    {{- end }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [JSONPatch{op: "add", path: "/metadata/annotations/k8s.v1.cni.cncf.io~1networks", value:
          variables.networks.matches(r"^\s*(\[\s*\]\s*)?$") ? {{ toJson . }}
          : variables.networks.trim().startsWith("[")
          ? variables.networks.substring(0, variables.networks.lastIndexOf("]"))
          + {{ toJson $added }}.filter(n, !variables.networks.contains(n[0])).map(n, "," + n[1]).join("") + "]"
          {{- if hasPrefix "[" (trim .) }}
          : "[" + variables.networks.replace(" ", "").split(",").map(n, "{"
          + (n.contains("/") ? '"namespace":"' + n.split("/")[0] + '",' : "")
          + (n.contains("@") ? '"interface":"' + n.split("@")[1] + '",' : "")
          + '"name":"' + n.split("@")[0].substring(n.indexOf("/") + 1) + '"}').join(",")
          + {{ toJson $added }}.map(n, "," + n[1]).join("") + "]"}]
          {{- else }}
          : variables.networks + {{ nospace . | splitList "," | toJson }}
          .filter(n, !(n in variables.networks.replace(" ", "").split(","))).map(n, "," + n).join("")}]
          {{- end }}
    {{- end }}
    {{- if .Values.hostNetwork }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [JSONPatch{op: "add", path: "/spec/hostNetwork", value: true},
          JSONPatch{op: "add", path: "/spec/dnsPolicy", value: "ClusterFirstWithHostNet"}]
    {{- end }}
    {{- with .Values.imagePullSecrets }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (has(object.spec.imagePullSecrets) ? [] : [JSONPatch{op: "add", path: "/spec/imagePullSecrets", value: []}])
          + {{ toJson . }}.filter(s, !object.spec.?imagePullSecrets.orValue([]).exists(own, own.name == s.name))
          .map(s, JSONPatch{op: "add", path: "/spec/imagePullSecrets/-", value: s})
    {{- end }}
    {{- range $field, $items := $additions }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (has(object.spec.{{ $field }}) ? [] : [JSONPatch{op: "add", path: "/spec/{{ $field }}", value: []}])
          {{- range $index, $item := $items }}
          + [JSONPatch{op: "add", path: "/spec/{{ $field }}/{{ $index }}", value: {{ include "sidelane.cel" $item }}}]
          {{- end }}
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "sidelane.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
---
{{- /* With its API on and its feature gate off, a server accepts the policy above and ignores it. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "sidelane.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  {{- include "sidelane.injectionScope" . | nindent 2 }}
  validations:
    - expression: {{ toJson $hasSidecar }}
      message: sidelane was not injected; if this lasts, give the API server --feature-gates MutatingAdmissionPolicy=true
    {{- if include "sidelane.cannotCapture" . }}
    - expression: >-
        !string(object.metadata.?annotations[?"sidelane/config"].orValue("")).matches(r"(?im)^\s*capture\s*[=:]")
      message: {{ print "sidelane/config " (include "sidelane.captureHint" .) | quote }}
    {{- end }}
    {{- if .Values.capture }}
    - expression: "!object.spec.?hostNetwork.orValue(false)"
      message: sidelane's capture would redirect the whole node of a pod with hostNetwork
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "sidelane.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
