apiVersion: 1
providers:
  - name: Plumbline
    type: file
    options:
      path: /etc/grafana/dashboards
