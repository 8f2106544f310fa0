{{- if .Values.monitoring.enabled }}
{{- $name := include "plumbline.name" . }}
{{- $labels := include "plumbline.labels" (list . "monitoring") | fromYaml -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels:
    {{- merge dict .Values.monitoring.labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "plumbline.selector" (list . "engine") | nindent 6 }}
  podMetricsEndpoints:
    - port: plumbline-admin
      interval: 15s
      relabelings:
        # A pod has the first label under a Rollout, and the second under a Deployment.
        - action: replace
          sourceLabels:
            - __meta_kubernetes_pod_label_rollouts_pod_template_hash
            - __meta_kubernetes_pod_label_pod_template_hash
          separator: ";"
          regex: ";?([^;]+).*"
          targetLabel: revision
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels:
    {{- merge dict .Values.monitoring.labels $labels | toYaml | nindent 4 }}
spec:
  {{- include "plumbline.dashboardFile" (list . "alerts.yml") | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboards
  labels:
    {{- merge dict .Values.monitoring.dashboardLabels $labels | toYaml | nindent 4 }}
data:
  {{- range list "overview.json" "canary.json" }}
  plumbline-{{ . }}: |
    {{- include "plumbline.dashboardFile" (list $ .) | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "plumbline.dashboardFile" -}}
{{- $path := printf "dashboards/%s" (last .) -}}
{{ (first .).Files.Get $path | required (printf "%s is missing: copy the chart with `helm package`, which follows the link" $path) }}
{{- end }}
