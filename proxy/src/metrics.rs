//! Every metric, defined once. Label values come from the configuration or from fixed lists,
//! never from a request.

use prometheus::core::Collector;
use prometheus::{
    Gauge, GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder,
};

pub struct Metrics {
    registry: Registry,
    pub requests: Counter<1>,
    pub answers: Counter<2>,
    pub loops: Counter<3>,
    pub backend_failures: Counter<2>,
    pub failovers: Counter<4>,
    pub failed_rescues: Counter<1>,
    pub discarded_tokens: Counter<1>,
    pub prompt_checks: Counter<3>,
    pub prompt_mismatches: Counter<2>,
    pub prompts_enforced: Counter<2>,
    pub prompts_skipped: Counter<1>,
    pub shadow_checks: Counter<4>,
    pub shadow_skipped: Counter<2>,
    pub shadow_score: HistogramVec,
    pub probes: Counter<1>,
    pub exams: Counter<2>,
    pub convictions: Counter<2>,
    pub ejections: Counter<3>,
    pub incidents: Counter<1>,
    pub suspicion: GaugeVec,
    pub reference_doubted: IntGauge,
    pub first_token_kl: HistogramVec,
    pub reference_up: IntGauge,
    pub backend_state: IntGaugeVec,
    pub first_attempts: Counter<2>,
    pub config_reloads: Counter<1>,
    pub config_valid: IntGauge,
    pub refusals: Counter<1>,
    pub rollout_state: IntGaugeVec,
    pub rollout_share: Gauge,
    pub rollout_step: IntGauge,
    pub rollout_samples: IntGaugeVec,
    pub rollout_rate: GaugeVec,
    pub rollout_evidence: GaugeVec,
}

/// A counter with `N` labels, so that a wrong number of values doesn't compile.
pub struct Counter<const N: usize>(IntCounterVec);

impl<const N: usize> Counter<N> {
    fn new(
        registry: &Registry,
        name: &str,
        labels: [&str; N],
        help: &str,
    ) -> prometheus::Result<Self> {
        register(registry, IntCounterVec::new(Opts::new(name, help), &labels)?).map(Self)
    }

    pub fn count(&self, labels: [&str; N]) {
        self.add(labels, 1);
    }

    pub fn add(&self, labels: [&str; N], amount: u64) {
        self.0.with_label_values(&labels).inc_by(amount);
    }
}

fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    metric: C,
) -> prometheus::Result<C> {
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let all = &registry;
        let divergence = HistogramOpts::new(
            "plumbline_shadow_first_token_kl",
            "KL divergence of a backend's first token from the reference, in nats.",
        )
        .buckets(vec![1e-4, 1e-3, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0]);
        let score = HistogramOpts::new(
            "plumbline_shadow_score",
            "Scores of random samples, from 0 (sound) to 1.",
        )
        .buckets(vec![0.0, 0.25, 0.5, 0.75, 0.99]);
        let suspicion =
            Opts::new("plumbline_backend_suspicion", "How near a conviction is, from 0 to 1.");
        let state = Opts::new("plumbline_backend_state", "1 for the state that a backend is in.");
        Ok(Self {
            requests: Counter::new(
                all,
                "plumbline_requests_total",
                ["route"],
                "Requests received.",
            )?,
            answers: Counter::new(
                all,
                "plumbline_answers_total",
                ["backend", "outcome"],
                "Chat requests answered, by the backend that began the answer.",
            )?,
            loops: Counter::new(
                all,
                "plumbline_loops_total",
                ["backend", "kind", "level"],
                "Alarms on text that a backend began by itself.",
            )?,
            backend_failures: Counter::new(
                all,
                "plumbline_backend_failures_total",
                ["backend", "cause"],
                "Refused connections, cut streams, server errors and stalls.",
            )?,
            failovers: Counter::new(
                all,
                "plumbline_failovers_total",
                ["from", "to", "cause", "method"],
                "Answers that a backend took over, or went on with after a nudge.",
            )?,
            failed_rescues: Counter::new(
                all,
                "plumbline_failed_rescues_total",
                ["reason"],
                "Attempts at a rescue that were not made or did not work.",
            )?,
            discarded_tokens: Counter::new(
                all,
                "plumbline_discarded_tokens_total",
                ["backend"],
                "Tokens that were read from a backend and never delivered.",
            )?,
            prompt_checks: Counter::new(
                all,
                "plumbline_prompt_checks_total",
                ["backend", "by", "result"],
                "Prompts compared with the canonical one, by ids or by count.",
            )?,
            prompt_mismatches: Counter::new(
                all,
                "plumbline_prompt_mismatches_total",
                ["backend", "kind"],
                "Prompts that differed from the canonical one.",
            )?,
            prompts_enforced: Counter::new(
                all,
                "plumbline_prompts_enforced_total",
                ["backend", "reason"],
                "Requests sent with the canonical ids.",
            )?,
            prompts_skipped: Counter::new(
                all,
                "plumbline_prompts_skipped_total",
                ["reason"],
                "Requests whose prompt could not be rendered, forced or compared.",
            )?,
            shadow_checks: Counter::new(
                all,
                "plumbline_shadow_checks_total",
                ["backend", "check", "trigger", "result"],
                "Comparisons with the reference, of a first token or of a whole answer.",
            )?,
            shadow_skipped: Counter::new(
                all,
                "plumbline_shadow_skipped_total",
                ["check", "reason"],
                "Checks that the shadow could not make on a request that it picked.",
            )?,
            shadow_score: register(all, HistogramVec::new(score, &["backend"])?)?,
            probes: Counter::new(
                all,
                "plumbline_probes_total",
                ["backend"],
                "Requests of Plumbline's own for samples and exams.",
            )?,
            exams: Counter::new(
                all,
                "plumbline_exams_total",
                ["backend", "grade"],
                "Rounds of the fixed probe questions.",
            )?,
            convictions: Counter::new(
                all,
                "plumbline_convictions_total",
                ["backend", "reason"],
                "Times that a backend was found wrong.",
            )?,
            ejections: Counter::new(
                all,
                "plumbline_ejections_total",
                ["backend", "reason", "action"],
                "Confirmed convictions, and whether the backend was ejected or only observed.",
            )?,
            incidents: Counter::new(
                all,
                "plumbline_incidents_total",
                ["result"],
                "Incident files written, dropped or failed.",
            )?,
            suspicion: register(all, GaugeVec::new(suspicion, &["backend"])?)?,
            reference_doubted: register(
                all,
                IntGauge::new(
                    "plumbline_shadow_reference_doubted",
                    "1 while the reference disagrees with every backend.",
                )?,
            )?,
            first_token_kl: register(all, HistogramVec::new(divergence, &["backend"])?)?,
            reference_up: register(
                all,
                IntGauge::new("plumbline_shadow_reference_up", "1 while the reference answers.")?,
            )?,
            backend_state: register(all, IntGaugeVec::new(state, &["backend", "state"])?)?,
            first_attempts: Counter::new(
                all,
                "plumbline_first_attempts_total",
                ["backend", "outcome"],
                "What backends made of requests, before any rescue.",
            )?,
            config_reloads: Counter::new(
                all,
                "plumbline_config_reloads_total",
                ["result"],
                "Reloads of the configuration, applied or refused.",
            )?,
            config_valid: register(
                all,
                IntGauge::new("plumbline_config_valid", "0 while the file on disk is refused.")?,
            )?,
            refusals: Counter::new(
                all,
                "plumbline_refusals_total",
                ["limit"],
                "Requests refused at a limit.",
            )?,
            rollout_state: register(
                all,
                IntGaugeVec::new(
                    Opts::new("plumbline_rollout_state", "1 for the state that the rollout is in."),
                    &["state"],
                )?,
            )?,
            rollout_share: register(
                all,
                Gauge::new("plumbline_rollout_share", "The canary's share of the requests.")?,
            )?,
            rollout_step: register(
                all,
                IntGauge::new("plumbline_rollout_step", "The rollout's step, from 1.")?,
            )?,
            rollout_samples: register(
                all,
                IntGaugeVec::new(
                    Opts::new("plumbline_rollout_samples", "First attempts compared."),
                    &["group"],
                )?,
            )?,
            rollout_rate: register(
                all,
                GaugeVec::new(
                    Opts::new(
                        "plumbline_rollout_rate",
                        "The share of first attempts that went wrong.",
                    ),
                    &["measure", "group"],
                )?,
            )?,
            rollout_evidence: register(
                all,
                GaugeVec::new(
                    Opts::new("plumbline_rollout_evidence", "How near a decision is, from 0 to 1."),
                    &["measure", "toward"],
                )?,
            )?,
            registry,
        })
    }

    /// Prometheus's text format.
    pub fn render(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}
