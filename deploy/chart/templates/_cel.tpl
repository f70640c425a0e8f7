{{/* Any value as a CEL literal, in which a map with the key $cel stands for that expression.
     Members are dyn(), since a literal's must share one type. */}}
{{- define "sidelane.cel" -}}
{{- $members := list }}
{{- if and (kindIs "map" .) (hasKey . "$cel") }}
{{- get . "$cel" }}
{{- else if kindIs "map" . }}
{{- range $key, $value := . }}
{{- $members = append $members (printf "%s: dyn(%s)" (toJson $key) (include "sidelane.cel" $value)) }}
{{- end }}
{{- printf "{%s}" (join ", " $members) }}
{{- else if kindIs "slice" . }}
{{- range . }}
{{- $members = append $members (printf "dyn(%s)" (include "sidelane.cel" .)) }}
{{- end }}
{{- printf "[%s]" (join ", " $members) }}
{{- else }}
{{- toJson . }}
{{- end }}
{{- end }}

{{/* Takes a list: a condition, the value if it holds, and the value if not. */}}
{{- define "sidelane.celChoice" -}}
{{- if deepEqual (index . 1) (index . 2) }}
{{- include "sidelane.cel" (index . 1) }}
{{- else }}
{{- printf "(%s ? dyn(%s) : dyn(%s))" (first .) (include "sidelane.cel" (index . 1)) (include "sidelane.cel" (index . 2)) }}
{{- end }}
{{- end }}

{{/*
A mutation that sets something in each container `c` for which a condition holds. Takes a list: the
field of the spec and, as CEL, the condition, the path within the container and the value.
*/}}
{{- define "sidelane.patchContainers" -}}
- patchType: JSONPatch
  jsonPatch:
    expression: >-
      object.spec.?{{ index . 0 }}.orValue([]).transformList(i, c, {{ index . 1 }},
      JSONPatch{op: "add", path: "/spec/{{ index . 0 }}/" + string(i) + {{ index . 2 }}, value: {{ index . 3 }}})
{{- end }}

{{/* The same, with the name of a container's list in place of the path. The list may be absent. */}}
{{- define "sidelane.appendInContainers" -}}
{{- $has := printf "has(c.%s)" (index . 2) }}
{{- $path := printf `(%s ? "/%s/-" : "/%s")` $has (index . 2) (index . 2) }}
{{- $value := printf "%s ? dyn(%s) : dyn([%s])" $has (index . 3) (index . 3) }}
{{- include "sidelane.patchContainers" (list (index . 0) (index . 1) $path $value) }}
{{- end }}
