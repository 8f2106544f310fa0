{{/* Short enough for the longest suffix, "-reference-" and a hash, within 63 characters. */}}
{{- define "plumbline.name" -}}
{{- if gt (len .Release.Name) 44 -}}
{{ .Release.Name | trunc 35 }}-{{ .Release.Name | sha256sum | trunc 8 }}
{{- else -}}
{{ .Release.Name }}
{{- end -}}
{{- end }}

{{/* Takes the root and a component's name. */}}
{{- define "plumbline.selector" -}}
app.kubernetes.io/name: plumbline
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "plumbline.labels" -}}
{{ include "plumbline.selector" . }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
helm.sh/chart: plumbline-{{ (first .).Chart.Version }}
{{- end }}

{{- define "plumbline.modelHash" -}}
{{ list .Values.model.source .Values.model.revision | toJson | sha256sum | trunc 8 }}
{{- end }}

{{/* Named for the model, so that no sidecar is ever judged by another model's reference. */}}
{{- define "plumbline.referenceName" -}}
{{ include "plumbline.name" . }}-reference-{{ include "plumbline.modelHash" . }}
{{- end }}

{{/*
Named for what describes the engine. Old pods must not reload a new model's settings in the middle
of a rollout; every other change keeps the name, and so restarts nothing. Raise $format when the
chart writes a key or names a variable that the pods of an earlier chart don't have.
*/}}
{{- define "plumbline.configName" -}}
{{- $format := 2 -}}
{{- $engine := list $format (include "plumbline.modelHash" .) .Values.model.precision .Values.engine.kind .Values.engine.apiKeySecret -}}
{{ include "plumbline.name" . }}-{{ $engine | toJson | sha256sum | trunc 8 }}
{{- end }}

{{- define "plumbline.tokensName" -}}
{{ .Values.tokensSecret | default (printf "%s-tokens" (include "plumbline.name" .)) }}
{{- end }}

{{/* The host of a listener's address. Values that are reused from an older release have none. */}}
{{- define "plumbline.bindHost" -}}
{{ eq (.Values.bindAddress | default "::") "::" | ternary "[::]" "0.0.0.0" }}
{{- end }}
