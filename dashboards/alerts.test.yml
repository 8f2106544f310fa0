# promtool test rules dashboards/alerts.test.yml
#
# Each case states every alert that fires, so it also shows that the others stay quiet.
# Samples are a minute apart: `0+60x120` is one event a second for two hours.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy fleet, whose model loops now and then
    interval: 1m
    input_series:
      - series: up{job="m", instance="p1"}
        values: 1x120
      - series: plumbline_ready{job="m", instance="p1"}
        values: 1x120
      - series: plumbline_config_valid{job="m", instance="p1"}
        values: 1x120
      - series: plumbline_certificates_valid{job="m", instance="p1"}
        values: 1x15 0x5 1x100
      - series: plumbline_refusals_total{job="m", instance="p1", limit="header_timeout"}
        values: 0+60x120
      - series: plumbline_backend_state{job="m", instance="p1", backend="a", state="down"}
        values: 0x120
      - series: plumbline_backend_verdict{job="m", instance="p1", backend="a", verdict="sound"}
        values: 1x120
      - series: plumbline_backend_verdict{job="m", instance="p1", backend="a", verdict="suspect"}
        values: 0x120
      - series: plumbline_backend_verdict{job="m", instance="p1", backend="a", verdict="wrong"}
        values: 0x120
      - series: plumbline_backend_verdict_since_timestamp_seconds{job="m", instance="p1", backend="a", verdict="sound", reason="passed_exam"}
        values: 1x120
      - series: plumbline_convictions_total{job="m", instance="p1", backend="a", reason="divergence"}
        values: 0x30 1x90
      - series: plumbline_requests_total{job="m", instance="p1", route="chat"}
        values: 0+600x120
      - series: plumbline_refusals_total{job="m", instance="p1", limit="body_size"}
        values: 0+1x120
      - series: plumbline_answers_total{job="m", instance="p1", backend="a", outcome="complete"}
        values: 0+585x120
      - series: plumbline_answers_total{job="m", instance="p1", backend="a", outcome="rescued"}
        values: 0+12x120
      - series: plumbline_answers_total{job="m", instance="p1", backend="a", outcome="failed"}
        values: 0+2x120
      - series: plumbline_backend_failures_total{job="m", instance="p1", backend="a", cause="cut"}
        values: 0+2x120
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="ok"}
        values: 0+588x120
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="loop"}
        values: 0+12x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="ok"}
        values: 0+597x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="loop"}
        values: 0+3x120
      - series: plumbline_failed_rescues_total{job="m", instance="p1", reason="repeats"}
        values: 0+3x120
      - series: plumbline_failed_rescues_total{job="m", instance="p1", reason="budget"}
        values: 0x30 9x90
      - series: plumbline_prompt_checks_total{job="m", instance="p1", backend="a", by="ids", result="same"}
        values: 0+500x120
      - series: plumbline_prompt_checks_total{job="m", instance="p1", backend="a", by="ids", result="split"}
        values: 0+99x120
      - series: plumbline_prompt_checks_total{job="m", instance="p1", backend="a", by="ids", result="different"}
        values: 0x30 1x90
      - series: plumbline_shadow_reference_up{job="m", instance="p1"}
        values: 1x120
      - series: plumbline_shadow_reference_doubted{job="m", instance="p1"}
        values: 0x120
      - series: plumbline_shadow_score_count{job="m", instance="p1", backend="a"}
        values: 0+2x120
      - series: plumbline_shadow_skipped_total{job="m", instance="p1", check="all", reason="constrained"}
        values: 0+4x120
      - series: plumbline_shadow_skipped_total{job="m", instance="p1", check="all", reason="queue_full"}
        values: 0x30 5x90
      - series: plumbline_rollout_state{job="m", instance="p1", state="running"}
        values: 1x60 0x60
      - series: plumbline_rollout_state{job="m", instance="p1", state="rolled_back"}
        values: 0x120
      - series: plumbline_added_delay_seconds_bucket{job="m", instance="p1", stage="request", le="0.001"}
        values: 0+590x120
      - series: plumbline_added_delay_seconds_bucket{job="m", instance="p1", stage="request", le="1"}
        values: 0+600x120
      - series: plumbline_added_delay_seconds_bucket{job="m", instance="p1", stage="request", le="+Inf"}
        values: 0+600x120
      - series: plumbline_added_delay_seconds_bucket{job="m", instance="p1", stage="rescue", le="0.001"}
        values: 0x120
      - series: plumbline_added_delay_seconds_bucket{job="m", instance="p1", stage="rescue", le="1"}
        values: 0+12x120
      - series: plumbline_added_delay_seconds_bucket{job="m", instance="p1", stage="rescue", le="+Inf"}
        values: 0+12x120
    promql_expr_test:
      - expr: &firing count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 40m
        exp_samples: []
      - expr: *firing
        eval_time: 1h
        exp_samples: []
      - expr: *firing
        eval_time: 2h
        exp_samples: []

  - name: one client makes a third of all answers loop, and those in tool calls fail
    interval: 1m
    input_series:
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="ok"}
        values: 0+400x120
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="loop"}
        values: 0+200x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="ok"}
        values: 0+450x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="loop"}
        values: 0+150x120
      - series: plumbline_answers_total{job="m", instance="p1", backend="a", outcome="complete"}
        values: 0+400x120
      - series: plumbline_answers_total{job="m", instance="p1", backend="a", outcome="ended"}
        values: 0+100x120
      - series: plumbline_answers_total{job="m", instance="p1", backend="a", outcome="failed"}
        values: 0+100x120
      - series: plumbline_backend_failures_total{job="m", instance="p1", backend="a", cause="error"}
        values: 0x120
      - series: plumbline_failed_rescues_total{job="m", instance="p1", reason="repeats"}
        values: 0+50x120
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples: []

  - name: one client makes the only backend loop
    interval: 1m
    input_series:
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="ok"}
        values: 0+100x120
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="loop"}
        values: 0+500x120
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples: []

  - name: a client that loops on one connection and spends the budget pages nobody
    interval: 1m
    input_series:
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="ok"}
        values: 0+300x120
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="loop"}
        values: 0+300x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="ok"}
        values: 0+597x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="loop"}
        values: 0+3x120
      - series: plumbline_failed_rescues_total{job="m", instance="p1", reason="budget"}
        values: 0+200x120
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - labels: '{alertname="PlumblineBackendLoopsMoreThanPeers", severity="warning"}'
            value: 1
          - labels: '{alertname="PlumblineRescueBudgetSpent", severity="warning"}'
            value: 1

  - name: a lone backend has the wrong tool parser
    interval: 1m
    input_series:
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="ok"}
        values: 0+5x120
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="broken"}
        values: 0+5x120
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - labels: '{alertname="PlumblineBrokenAnswers", severity="warning"}'
            value: 1

  - name: one backend breaks more calls than its peer
    interval: 1m
    input_series:
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="ok"}
        values: 0+90x120
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="broken"}
        values: 0+10x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="ok"}
        values: 0+99x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="broken"}
        values: 0+1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - labels: '{alertname="PlumblineBrokenAnswers", severity="warning"}'
            value: 1

  - name: a model breaks one call in ten everywhere
    interval: 1m
    input_series:
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="ok"}
        values: 0+90x120
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="broken"}
        values: 0+10x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="ok"}
        values: 0+90x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="broken"}
        values: 0+10x120
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples: []

  - name: a few loops in little traffic prove nothing
    interval: 1m
    input_series:
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="ok"}
        values: 0+2x120
      - series: plumbline_first_attempts_total{job="m", instance="p1", backend="a", outcome="loop"}
        values: 0+2x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="ok"}
        values: 0+597x120
      - series: plumbline_first_attempts_total{job="m", instance="p2", backend="a", outcome="loop"}
        values: 0+3x120
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples: []

  - name: an engine takes ten minutes to start, and its reference twenty
    interval: 1m
    input_series:
      - series: up{job="m", instance="p1"}
        values: 1x60
      - series: plumbline_ready{job="m", instance="p1"}
        values: 0x11 1x49
      - series: plumbline_backend_state{job="m", instance="p1", backend="a", state="down"}
        values: 1x10 0x50
      - series: plumbline_shadow_reference_up{job="m", instance="p1"}
        values: 0x20 1x40
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 1h
        exp_samples: []

  - name: a backend is wrong from before the first scrape, and is then restarted
    interval: 1m
    input_series:
      - series: plumbline_backend_verdict{job="m", instance="p1", backend="a", verdict="wrong"}
        values: 1x10 0x10
      - series: plumbline_convictions_total{job="m", instance="p1", backend="a", reason="garbage"}
        values: 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - labels: '{alertname="PlumblineBackendWrong", severity="critical"}'
            value: 1
      - expr: *firing
        eval_time: 12m
        exp_samples: []

  - name: one sidecar loses its engine, and later the other does too
    interval: 1m
    input_series:
      - series: up{job="m", instance="p1"}
        values: 1x60
      - series: up{job="m", instance="p2"}
        values: 1x60
      - series: plumbline_ready{job="m", instance="p1"}
        values: 1x5 0x55
      - series: plumbline_ready{job="m", instance="p2"}
        values: 1x30 0x30
      - series: plumbline_backend_state{job="m", instance="p1", backend="a", state="down"}
        values: 0x5 1x55
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - labels: '{alertname="PlumblineBackendDown", severity="warning"}'
            value: 1
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - labels: '{alertname="PlumblineBackendDown", severity="warning"}'
            value: 1
          - labels: '{alertname="PlumblineNothingServes", severity="critical"}'
            value: 1

  - name: Plumbline dies, and later its target is removed
    interval: 1m
    input_series:
      - series: up{job="m", instance="p1"}
        values: 1x10 0x20 stale
      - series: plumbline_ready{job="m", instance="p1"}
        values: 1x10 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - labels: '{alertname="PlumblineNothingServes", severity="critical"}'
            value: 1
      - expr: *firing
        eval_time: 40m
        exp_samples: []

  - name: a backend breaks answers off and there is no fallback
    interval: 1m
    input_series:
      - series: plumbline_answers_total{job="m", instance="p1", backend="a", outcome="complete"}
        values: 0+80x120
      - series: plumbline_answers_total{job="m", instance="p1", backend="a", outcome="failed"}
        values: 0+20x120
      - series: plumbline_backend_failures_total{job="m", instance="p1", backend="a", cause="cut"}
        values: 0+20x120
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - labels: '{alertname="PlumblineAnswersFailing", severity="critical"}'
            value: 1

  - name: a backend breaks answers off and all are rescued
    interval: 1m
    input_series:
      - series: plumbline_answers_total{job="m", instance="p1", backend="a", outcome="rescued"}
        values: 0+50x120
      - series: plumbline_answers_total{job="m", instance="p1", backend="a", outcome="failed"}
        values: 0x120
      - series: plumbline_backend_failures_total{job="m", instance="p1", backend="a", cause="cut"}
        values: 0+50x120
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []

  - name: the only request of a quiet night fails
    interval: 1m
    input_series:
      - series: plumbline_answers_total{job="m", instance="p1", backend="a", outcome="failed"}
        values: 0x5 1x3 2x3 3x20
      - series: plumbline_backend_failures_total{job="m", instance="p1", backend="a", cause="cut"}
        values: 0x5 1x3 2x3 3x20
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples: []

  - name: a backend without a declared precision diverges
    interval: 1m
    input_series:
      - series: plumbline_backend_verdict{job="m", instance="p1", backend="a", verdict="suspect"}
        values: 1x60
      - series: plumbline_shadow_reference_doubted{job="m", instance="p1"}
        values: 0x60
      - series: plumbline_convictions_total{job="m", instance="p1", backend="a", reason="divergence"}
        values: 0+1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - labels: '{alertname="PlumblineBackendSuspect", severity="warning"}'
            value: 1

  - name: every backend diverges, so the reference is doubted instead
    interval: 1m
    input_series:
      - series: plumbline_backend_verdict{job="m", instance="p1", backend="a", verdict="suspect"}
        values: 1x60
      - series: plumbline_backend_verdict{job="m", instance="p1", backend="b", verdict="suspect"}
        values: 1x60
      - series: plumbline_shadow_reference_doubted{job="m", instance="p1"}
        values: 1x60
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - labels: '{alertname="PlumblineReferenceDoubted", severity="warning"}'
            value: 1

  - name: a backend passes its exams and is convicted again and again
    interval: 1m
    input_series:
      - series: plumbline_backend_verdict{job="m", instance="p1", backend="a", verdict="wrong"}
        values: 0x120
      - series: plumbline_backend_verdict{job="m", instance="p1", backend="a", verdict="suspect"}
        values: 0x10 1x80 0x30
      - series: plumbline_backend_verdict_since_timestamp_seconds{job="m", instance="p1", backend="a", verdict="suspect", reason="unconfirmed"}
        values: _x11 660x80 stale
      - series: plumbline_convictions_total{job="m", instance="p1", backend="a", reason="divergence"}
        values: 0x10 1x10 2x10 3x90
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: []
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - labels: '{alertname="PlumblineBackendConvicted", severity="warning"}'
            value: 1
      - expr: *firing
        eval_time: 2h
        exp_samples: []

  - name: the prompts with tools come out wrong
    interval: 1m
    input_series:
      - series: plumbline_prompt_checks_total{job="m", instance="p1", backend="a", by="ids", result="same"}
        values: 0+95x120
      - series: plumbline_prompt_checks_total{job="m", instance="p1", backend="a", by="ids", result="different"}
        values: 0+5x120
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - labels: '{alertname="PlumblinePromptsDiffer", severity="warning"}'
            value: 1

  - name: the reference stays down
    interval: 1m
    input_series:
      - series: plumbline_shadow_reference_up{job="m", instance="p1"}
        values: 0x60
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - labels: '{alertname="PlumblineReferenceDown", severity="warning"}'
            value: 1

  - name: the reference can't keep up
    interval: 1m
    input_series:
      - series: plumbline_shadow_score_count{job="m", instance="p1", backend="a"}
        values: 0+2x120
      - series: plumbline_shadow_skipped_total{job="m", instance="p1", check="all", reason="queue_full"}
        values: 0+8x120
    promql_expr_test:
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - labels: '{alertname="PlumblineShadowBehind", severity="warning"}'
            value: 1

  - name: a canary is rolled back
    interval: 1m
    input_series:
      - series: plumbline_rollout_state{job="m", instance="p1", state="rolled_back"}
        values: 0x10 1x10
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - labels: '{alertname="PlumblineCanaryRolledBack", severity="warning"}'
            value: 1

  - name: a bad file is mended at once, and another is left
    interval: 1m
    input_series:
      - series: plumbline_config_valid{job="m", instance="p1"}
        values: 1x5 0x2 1x10 0x20
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - labels: '{alertname="PlumblineConfigRefused", severity="warning"}'
            value: 1

  - name: renewed certificates are broken
    interval: 1m
    input_series:
      - series: plumbline_certificates_valid{job="m", instance="p1"}
        values: 1x5 0x30
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - labels: '{alertname="PlumblineCertificatesRefused", severity="warning"}'
            value: 1

  - name: a tenth of the requests meet a limit
    interval: 1m
    input_series:
      - series: plumbline_requests_total{job="m", instance="p1", route="chat"}
        values: 0+600x120
      - series: plumbline_refusals_total{job="m", instance="p1", limit="body_size"}
        values: 0+60x120
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - labels: '{alertname="PlumblineRefusingRequests", severity="warning"}'
            value: 1

  - name: requests wait in Plumbline
    interval: 1m
    input_series:
      - series: plumbline_added_delay_seconds_bucket{job="m", instance="p1", stage="request", le="0.25"}
        values: 0+300x120
      - series: plumbline_added_delay_seconds_bucket{job="m", instance="p1", stage="request", le="1"}
        values: 0+600x120
      - series: plumbline_added_delay_seconds_bucket{job="m", instance="p1", stage="request", le="+Inf"}
        values: 0+600x120
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - labels: '{alertname="PlumblineAddsDelay", severity="warning"}'
            value: 1
