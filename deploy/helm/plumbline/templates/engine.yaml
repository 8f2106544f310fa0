{{- $name := include "plumbline.name" . }}
{{- if and .Values.engine.apiKeySecret (ne .Values.engine.kind "vllm") }}
{{- fail "engine.apiKeySecret is for vLLM only: the chart can't make trtllm-serve demand a key" }}
{{- end }}
{{- if .Values.rollout.enabled -}}
apiVersion: argoproj.io/v1alpha1
kind: Rollout
{{- else -}}
apiVersion: apps/v1
kind: Deployment
{{- end }}
metadata:
  name: {{ $name }}
  labels:
    {{- include "plumbline.labels" (list . "engine") | nindent 4 }}
spec:
  {{- if not (kindIs "invalid" .Values.replicas) }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "plumbline.selector" (list . "engine") | nindent 6 }}
  # The engine's start, and ten minutes to pull its image.
  progressDeadlineSeconds: {{ add .Values.engine.startSeconds 600 }}
  {{- if .Values.rollout.enabled }}
  # A canary that fails admission never becomes ready.
  progressDeadlineAbort: true
  strategy:
    canary:
      maxSurge: {{ .Values.maxSurge }}
      maxUnavailable: {{ .Values.maxUnavailable }}
      # The Services select these. With stableService, Argo and Helm would both write a selector.
      stableMetadata:
        labels: { plumbline/track: stable }
      canaryMetadata:
        labels: { plumbline/track: canary }
      analysis:
        templates:
          - templateName: {{ $name }}-verdicts
        {{- include "plumbline.revisionArgs" . | nindent 8 }}
      steps:
        {{- range $index, $weight := .Values.rollout.steps }}
        - setWeight: {{ $weight }}
        - analysis:
            templates:
              - templateName: {{ $name }}-answers
              {{- if and (eq $index 0) $.Values.rollout.check.enabled }}
              - templateName: {{ $name }}-check
              {{- end }}
            {{- include "plumbline.revisionArgs" $ | nindent 12 }}
        {{- end }}
  {{- else }}
  strategy:
    rollingUpdate:
      maxSurge: {{ .Values.maxSurge }}
      maxUnavailable: {{ .Values.maxUnavailable }}
  {{- end }}
  template:
    {{- include "plumbline.pod" . | nindent 4 }}

{{- define "plumbline.revisionArgs" -}}
args:
  - { name: canary, valueFrom: { podTemplateHashValue: Latest } }
  - { name: stable, valueFrom: { podTemplateHashValue: Stable } }
{{- end }}
