# `critical` is meant to page, and `warning` to wait for the morning. A model that loops, or a
# client that makes it loop, raises nothing critical. docs/runbook.md has more on each alert.
#
# One `job` in one `namespace` is taken to be one model. Either label may be absent.
groups:
  - name: plumbline
    rules:
      - alert: PlumblineBackendWrong
        expr: max without (verdict) (plumbline_backend_verdict{verdict="wrong"}) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Backend {{ $labels.backend }} at {{ $labels.instance }} gives wrong answers."
          runbook: "Run `plumbline check` against it to see where it first differs, then restart it or roll it back."

      # A fleet that has never been ready is starting, and one without targets was scaled to zero.
      - alert: PlumblineNothingServes
        expr: |
          max by (job, namespace) (max_over_time(plumbline_ready[6h])) == 1
            and on (job, namespace) up
            unless on (job, namespace) plumbline_ready == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No process of {{ $labels.job }} has a serving backend that is up and admitted."
          runbook: "Run `plumbline status`. If it answers, look at the backends that it names; if not, Plumbline itself is down."

      # A loop in a tool call can fail an answer too, so the backends have to be failing as well.
      - alert: PlumblineAnswersFailing
        expr: |
          sum by (job, namespace) (increase(plumbline_answers_total{outcome="failed"}[5m]))
            / sum by (job, namespace) (increase(plumbline_answers_total[5m])) > 0.05
          and sum by (job, namespace) (increase(plumbline_backend_failures_total[5m]))
            / sum by (job, namespace) (increase(plumbline_answers_total[5m])) > 0.05
          and sum by (job, namespace) (increase(plumbline_answers_total{outcome="failed"}[5m])) >= 5
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the answers of {{ $labels.job }} fail and are not rescued."
          runbook: "On the overview, Backend failures names the backend and Rescues that failed says why no other took over."

      # Longer than a large engine takes to start.
      - alert: PlumblineBackendDown
        expr: max without (state) (plumbline_backend_state{state="down"}) == 1
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "Backend {{ $labels.backend }} at {{ $labels.instance }} is down."
          runbook: "Plumbline's log line `backend is down` has the cause. It is admitted again by itself once it answers."

      - alert: PlumblineBackendSuspect
        expr: |
          count by (job, namespace, backend) (
            plumbline_backend_verdict{verdict="suspect"} == 1
              unless on (job, instance) plumbline_shadow_reference_doubted == 1
              unless on (job, instance, backend)
                plumbline_backend_verdict_since_timestamp_seconds{reason="unconfirmed"}
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Backend {{ $labels.backend }} of {{ $labels.job }} diverges from the reference, and has no declared precision or sound peer."
          runbook: "If it has 4-bit weights, set its `precision`. If not, it is wrong: run `plumbline check` against it."

      - alert: PlumblineBackendConvicted
        expr: sum without (reason) (increase(plumbline_convictions_total[1h])) > 2.5
          unless on (job, instance, backend) (
            plumbline_backend_verdict{verdict=~"wrong|suspect"} == 1
              unless on (job, instance, backend)
                plumbline_backend_verdict_since_timestamp_seconds{reason="unconfirmed"}
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Backend {{ $labels.backend }} at {{ $labels.instance }} passes its exams, and keeps getting live requests wrong."
          runbook: "The fault may need long prompts, images or load. Replay a conviction's incident file with `plumbline check --request`."

      # Against all the other backends of its job, which get the same model and the same clients.
      - alert: PlumblineBackendLoopsMoreThanPeers
        expr: |
          instance_backend:plumbline_loops:increase30m / instance_backend:plumbline_first_attempts:increase30m
            > 0.05 + 3 * (
              sum by (job, namespace) (instance_backend:plumbline_loops:increase30m)
                - on (job, namespace) group_right () instance_backend:plumbline_loops:increase30m
            ) / (
              sum by (job, namespace) (instance_backend:plumbline_first_attempts:increase30m)
                - on (job, namespace) group_right () instance_backend:plumbline_first_attempts:increase30m
                >= 200
            )
          and instance_backend:plumbline_first_attempts:increase30m >= 200
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Backend {{ $labels.backend }} at {{ $labels.instance }} loops on {{ $value | humanizePercentage }} of its requests, far more than its peers."
          runbook: "Run `plumbline check` against it. If it passes, one client's requests all reach this backend."

      # Models break some calls by themselves, so a lone backend has to break one answer in five.
      - alert: PlumblineBrokenAnswers
        expr: |
          instance_backend:plumbline_broken:increase30m / instance_backend:plumbline_first_attempts:increase30m > 0.2
            and instance_backend:plumbline_broken:increase30m >= 20
          or instance_backend:plumbline_broken:increase30m / instance_backend:plumbline_first_attempts:increase30m
            > 0.02 + 3 * (
              sum by (job, namespace) (instance_backend:plumbline_broken:increase30m)
                - on (job, namespace) group_right () instance_backend:plumbline_broken:increase30m
            ) / (
              sum by (job, namespace) (instance_backend:plumbline_first_attempts:increase30m)
                - on (job, namespace) group_right () instance_backend:plumbline_first_attempts:increase30m
                >= 200
            )
            and instance_backend:plumbline_broken:increase30m >= 20
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Backend {{ $labels.backend }} at {{ $labels.instance }} breaks {{ $value | humanizePercentage }} of its answers."
          runbook: "On the overview, Broken answers by kind says how. `plumbline status` and `plumbline check --backend URL` name the likely cause."

      - alert: PlumblineRescueBudgetSpent
        expr: sum by (job, namespace) (rate(plumbline_failed_rescues_total{reason="budget"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} needs more rescues than its retry budget allows."
          runbook: "Find the backend or the client that causes them. Raise `guard.retry_budget` only if the fallbacks have room."

      - alert: PlumblinePromptsDiffer
        expr: |
          sum by (job, namespace, backend) (increase(plumbline_prompt_checks_total{result="different"}[30m]))
            / sum by (job, namespace, backend) (increase(plumbline_prompt_checks_total[30m])) > 0.01
          and sum by (job, namespace, backend) (increase(plumbline_prompt_checks_total{result="different"}[30m])) >= 5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Backend {{ $labels.backend }} of {{ $labels.job }} builds {{ $value | humanizePercentage }} of its prompts differently from Hugging Face."
          runbook: "The log line `prompt mismatch` names the first token that differs. Fix the server's template, give it as `model.template`, or enforce."

      # A reference downloads and loads the whole model.
      - alert: PlumblineReferenceDown
        expr: count by (job, namespace) (plumbline_shadow_reference_up == 0)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} has no reference, so only loops and garbage would be noticed."
          runbook: "Requests are served as before. The log says why it stopped; if it can't fit, set `shadow.url`, or `shadow.sample = 0`."

      - alert: PlumblineReferenceDoubted
        expr: count by (job, namespace) (plumbline_shadow_reference_doubted == 1)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The reference of {{ $labels.job }} disagrees with every backend."
          runbook: "Check that `model.source` and `model.revision` are what the backends serve. If they are, every backend is wrong."

      - alert: PlumblineShadowBehind
        expr: |
          sum by (job, namespace) (rate(plumbline_shadow_skipped_total{check="all", reason=~"queue_full|reference_failed"}[15m]))
            > sum by (job, namespace) (rate(plumbline_shadow_score_count[15m]))
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The reference of {{ $labels.job }} loses more samples than it scores."
          runbook: "Lower `shadow.sample`, or give the reference more of the GPU. If Checks skipped shows `reference_failed`, read its log."

      - alert: PlumblineCanaryRolledBack
        expr: count by (job, namespace) (plumbline_rollout_state{state="rolled_back"} == 1)
        labels:
          severity: warning
        annotations:
          summary: "The canary of {{ $labels.job }} was rolled back."
          runbook: "It gets no more traffic. `plumbline status` gives the reason. Remove the canary from the file, or give it a new `revision`."

      - alert: PlumblineConfigRefused
        expr: count by (job, namespace) (plumbline_config_valid == 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} refused its changed configuration, and would not start again with it."
          runbook: "It runs on the last good one. `plumbline config check` shows each mistake at its line."

      - alert: PlumblineCertificatesRefused
        expr: count by (job, namespace) (plumbline_certificates_valid == 0)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} can't use its renewed TLS files, and keeps the old ones until they expire."
          runbook: "The log names the file and what is wrong with it. A key that doesn't match its certificate is the usual cause."

      # Timeouts are left out: they end idle and stalled connections, which is no loss.
      - alert: PlumblineRefusingRequests
        expr: |
          sum by (job, namespace, limit) (rate(plumbline_refusals_total{limit!~".*_timeout"}[5m]))
            / on (job, namespace) group_left () sum by (job, namespace) (rate(plumbline_requests_total[5m])) > 0.01
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} turns requests away at its limit on {{ $labels.limit }}."
          runbook: "Raise it under `[limits]`, add replicas, or find the client that exceeds it."

      - alert: PlumblineAddsDelay
        expr: histogram_quantile(0.9, sum by (job, namespace, le) (rate(plumbline_added_delay_seconds_bucket{stage="request"}[10m]))) > 0.25
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} keeps one request in ten waiting for {{ $value | humanizeDuration }} before a backend gets it."
          runbook: "Look for CPU throttling of Plumbline's container, or for backends that keep restarting. `mode = \"bypass\"` takes Plumbline out of the way."

      - record: instance_backend:plumbline_first_attempts:increase30m
        expr: sum without (outcome) (increase(plumbline_first_attempts_total[30m]))

      - record: instance_backend:plumbline_loops:increase30m
        expr: sum without (outcome) (increase(plumbline_first_attempts_total{outcome="loop"}[30m]))

      - record: instance_backend:plumbline_broken:increase30m
        expr: sum without (outcome) (increase(plumbline_first_attempts_total{outcome="broken"}[30m]))
