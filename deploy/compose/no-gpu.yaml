# Add with `-f compose.yaml -f no-gpu.yaml`: Plumbline's own small CPU server stands in for vLLM.
services:
  engine:
    image: !reset null
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    entrypoint: [plumbline, reference]
    command:
      - --model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --listen=0.0.0.0:8001
      - --device=cpu
      - --allow-unauthenticated # Only Compose's own network reaches it.
    deploy: !reset null
