# vLLM behind Plumbline on :8000, with Prometheus on :9091 and Grafana on :3000.
name: plumbline

services:
  engine:
    image: ${ENGINE_IMAGE:-vllm/vllm-openai:v0.32.0}
    entrypoint: [vllm, serve]
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --port=8001
    environment:
      HF_HOME: /models
      HF_TOKEN:
    volumes:
      - models:/models
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    restart: unless-stopped

  plumbline:
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    command:
      - serve
      - --config=/etc/plumbline/plumbline.toml
      - --model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    environment:
      HF_HUB_OFFLINE: "1"
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:9090:9090
    volumes:
      # The folder, since a mounted file keeps its old text when an editor replaces it.
      - ./plumbline:/etc/plumbline:ro
      - models:/models:ro
      - state:/var/lib/plumbline
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # So Compose stops Plumbline first, and the engine once its streams have ended.
    depends_on: [engine]
    stop_grace_period: 35s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9091:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../dashboards/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/plumbline.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/plumbline.yml:ro
      - ../../dashboards/overview.json:/etc/grafana/dashboards/overview.json:ro
      - ../../dashboards/canary.json:/etc/grafana/dashboards/canary.json:ro
    restart: unless-stopped

volumes:
  models:
  prometheus:
  state:
