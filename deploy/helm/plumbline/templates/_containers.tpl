{{/* What the containers that run Plumbline have in common. */}}

{{- define "plumbline.securityContext" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: { drop: [ALL] }
seccompProfile: { type: RuntimeDefault }
{{- end }}

{{/* Takes the variable's name, the Secret's name and its key. Nothing if there is no Secret. */}}
{{- define "plumbline.secretEnv" -}}
{{- if index . 1 -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: { name: {{ index . 1 | quote }}, key: {{ index . 2 }} }
{{- end -}}
{{- end }}

{{- define "plumbline.modelVolumes" -}}
{{- $models := merge (dict "name" "models") (.Values.model.volume | default (dict "emptyDir" dict)) -}}
{{ prepend .Values.volumes $models | toYaml }}
{{- end }}

{{/*
For a pod without an engine. It reads a volume that the engines fill, or else downloads for itself.
*/}}
{{- define "plumbline.ownModelFiles" -}}
{{- $isShared := and (not (empty .Values.model.volume)) (not (hasKey .Values.model.volume "emptyDir")) -}}
volumeMounts:
  {{- prepend .Values.volumeMounts (dict "name" "models" "mountPath" "/models" "readOnly" $isShared) | toYaml | nindent 2 }}
env:
  - { name: HF_HOME, value: /models }
  {{- if $isShared }}
  - { name: HF_HUB_OFFLINE, value: "1" }
  {{- else }}
  {{- include "plumbline.secretEnv" (list "HF_TOKEN" .Values.model.tokenSecret "token") | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "plumbline.modelArgs" -}}
- {{ printf "--model=%s" .Values.model.source | quote }}
{{- with .Values.model.revision }}
- {{ printf "--revision=%s" . | quote }}
{{- end }}
{{- end }}

{{/* Service links are off because a Service named `vllm` would set VLLM_PORT. */}}
{{- define "plumbline.podDefaults" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}
