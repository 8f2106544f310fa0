{{- $name := include "plumbline.name" . -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "plumbline.labels" (list . "engine") | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "plumbline.selector" (list . "engine") | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: 8000 }
{{- if .Values.fallback.enabled }}
---
# It leads to sidecars, which know a rescue of their own when it comes back.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-fallback
  labels:
    {{- include "plumbline.labels" (list . "engine") | nindent 4 }}
spec:
  selector:
    {{- include "plumbline.selector" (list . "engine") | nindent 4 }}
    {{- if .Values.rollout.enabled }}
    plumbline/track: stable
    {{- end }}
  ports:
    - { name: http, port: 8000, targetPort: 8000 }
{{- end }}
{{- if and .Values.rollout.enabled .Values.rollout.check.enabled }}
---
# It leads straight to the engines, since a sidecar would mend what `check` is looking for.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-canary
  labels:
    {{- include "plumbline.labels" (list . "engine") | nindent 4 }}
spec:
  selector:
    {{- include "plumbline.selector" (list . "engine") | nindent 4 }}
    plumbline/track: canary
  ports:
    - { name: http, port: 8001, targetPort: 8001 }
{{- end }}
