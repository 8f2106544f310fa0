# Required: image, engine.image and model.source.

# Plumbline's image, built from deploy/Dockerfile.
image: ""
replicas: 2
# What every container listens on. "::" takes IPv4 and IPv6. Set 0.0.0.0 if the nodes' kernel has no IPv6.
bindAddress: "::"

model:
  # A Hugging Face id, or a folder under /models.
  source: ""
  # A branch, tag or commit.
  revision: ""
  # bf16, 8bit or 4bit. Until it is set, divergence from the reference only alerts.
  precision: ""
  # Any volume source, mounted at /models as HF_HOME. The engine fills it and the sidecar reads it.
  # Without one, each pod downloads into an emptyDir.
  volume: {}
  # A Secret whose key `token` is a Hugging Face token. The sidecar never gets it.
  tokenSecret: ""

engine:
  # vllm or trtllm.
  kind: vllm
  image: ""
  # After the model, the host and the port.
  args: []
  env: []
  # A Secret whose key `key` is the API key that vLLM demands. Probes and `check` use it too.
  apiKeySecret: ""
  # How long it may take to download and load the model before it is restarted.
  startSeconds: 1800
  resources:
    limits:
      nvidia.com/gpu: 1
  securityContext: {}
  # More keys for its entry in [[backends]], such as logprobs or tolerance.
  backend: {}

sidecar:
  env: []
  resources:
    requests: { cpu: 250m, memory: 512Mi }
    limits: { memory: 2Gi }

# Laid over the configuration that the chart writes; `backends` are added to the chart's.
# Running sidecars reload it.
config:
  mode: observe

# A Secret with the keys `admin`, `pool` and `reference`. Without one the chart makes the tokens up,
# which `helm template`, and so Argo CD, would do anew each time.
tokensSecret: ""

# How long open requests may go on once a pod is told to stop.
drainSeconds: 300

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# Where answers move to in `guard` mode.
fallback:
  enabled: true
  # Another release's Service; give both the same tokensSecret. By default, this release's other pods.
  url: ""

# One reference model for all the sidecars. Without it no logits are checked.
reference:
  enabled: false
  # Plumbline's image on a CUDA base. By default, `image`.
  image: ""
  # cuda, or cpu for a small model.
  device: cuda
  args: []
  # `cuda` adds one GPU. Weights beyond --gpu-memory stream from the host's memory.
  resources: {}
  # More fields of its pod's spec, such as nodeSelector.
  podSpec: {}

# Needs the Prometheus Operator.
monitoring:
  enabled: false
  # The labels by which your Prometheus selects PodMonitors and PrometheusRules.
  labels: {}
  # Both cover every release, so one release should install them.
  alerts: true
  dashboards: true
  dashboardLabels:
    grafana_dashboard: "1"

# A Rollout in place of the Deployment. Needs Argo Rollouts 1.8 and `monitoring`.
rollout:
  enabled: false
  # Prometheus's URL, as Argo's controller reaches it.
  prometheus: ""
  # The canary's percentage of the pods at each step.
  steps: [10, 50]
  # A step lasts at least the first. If it has no verdict after the second, the rollout pauses.
  minStepMinutes: 5
  maxStepMinutes: 60
  # By how much the canary's share of each outcome may exceed the stable pods'.
  margins: { loop: 0.02, error: 0.02, broken: 0.02, length: 0.1 }
  # By how much its median times may exceed theirs: 0.25 is a quarter longer.
  slowdown: { firstToken: 0.25, betweenTokens: 0.25 }
  # `plumbline check` on the first canary. Without `reference`, its Job loads the model on the CPU.
  check:
    enabled: true
    args: []
    resources: {}

# For the engine's pods.
pod:
  labels: {}
  annotations: {}
  # More fields of the spec, such as nodeSelector, tolerations or serviceAccountName.
  spec: {}

# For every pod. The mounts go into every container, as for a chat template.
imagePullSecrets: []
volumes: []
volumeMounts: []

# A new pod needs a free GPU. With none to spare, swap these.
maxSurge: 1
maxUnavailable: 0
