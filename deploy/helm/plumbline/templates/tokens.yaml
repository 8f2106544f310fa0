{{- if not .Values.tokensSecret }}
{{- $name := include "plumbline.tokensName" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "plumbline.labels" (list . "engine") | nindent 4 }}
data:
  {{- range list "admin" "pool" "reference" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
