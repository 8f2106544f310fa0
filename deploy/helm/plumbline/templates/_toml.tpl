{{/* Helm's own toToml writes 32 as 32.0, which is no integer. */}}

{{- define "plumbline.toml" -}}
{{- $tables := dict -}}
{{- range $key, $value := . -}}
{{- if kindIs "map" $value -}}
{{- $_ := set $tables (printf "[%s]" $key) (list $value) -}}
{{- else if and (kindIs "slice" $value) $value (has $key (list "backends" "rules")) -}}
{{- $_ := set $tables (printf "[[%s]]" $key) $value -}}
{{- else -}}
{{- include "plumbline.tomlLines" (dict $key $value) -}}
{{- end -}}
{{- end -}}
{{- range $header, $entries := $tables -}}
{{- range $entries -}}
{{- printf "\n%s\n%s" $header (include "plumbline.tomlLines" .) -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "plumbline.tomlLines" -}}
{{- range $key, $value := . -}}
{{- if not (kindIs "invalid" $value) -}}
{{- $name := ternary $key (toRawJson $key) (regexMatch "^[A-Za-z0-9_-]+$" $key) -}}
{{- printf "%s = %s\n" $name (include "plumbline.tomlValue" $value) -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "plumbline.tomlValue" -}}
{{- if kindIs "map" . -}}
{{- printf "{ %s }" (include "plumbline.tomlLines" . | trim | replace "\n" ", ") -}}
{{- else if kindIs "slice" . -}}
[{{ range $index, $item := . }}{{ if $index }}, {{ end }}{{ include "plumbline.tomlValue" $item }}{{ end }}]
{{- else -}}
{{- toRawJson . -}}
{{- end -}}
{{- end }}
