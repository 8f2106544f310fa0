global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: plumbline
    static_configs:
      - targets: ["plumbline:9090"]
