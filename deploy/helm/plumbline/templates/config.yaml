{{- $name := include "plumbline.name" . }}

{{- $engine := dict "name" "engine" "url" "http://127.0.0.1:8001" }}
{{- with .Values.model.precision }}{{ $_ := set $engine "precision" . }}{{ end }}
{{- $keys := dict }}
{{- if .Values.engine.apiKeySecret }}{{ $_ := set $keys "probe_key" (dict "env" "PLUMBLINE_API_KEY") }}{{ end }}
{{- $backends := list (mergeOverwrite $engine $keys .Values.engine.backend) }}
{{- if .Values.fallback.enabled }}
{{- $url := .Values.fallback.url | default (printf "http://%s-fallback:8000" $name) }}
{{- $backends = append $backends (merge (dict "name" "fallback" "url" $url "role" "fallback" "pool" true) $keys) }}
{{- end }}

{{- $model := dict "source" .Values.model.source "deferred" true }}
{{- with .Values.model.revision }}{{ $_ := set $model "revision" . }}{{ end }}

{{- $shadow := dict }}
{{- if .Values.reference.enabled }}
{{- $shadow = dict "url" (printf "http://%s:8090" (include "plumbline.referenceName" .)) "key" (dict "env" "PLUMBLINE_REFERENCE_KEY") }}
{{- else if not (dig "shadow" "url" "" .Values.config) }}
{{- /* Sampling without a URL would load the model's weights in the sidecar. */}}
{{- $shadow = dict "sample" 0 }}
{{- end }}

{{- $host := include "plumbline.bindHost" . }}
{{- $config := dict "version" 1 "listen" (printf "%s:8000" $host) "admin" (printf "%s:9090" $host) "state_dir" "/var/lib/plumbline" "model" $model "shadow" $shadow }}
{{- $_ := set $config "admin_token" (dict "env" "PLUMBLINE_ADMIN_TOKEN") }}
{{- $_ = set $config "pool_token" (dict "env" "PLUMBLINE_POOL_TOKEN") }}
{{- $_ = set $config "shutdown" (dict "delay" "5s" "timeout" (printf "%ds" (int .Values.drainSeconds))) }}
{{- $config = mergeOverwrite $config (deepCopy .Values.config) }}
{{- $_ = set $config "backends" (concat $backends (.Values.config.backends | default list)) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "plumbline.configName" . }}
  labels:
    {{- include "plumbline.labels" (list . "engine") | nindent 4 }}
  annotations:
    # Pods of the last revision still mount theirs, and a rollback starts more of them.
    helm.sh/resource-policy: keep
data:
  plumbline.toml: |
    {{- include "plumbline.toml" $config | nindent 4 }}
