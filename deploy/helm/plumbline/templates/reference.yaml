{{- if .Values.reference.enabled }}
{{- $resources := deepCopy .Values.reference.resources }}
{{- if eq .Values.reference.device "cuda" }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "plumbline.name" . }}-reference
  labels:
    {{- include "plumbline.labels" (list . "reference") | nindent 4 }}
spec:
  replicas: 1
  # No request waits for it, so an upgrade isn't worth a second GPU.
  strategy: { type: Recreate }
  progressDeadlineSeconds: {{ add .Values.engine.startSeconds 600 }}
  selector:
    matchLabels:
      {{- include "plumbline.selector" (list . "reference") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "plumbline.selector" (list . "reference") | nindent 8 }}
        plumbline/model: {{ include "plumbline.modelHash" . | quote }}
    spec:
      {{- mergeOverwrite (include "plumbline.podDefaults" . | fromYaml) .Values.reference.podSpec | toYaml | nindent 6 }}
      containers:
        - name: reference
          image: {{ .Values.reference.image | default .Values.image | quote }}
          args:
            - reference
            {{- include "plumbline.modelArgs" . | nindent 12 }}
            - {{ printf "--listen=%s:8090" (include "plumbline.bindHost" .) | quote }}
            - --device={{ .Values.reference.device }}
            {{- if not (regexMatch "--gpu-share" (join " " .Values.reference.args)) }}
            - --gpu-share=1
            {{- end }}
            {{- with .Values.reference.args }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- include "plumbline.ownModelFiles" . | nindent 10 }}
            {{- include "plumbline.secretEnv" (list "PLUMBLINE_REFERENCE_KEY" (include "plumbline.tokensName" .) "reference") | nindent 12 }}
          ports:
            - { name: http, containerPort: 8090 }
          startupProbe:
            httpGet: { path: /health, port: 8090 }
            periodSeconds: 5
            failureThreshold: {{ div (add .Values.engine.startSeconds 4) 5 }}
          livenessProbe:
            httpGet: { path: /health, port: 8090 }
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $resources }}
          securityContext:
            {{- include "plumbline.securityContext" . | nindent 12 }}
      volumes:
        {{- include "plumbline.modelVolumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "plumbline.referenceName" . }}
  labels:
    {{- include "plumbline.labels" (list . "reference") | nindent 4 }}
spec:
  selector:
    {{- include "plumbline.selector" (list . "reference") | nindent 4 }}
    plumbline/model: {{ include "plumbline.modelHash" . | quote }}
  ports:
    - { name: http, port: 8090, targetPort: 8090 }
{{- end }}
