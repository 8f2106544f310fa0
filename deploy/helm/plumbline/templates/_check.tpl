{{- define "plumbline.checkJob" -}}
# Exit code 1 is a verdict. Any other may be a reference that is still loading, so it is retried.
backoffLimit: 7
podFailurePolicy:
  rules:
    - action: FailJob
      onExitCodes: { operator: In, values: [1] }
activeDeadlineSeconds: {{ add .Values.engine.startSeconds (mul 60 .Values.rollout.maxStepMinutes) }}
template:
  metadata:
    labels:
      {{- include "plumbline.selector" (list . "check") | nindent 6 }}
  spec:
    {{- include "plumbline.podDefaults" . | nindent 4 }}
    restartPolicy: Never
    containers:
      - name: check
        image: {{ .Values.image | quote }}
        args:
          - check
          {{- include "plumbline.modelArgs" . | nindent 10 }}
          - --backend=http://{{ include "plumbline.name" . }}-canary:8001
          {{- if .Values.reference.enabled }}
          - --reference=http://{{ include "plumbline.referenceName" . }}:8090
          {{- end }}
          {{- if .Values.engine.backend.tolerance }}
          - --tolerance={{ .Values.engine.backend.tolerance }}
          {{- else if .Values.model.precision }}
          - --precision={{ .Values.model.precision }}
          {{- end }}
          {{- if .Values.engine.backend.logprobs }}
          - --logprobs
          {{- end }}
          {{- with dig "model" "template" "" .Values.config }}
          - {{ printf "--template=%s" . | quote }}
          {{- end }}
          {{- with .Values.rollout.check.args }}{{ toYaml . | nindent 10 }}{{ end }}
        {{- include "plumbline.ownModelFiles" . | nindent 8 }}
          {{- include "plumbline.secretEnv" (list "PLUMBLINE_API_KEY" .Values.engine.apiKeySecret "key") | nindent 10 }}
          {{- if .Values.reference.enabled }}
          {{- include "plumbline.secretEnv" (list "PLUMBLINE_REFERENCE_KEY" (include "plumbline.tokensName" .) "reference") | nindent 10 }}
          {{- end }}
        resources: {{ toJson .Values.rollout.check.resources }}
        securityContext:
          {{- include "plumbline.securityContext" . | nindent 10 }}
    volumes:
      {{- include "plumbline.modelVolumes" . | nindent 6 }}
{{- end }}
