{{/* The ini file, and what the other templates need to know of it. */}}

{{/*
Returns `config` as a JSON list of {kind, title, keys}; the first entry has the keys that it adds to
[proxy]. Fails on a syntax error. Keys and values are validated by `sidelane check`, in check.yaml.
*/}}
{{- define "sidelane.sections" -}}
{{- $source := .source | default "config" }}
{{- $sections := list (dict "kind" "proxy" "keys" dict) }}
{{- range $index, $text := .Values.config | default "" | replace "\u00a0" " " | splitList "\n" }}
  {{- $line := trim $text }}
  {{- $key := regexFind `^[^=:;#\s\[]+\s*[=:]` $line }}
  {{- if regexMatch `(?i)^\[\s*(rdma\s*|(route|service)\s+[^\]]+)\]` $line }}
    {{- $sections = append $sections (dict "kind" (regexFind "[a-z]+" (lower $line)) "title" $line "keys" dict) }}
  {{- else if $key }}
    {{- $_ := set (last $sections).keys (regexFind `[^=:\s]+` $key | lower) (trimPrefix $key $line | trim) }}
  {{- else if not (regexMatch "^([;#]|$)" $line) }}
    {{- fail (printf "%s, line %d: expected key = value, [route NAME], [service NAME] or [rdma], not %q" $source (add1 $index) $line) }}
  {{- end }}
{{- end }}
{{- range $sections }}
  {{- if and (eq .kind "route") (not (and .keys.listen (or .keys.peer .keys.peer_port))) }}
    {{- fail (printf "%s: %s needs listen, and peer or peer_port" $source .title) }}
  {{- else if and .keys.capture (include "sidelane.cannotCapture" $) }}
    {{- fail (printf "%s: %s %s" $source .title (include "sidelane.captureHint" $)) }}
  {{- else if and (eq .kind "service") (not .keys.backend) }}
    {{- fail (printf "%s: %s needs backend" $source .title) }}
  {{- end }}
{{- end }}
{{- toJson $sections }}
{{- end }}

{{/* "true" if nothing would redirect the connections that a `capture` key names, or else nothing. */}}
{{- define "sidelane.cannotCapture" -}}
{{- if not (or .Values.capture (include "sidelane.hasLibrary" .)) }}true{{ end }}
{{- end }}

{{- define "sidelane.captureHint" -}}
has a capture key, but nothing would capture, so its traffic would bypass the sidecar. Set preload.enabled or capture; or preload.inImage, if the application's image loads the library itself
{{- end }}

{{/* "true" if the ini text has a service, or else nothing. */}}
{{- define "sidelane.hasService" -}}
{{- regexMatch `(?im)^[\s\x{a0}]*\[[\s\x{a0}]*service\b` (default "" .) | ternary "true" "" }}
{{- end }}

{{/* Returns a pod's peer port, or nothing. Parameters: root, serves, ownConfig. */}}
{{- define "sidelane.peerPort" -}}
{{- $values := .root.Values }}
{{- $listen := ($values.proxy).listen | default "" | toString }}
{{- if regexMatch ":[0-9]+$" $listen }}
  {{- splitList ":" $listen | last }}
{{- else if regexMatch "^[0-9]+$" (toString $values.ports.peer) }}
  {{- int $values.ports.peer | default "" }}
{{- else if or .serves $listen }}
  {{- 7471 }}
{{- else if and $values.injection.enabled (not .ownConfig) }}
  {{- /* Helm cannot roll injected pods, and they would refuse a file that closes their port. */}}
  {{- $running := lookup "v1" "ConfigMap" .root.Release.Namespace (include "sidelane.name" .root) }}
  {{- if regexMatch `(?m)^listen = (0\.0\.0\.0|\[::\]):7471$` (dig "data" "sidelane.ini" "" $running | splitList "\n[" | first) }}
    {{- 7471 }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Returns the chart's [proxy] keys, overridden by `proxy`, as JSON. Parameters: as for peerPort. */}}
{{- define "sidelane.proxyKeys" -}}
{{- $values := .root.Values }}
{{- $any := $values.ipv6 | ternary "[::]" "0.0.0.0" }}
{{- $directory := "/etc/sidelane-credentials" }}
{{- $keys := dict "admin" (printf "%s:%v" $any $values.ports.admin) }}
{{- with include "sidelane.peerPort" . }}
  {{- $_ := set $keys "listen" (printf "%s:%s" $any .) }}
{{- end }}
{{- if or (eq $values.credentials.kind "certificates") $values.certManager.issuerRef }}
  {{- $_ := merge $keys (dict "cert_file" (print $directory "/tls.crt") "key_file" (print $directory "/tls.key") "ca_file" (print $directory "/ca.crt")) }}
{{- else }}
  {{- $_ := merge $keys (dict "secret_file" (print $directory "/secret") "old_secret_file" (print $directory "/old-secret")) }}
{{- end }}
{{- if $values.shmDirectory }}
  {{- $_ := set $keys "shm_dir" "/run/sidelane" }}
{{- end }}
{{- range $key, $value := $values.proxy }}
  {{- $_ := set $keys $key (kindIs "string" $value | ternary $value (toJson $value)) }}
{{- end }}
{{- toJson $keys }}
{{- end }}

{{- define "sidelane.keyLines" -}}
{{- range $key, $value := . }}
{{ $key }} = {{ $value }}
{{- end }}
{{- end }}

{{- define "sidelane.ini" -}}
[proxy]
{{- include "sidelane.keyLines" (include "sidelane.proxyKeys" (dict "root" . "serves" (include "sidelane.hasService" .Values.config)) | fromJson) }}
{{ .Values.config }}
{{- end }}

{{/* Returns the text that precedes a pod's own routes and services. Parameters: root, serves. */}}
{{- define "sidelane.iniHead" -}}
[proxy]
{{- include "sidelane.keyLines" (include "sidelane.proxyKeys" (dict "root" .root "serves" .serves "ownConfig" true) | fromJson) }}
{{- range include "sidelane.sections" .root | fromJsonArray }}
{{- if eq .kind "rdma" }}
[rdma]
{{- end }}
{{- if has .kind (list "proxy" "rdma") }}
{{- include "sidelane.keyLines" .keys }}
{{- end }}
{{- end }}
{{ end }}

{{/* A hash of the settings that a running pod cannot reload from the ConfigMap. */}}
{{- define "sidelane.restartChecksum" -}}
{{- $reloading := list "allow_unauthenticated" "drain_timeout" "log_format" "log_level" "log_streams" "replace_timeout" "rings" "tcp_keepalive" }}
{{- $sections := include "sidelane.sections" . | fromJsonArray }}
{{- $proxy := include "sidelane.proxyKeys" (dict "root" . "serves" (include "sidelane.hasService" .Values.config)) | fromJson }}
{{- $needsRestart := list (include "sidelane.env" .) }}
{{- range $key, $value := merge $proxy (first $sections).keys }}
  {{- if not (has (lower $key) $reloading) }}
    {{- $needsRestart = append $needsRestart (list $key $value) }}
  {{- end }}
{{- end }}
{{- range $sections }}
  {{- if eq .kind "rdma" }}
    {{- $needsRestart = append $needsRestart .keys }}
  {{- else if and $.Values.capture .keys.capture }}
    {{- $needsRestart = append $needsRestart (pick .keys "listen" "capture") }}
  {{- end }}
{{- end }}
{{- toJson $needsRestart | sha256sum | trunc 16 }}
{{- end }}

{{/* The environment of every container that reads the file, as a JSON list. */}}
{{- define "sidelane.env" -}}
{{- $fields := dict "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "POD_IP" "status.podIP" "NODE_NAME" "spec.nodeName" }}
{{- range regexFindAll `\$\{SIDELANE_[A-Z0-9_]*[A-Z0-9][:}]` (include "sidelane.ini" .) -1 }}
  {{- $name := regexFind "[A-Z0-9_]+" . }}
  {{- $_ := set $fields $name (printf "metadata.annotations['sidelane/%s']" (trimPrefix "SIDELANE_" $name | lower | replace "_" "-")) }}
{{- end }}
{{- range .Values.extraEnv }}
  {{- $_ := unset $fields .name }}
{{- end }}
{{- $env := list }}
{{- range $name, $path := $fields }}
  {{- $env = append $env (dict "name" $name "valueFrom" (dict "fieldRef" (dict "fieldPath" $path))) }}
{{- end }}
{{- concat $env (.Values.extraEnv | default list) | toJson }}
{{- end }}

{{/* For a pod whose whole file is its annotation sidelane/file. */}}
{{- define "sidelane.ownFileVolume" -}}
name: sidelane-config
downwardAPI:
  items:
    - path: sidelane.ini
      fieldRef:
        fieldPath: metadata.annotations['sidelane/file']
{{- end }}
