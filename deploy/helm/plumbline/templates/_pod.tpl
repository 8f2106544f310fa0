{{/* The engine's pod. Whatever changes here restarts engines, so it holds no chart version. */}}
{{- define "plumbline.pod" -}}
metadata:
  labels:
    {{- merge (include "plumbline.selector" (list . "engine") | fromYaml) .Values.pod.labels | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "kubectl.kubernetes.io/default-container" "engine") .Values.pod.annotations | toYaml | nindent 4 }}
spec:
  {{- mergeOverwrite (include "plumbline.podDefaults" . | fromYaml) .Values.pod.spec | toYaml | nindent 2 }}
  # The sidecar's delay and drain, then 30 s for the engine to exit.
  terminationGracePeriodSeconds: {{ add 5 .Values.drainSeconds 30 }}
  initContainers:
    - {{ include "plumbline.sidecar" . | indent 6 | trim }}
  containers:
    - {{ include "plumbline.engine" . | indent 6 | trim }}
  volumes:
    - { name: config, configMap: { name: {{ include "plumbline.configName" . }} } }
    - { name: state, emptyDir: {} }
    - { name: shm, emptyDir: { medium: Memory } }
    {{- include "plumbline.modelVolumes" . | nindent 4 }}
{{- end }}

{{- define "plumbline.sidecar" -}}
name: plumbline
image: {{ .Values.image | quote }}
restartPolicy: Always
args: [serve, --config=/etc/plumbline/plumbline.toml]
env:
  - { name: HF_HOME, value: /models }
  - { name: HF_HUB_OFFLINE, value: "1" }
  - { name: PLUMBLINE_LOG_FORMAT, value: json }
  {{- include "plumbline.secretEnv" (list "PLUMBLINE_ADMIN_TOKEN" (include "plumbline.tokensName" .) "admin") | nindent 2 }}
  {{- include "plumbline.secretEnv" (list "PLUMBLINE_POOL_TOKEN" (include "plumbline.tokensName" .) "pool") | nindent 2 }}
  {{- include "plumbline.secretEnv" (list "PLUMBLINE_REFERENCE_KEY" (include "plumbline.tokensName" .) "reference") | nindent 2 }}
  {{- include "plumbline.secretEnv" (list "PLUMBLINE_API_KEY" .Values.engine.apiKeySecret "key") | nindent 2 }}
  {{- with .Values.sidecar.env }}{{ toYaml . | nindent 2 }}{{ end }}
ports:
  - { name: http, containerPort: 8000 }
  - { name: plumbline-admin, containerPort: 9090 }
# The engine starts only once this passes, so it must not depend on the engine.
startupProbe:
  httpGet: { path: /healthz, port: 9090 }
  periodSeconds: 1
  failureThreshold: 120
readinessProbe:
  httpGet: { path: /readyz, port: 9090 }
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: { path: /healthz, port: 9090 }
  timeoutSeconds: 5
  failureThreshold: 6
lifecycle:
  # The kubelet would signal a sidecar only after the engine has gone.
  preStop:
    exec:
      command: [sh, -c, grep -qx plumbline /proc/1/comm && kill -TERM 1]
resources: {{ toJson .Values.sidecar.resources }}
securityContext:
  {{- include "plumbline.securityContext" . | nindent 2 }}
volumeMounts:
  - { name: config, mountPath: /etc/plumbline, readOnly: true }
  - { name: state, mountPath: /var/lib/plumbline }
  - { name: models, mountPath: /models, readOnly: true }
  {{- with .Values.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "plumbline.engine" -}}
name: engine
image: {{ .Values.engine.image | quote }}
{{- if eq .Values.engine.kind "vllm" }}
command: [vllm, serve]
args:
{{- else }}
# NVIDIA's entry point sets up the libraries, and then runs its arguments.
args:
  - trtllm-serve
{{- end }}
  - {{ .Values.model.source | quote }}
  # Not loopback: its probes and `plumbline check` must see it without the sidecar.
  - {{ printf "--host=%s" (.Values.bindAddress | default "::") | quote }}
  - --port=8001
  {{- with .Values.model.revision }}
  - {{ printf "--revision=%s" . | quote }}
  {{- end }}
  {{- with .Values.engine.args }}{{ toYaml . | nindent 2 }}{{ end }}
env:
  - { name: HF_HOME, value: /models }
  {{- include "plumbline.secretEnv" (list "HF_TOKEN" .Values.model.tokenSecret "token") | nindent 2 }}
  {{- include "plumbline.secretEnv" (list "VLLM_API_KEY" .Values.engine.apiKeySecret "key") | nindent 2 }}
  {{- with .Values.engine.env }}{{ toYaml . | nindent 2 }}{{ end }}
ports:
  - { name: engine, containerPort: 8001 }
startupProbe:
  httpGet: { path: /health, port: 8001 }
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div (add .Values.engine.startSeconds 4) 5 }}
livenessProbe:
  httpGet: { path: /health, port: 8001 }
  timeoutSeconds: 10
  failureThreshold: 6
lifecycle:
  # Holds back its SIGTERM, which would drop its streams, until they have ended.
  preStop:
    httpGet: { path: /drained, port: 9090 }
resources: {{ toJson .Values.engine.resources }}
securityContext: {{ toJson .Values.engine.securityContext }}
volumeMounts:
  - { name: models, mountPath: /models }
  - { name: shm, mountPath: /dev/shm }
  {{- with .Values.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
