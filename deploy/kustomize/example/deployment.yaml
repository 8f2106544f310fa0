# Stands for a Deployment that you already have.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen
  labels:
    plumbline/sidecar: "true"
spec:
  selector:
    matchLabels: { app: qwen }
  template:
    metadata:
      labels: { app: qwen }
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          args: [Qwen/Qwen3-8B, --port=8000]
          ports:
            - { name: http, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /health, port: http }
          resources:
            limits: { nvidia.com/gpu: 1 }
