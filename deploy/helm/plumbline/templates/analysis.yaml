{{- if .Values.rollout.enabled }}
{{- $name := include "plumbline.name" . }}
{{- $rollout := .Values.rollout }}
{{- if not .Values.monitoring.enabled }}
{{- fail "rollout.enabled needs monitoring.enabled, whose PodMonitor adds the revision label" }}
{{- end }}
{{- $prometheus := required "rollout.enabled needs rollout.prometheus, the URL of your Prometheus" $rollout.prometheus }}
{{- $looks := sub $rollout.maxStepMinutes $rollout.minStepMinutes | add1 }}
{{- if lt $looks 2 }}
{{- fail "rollout.maxStepMinutes must be above rollout.minStepMinutes" }}
{{- end }}
{{- $canary := printf `namespace="%s", backend="engine", revision="{{args.canary}}"` .Release.Namespace }}
{{- $stable := printf `namespace="%s", backend="engine", revision="{{args.stable}}"` .Release.Namespace }}
{{- /* Argo asks again every 10 s, and by default rolls back after four errors. */}}
{{- $errors := mul $rollout.maxStepMinutes 6 }}
{{- $window := printf "%dm" (int $rollout.maxStepMinutes) -}}
# Each query gives an upper and a lower bound, three standard errors from the estimate, on how
# much more often the canary's first attempts have the outcome. With no data both are NaN.
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: {{ $name }}-answers
  labels:
    {{- include "plumbline.labels" (list . "analysis") | nindent 4 }}
spec:
  args: [{ name: canary }, { name: stable }]
  metrics:
    {{- range $outcome, $margin := $rollout.margins }}
    {{- $ours := dict "pods" $canary "outcome" $outcome "window" $window }}
    {{- $theirs := dict "pods" $stable "outcome" $outcome "window" $window }}
    - name: {{ $outcome }}
      initialDelay: {{ $rollout.minStepMinutes }}m
      interval: 1m
      count: {{ $looks }}
      successCondition: result[0] < {{ $margin }}
      failureCondition: result[0] >= {{ $margin }} && result[1] > 0
      # The first pass or failure decides. If none comes, the rollout pauses for a person.
      consecutiveSuccessLimit: 1
      failureLimit: 0
      inconclusiveLimit: {{ sub $looks 1 }}
      consecutiveErrorLimit: {{ $errors }}
      provider:
        prometheus:
          address: {{ $prometheus | quote }}
          query: |
            sort_desc(
              (label_replace(vector(3), "bound", "upper", "", "") or vector(-3))
              * scalar(sqrt(
                {{- include "plumbline.variance" $ours | nindent 16 }}
                +
                {{- include "plumbline.variance" $theirs | nindent 16 }}
              ))
              + scalar(
                {{- include "plumbline.share" $ours | nindent 16 }}
                -
                {{- include "plumbline.share" $theirs | nindent 16 }}
              )
            )
    {{- end }}
    {{- /* These bound how much longer the canary's median time is. Under 30 times prove nothing, and pass. */}}
    {{- $times := dict "firstToken" (list "first_turn_latency" 0.05) "betweenTokens" (list "time_between_tokens" 0.002) }}
    {{- range $measure, $margin := $rollout.slowdown }}
    {{- $histogram := printf "plumbline_%s_seconds" (index $times $measure 0) }}
    {{- $ours := dict "pods" $canary "histogram" $histogram "window" $window }}
    {{- $theirs := dict "pods" $stable "histogram" $histogram "window" $window }}
    - name: {{ kebabcase $measure }}
      initialDelay: {{ $rollout.minStepMinutes }}m
      interval: 1m
      count: {{ $looks }}
      successCondition: result[0] < {{ $margin }}
      failureCondition: result[0] >= {{ $margin }} && result[1] >= {{ $margin }}
      consecutiveSuccessLimit: 1
      failureLimit: 0
      inconclusiveLimit: {{ sub $looks 1 }}
      consecutiveErrorLimit: {{ $errors }}
      provider:
        prometheus:
          address: {{ $prometheus | quote }}
          query: |
            sort_desc(
              {{- range $bound, $ranks := dict "lower" (list "0.5 -" "0.5 +") "upper" (list "0.4 +" "0.5 -") }}
              {{- if eq $bound "upper" }} or{{ end }}
              label_replace(
                (
                  ({{ include "plumbline.quantile" (list $ours (first $ranks)) }} - {{ index $times $measure 1 }})
                  / {{ include "plumbline.quantile" (list $theirs (last $ranks)) }} - 1
                  and {{ include "plumbline.times" $ours }} >= 30
                  and {{ include "plumbline.times" $theirs }} >= 30
                ) or vector(-1),
                "bound", "{{ $bound }}", "", ""
              )
              {{- end }}
            )
    {{- end }}
---
# Runs for the whole rollout. If stable pods are found wrong too, the canary isn't to blame.
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: {{ $name }}-verdicts
  labels:
    {{- include "plumbline.labels" (list . "analysis") | nindent 4 }}
spec:
  args: [{ name: canary }, { name: stable }]
  metrics:
    - name: wrong
      interval: 1m
      failureCondition: len(result) > 0
      consecutiveErrorLimit: {{ $errors }}
      provider:
        prometheus:
          address: {{ $prometheus | quote }}
          query: |
            sum(plumbline_backend_verdict{ {{- $canary }}, verdict="wrong"}) > 0
            unless sum(plumbline_backend_verdict{ {{- $stable }}, verdict="wrong"}) > 0
{{- if $rollout.check.enabled }}
---
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: {{ $name }}-check
  labels:
    {{- include "plumbline.labels" (list . "analysis") | nindent 4 }}
spec:
  metrics:
    - name: check
      provider:
        job:
          spec:
            {{- include "plumbline.checkJob" . | nindent 12 }}
{{- end }}
{{- end }}

{{/* One made-up attempt of each kind (Agresti and Caffo) keeps a few clean answers from passing. */}}
{{- define "plumbline.share" -}}
(sum(increase(plumbline_first_attempts_total{ {{- .pods }}, outcome="{{ .outcome }}"}[{{ .window }}])) + 1)
/ {{ include "plumbline.attempts" . }}
{{- end }}

{{- define "plumbline.variance" -}}
{{ include "plumbline.share" . }}
* (sum(increase(plumbline_first_attempts_total{ {{- .pods }}, outcome!="{{ .outcome }}"}[{{ .window }}])) + 1)
/ {{ include "plumbline.attempts" . }} ^ 2
{{- end }}

{{- define "plumbline.attempts" -}}
(sum(increase(plumbline_first_attempts_total{ {{- .pods -}} }[{{ .window }}])) + 2)
{{- end }}

{{/* The quantile that lies three standard errors from a rank such as "0.5 +". */}}
{{- define "plumbline.quantile" -}}
{{- $of := first . -}}
histogram_quantile({{ last . }} 1.5 / scalar(sqrt({{ include "plumbline.times" $of }})), sum by (le) (increase({{ $of.histogram }}_bucket{ {{- $of.pods -}} }[{{ $of.window }}])))
{{- end }}

{{- define "plumbline.times" -}}
sum(increase({{ .histogram }}_count{ {{- .pods -}} }[{{ .window }}]))
{{- end }}
