//! Every metric. A doc comment is its help text, and its row in docs/metrics.md.

mod resolved;

use parking_lot::Mutex;
use prometheus::Registry;

use crate::family::Values::{Backend, OneOf, Rarely, Text};
use crate::family::{Counter, Definition, Family, Gauge, Histogram, Labelled, Total};
use resolved::Resolved;

macro_rules! catalog {
    ($($section:literal { $(
        $(#[doc = $help:literal])+
        $field:ident: $kind:ident $name:literal [$($label:ident: $values:expr),*] $($buckets:ident)?;
    )+ })+) => {
        pub struct Metrics {
            pub(super) registry: Registry,
            pub(super) resolved: Resolved,
            /// Held by a scrape, which clears gauges and sets them again.
            pub(super) scraping: Mutex<()>,
            $($(
                $(#[doc = $help])+
                pub $field: $kind<{ <[&str]>::len(&[$(stringify!($label)),*]) }>,
            )+)+
        }

        impl Metrics {
            pub fn new() -> prometheus::Result<Self> {
                let registry = Registry::new();
                Ok(Self {
                    $($($field: Labelled::register(&registry, &Definition {
                        name: $name,
                        help: concat!($($help),+),
                        labels: &[$((stringify!($label), $values)),*],
                        buckets: catalog!(@buckets $($buckets)?),
                    })?,)+)+
                    registry,
                    resolved: Resolved::default(),
                    scraping: Mutex::default(),
                })
            }

            pub(super) fn families(&self) -> Vec<&dyn Family> {
                vec![$($(&self.$field),+),+]
            }

            /// Each section's heading, and its metrics with their kinds.
            #[cfg(test)]
            pub(super) fn sections(&self) -> Vec<(&str, Vec<(&str, &Definition)>)> {
                vec![$(($section, vec![$((stringify!($kind), self.$field.definition)),+])),+]
            }
        }
    };
    (@buckets) => { &[] };
    (@buckets $buckets:ident) => { $buckets };
}

const FIRST_TOKEN: &[f64] = &[0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];
const WHOLE_ANSWER: &[f64] = &[0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0, 600.0];
/// Argo compares quantiles of these two, so a bucket is narrower than its margin.
const FIRST_TURN: &[f64] = &geometric::<48>(0.04);
const BETWEEN_TOKENS: &[f64] = &geometric::<32>(0.002);
const DELAY: &[f64] = &[5e-5, 2e-4, 0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];
const SCORE: &[f64] = &[0.0, 0.25, 0.5, 0.75, 0.99];
const NATS: &[f64] = &[1e-4, 1e-3, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0];

/// Each is a fifth more than the last, in whole microseconds.
const fn geometric<const N: usize>(first: f64) -> [f64; N] {
    let (mut bounds, mut at) = ([first; N], 1);
    while at < N {
        bounds[at] = (bounds[at - 1] * 1.2e6).round() / 1e6;
        at += 1;
    }
    bounds
}

const CHARGES: &[&str] =
    &["divergence", "garbage", "nan_logprobs", "impossible_token", "ignored_stop", "broken"];
const MEASURES: &[&str] =
    &["loops", "errors", "length", "prompts", "scores", "broken", "first_token", "between_tokens"];
const GROUPS: &[&str] = &["canary", "stable"];

catalog! {
    "Traffic" {
        /// Requests received.
        requests: Counter "requests_total" [
            route: OneOf(&[
                "chat", "completions", "responses", "messages", "transcriptions", "speech", "other",
            ])
        ];
        /// Guarded requests that have ended, by the backend that began the answer.
        answers: Counter "answers_total" [
            backend: Backend,
            outcome: OneOf(&["complete", "rescued", "ended", "failed", "refused", "abandoned"])
        ];
        /// How the backend that was tried first did, before any rescue.
        first_attempts: Counter "first_attempts_total" [
            backend: Backend,
            outcome: OneOf(&["ok", "loop", "error", "broken", "length"])
        ];
        /// From a streamed request's arrival until its first text came from a backend.
        time_to_first_token: Histogram "time_to_first_token_seconds" [backend: Backend] FIRST_TOKEN;
        /// From a request's arrival to its answer's end, if it ran to its end.
        answer_duration: Histogram "answer_duration_seconds" [backend: Backend] WHOLE_ANSWER;
        /// The same as `time_to_first_token_seconds`, for a conversation's first turn, which no server has
        /// cached beyond its system prompt. An answer that isn't streamed counts whole.
        first_turn_latency: Histogram "first_turn_latency_seconds" [backend: Backend] FIRST_TURN;
        /// A stream's mean time for a token after its first, at four bytes of text to a token.
        time_between_tokens: Histogram "time_between_tokens_seconds" [backend: Backend] BETWEEN_TOKENS;
        /// Requests that a backend answered with 429, by what a second serving backend made of them.
        rate_limit_retries: Counter "rate_limit_retries_total" [
            backend: Backend,
            result: OneOf(&["answered", "refused"])
        ];
        /// Requests that met a rule, by its name or else its number.
        rule_hits: Counter "rule_hits_total" [rule: Text];
        /// Time that Plumbline kept a request or its text waiting.
        added_delay: Histogram "added_delay_seconds" [
            stage: OneOf(&["request", "hold", "rescue"])
        ] DELAY;
        /// Requests and connections turned away at one of Plumbline's own limits.
        refusals: Counter "refusals_total" [
            limit: OneOf(&[
                "connections", "header_size", "header_timeout", "body_size", "body_timeout",
                "buffered_size", "json_depth", "event_size", "send_timeout",
            ])
        ];
    }

    "Loops and rescues" {
        /// Alarms on text that a backend began by itself. Each counts once at every level that it reaches.
        loops: Counter "loops_total" [
            backend: Backend,
            kind: OneOf(&[
                "exact", "counting", "frame", "drift", "stutter", "whitespace", "garbage", "empty",
                "overrun",
            ]),
            level: OneOf(&["suspect", "certain", "proven"])
        ];
        /// Answers that were [broken](guard.md#broken-answers), whether or not the client got them. Each counts under
        /// its worst kind.
        broken_answers: Counter "broken_answers_total" [
            backend: Backend,
            kind: OneOf(&[
                "tool_call", "schema", "lost_call", "repeated_calls", "repeated_turns", "markup",
                "invented_turns", "format", "empty", "gibberish",
            ])
        ];
        /// Refused connections, cut streams, server errors and stalls.
        backend_failures: Counter "backend_failures_total" [
            backend: Backend,
            cause: OneOf(&["down", "cut", "error", "stall"])
        ];
        /// Times that a backend took an answer over, or went on after a nudge. A series appears
        /// with its first event, so take rates of `answers_total`.
        failovers: Counter "failovers_total" [
            from: Backend,
            to: Backend,
            cause: Rarely(&["down", "cut", "error", "stall", "loop", "broken"]),
            method: Rarely(&["restart", "ids", "prefill", "regenerate", "nudge"])
        ];
        /// Attempts at a rescue that were not made or did not work.
        failed_rescues: Counter "failed_rescues_total" [
            reason: OneOf(&[
                "no_backend", "cannot_move", "budget", "attempts", "refused", "backend_failed",
                "repeats", "diverged", "timeout", "buffered_size", "exhausted", "not_needed", "broken_too",
            ])
        ];
        /// Tokens that were read from a backend and never delivered.
        discarded_tokens: Counter "discarded_tokens_total" [backend: Backend];
        /// Speech answers whose length was not checked.
        speech_skipped: Counter "speech_skipped_total" [reason: OneOf(&["format", "request"])];
    }

    "Backends" {
        /// Always 1. `engine` is what the server says it is.
        backend_info: Gauge "backend_info" [
            backend: Backend,
            role: OneOf(&["serve", "fallback", "canary"]),
            engine: Text
        ];
        /// 1 for the state that a backend is in.
        backend_state: Gauge "backend_state" [
            backend: Backend,
            state: OneOf(&["probing", "healthy", "draining", "down", "ejected"])
        ];
        /// 1 for what is known of a backend's answers now, in any mode. A pool has none.
        backend_verdict: Gauge "backend_verdict" [
            backend: Backend,
            verdict: OneOf(&["sound", "unverified", "suspect", "wrong"])
        ];
        /// When that verdict began, in seconds since 1970, with its reason.
        backend_verdict_since: Gauge "backend_verdict_since_timestamp_seconds" [
            backend: Backend,
            verdict: OneOf(&["sound", "unverified", "suspect", "wrong"]),
            reason: OneOf(&[
                "passed_exam", "no_exam", "no_reference", "unconfirmed", "no_sound_peer",
                "reference_doubted", "divergence", "nan_logprobs", "impossible_token",
                "ignored_stop", "garbage", "broken",
            ])
        ];
        /// Requests that a backend is working on.
        backend_in_flight: Gauge "backend_in_flight" [backend: Backend];
        /// How near a conviction is, from 0 to 1.
        suspicion: Gauge "backend_suspicion" [backend: Backend];
        /// Times that a backend's answers were found wrong. An exam confirms it or not.
        convictions: Counter "convictions_total" [backend: Backend, reason: OneOf(CHARGES)];
        /// Confirmed convictions, and whether the backend was ejected or only observed.
        ejections: Counter "ejections_total" [
            backend: Backend,
            reason: OneOf(CHARGES),
            action: OneOf(&["ejected", "observed"])
        ];
        /// Rounds of the fixed probe questions.
        exams: Counter "exams_total" [
            backend: Backend,
            grade: OneOf(&["sound", "plausible", "diverges", "garbage", "broken", "unknown"])
        ];
        /// Requests of Plumbline's own, for samples and exams.
        probes: Counter "probes_total" [backend: Backend];
    }

    "Prompts" {
        /// Prompts compared with the canonical one.
        prompt_checks: Counter "prompt_checks_total" [
            backend: Backend,
            by: OneOf(&["ids", "count"]),
            result: OneOf(&["same", "split", "different"])
        ];
        /// Prompts that differed from the canonical one.
        prompt_mismatches: Counter "prompt_mismatches_total" [
            backend: Backend,
            kind: OneOf(&["text", "count", "placeholders", "moved_images", "joined_parts", "developer_role", "null_keys"])
        ];
        /// Requests sent with the canonical ids.
        prompts_enforced: Counter "prompts_enforced_total" [
            backend: Backend,
            reason: OneOf(&["enforce", "profile", "moved_images", "joined_parts", "developer_role", "null_keys"])
        ];
        /// Requests whose prompt could not be rendered, forced or compared.
        prompts_skipped: Counter "prompts_skipped_total" [
            reason: OneOf(&[
                "other_model", "own_prompt", "render_failed", "cannot_force", "unknown_size",
                "count_only", "rationed", "unreported", "queue_full", "other_api", "expired",
                "unknown_format",
            ])
        ];
    }

    "The shadow" {
        /// Comparisons with the reference.
        shadow_checks: Counter "shadow_checks_total" [
            backend: Backend,
            check: OneOf(&["first_token", "answer"]),
            trigger: OneOf(&["sample", "follow_up", "rescue"]),
            result: OneOf(&["match", "mismatch"])
        ];
        /// Checks that could not be made on a request that was picked. Never a pass or a fault.
        shadow_skipped: Counter "shadow_skipped_total" [
            check: OneOf(&["all", "first_token", "answer"]),
            reason: OneOf(&[
                "queue_full", "no_reference", "reference_failed", "reference_refused", "too_long",
                "other_model", "own_prompt", "render_failed", "prompt_differs", "cannot_move",
                "media", "remote_media", "rotated_image", "constrained", "steered", "parsed",
                "no_text", "nan", "probe_share", "probe_failed", "probe_refused", "logprobs_off",
                "no_logprobs", "other_api", "unreported", "expired", "unknown_format",
            ])
        ];
        /// Scores of random samples, from 0 (sound) to 1. Its count is the shadow's coverage.
        shadow_score: Histogram "shadow_score" [backend: Backend] SCORE;
        /// KL divergence of a backend's first token from the reference, in nats.
        first_token_kl: Histogram "shadow_first_token_kl" [backend: Backend] NATS;
        /// 1 while the reference answers. Absent if the shadow is off.
        reference_up: Gauge "shadow_reference_up" [];
        /// 1 while the reference disagrees with every backend.
        reference_doubted: Gauge "shadow_reference_doubted" [];
    }

    "Rollout" {
        /// 1 for the state that the rollout is in.
        rollout_state: Gauge "rollout_state" [
            state: OneOf(&["running", "promoted", "rolled_back"])
        ];
        /// The canary's share of new requests, from 0 to 1.
        rollout_share: Gauge "rollout_share" [];
        /// The step that the rollout has reached.
        rollout_step: Gauge "rollout_step" [];
        /// First attempts that the comparison rests on.
        rollout_samples: Gauge "rollout_samples" [group: OneOf(GROUPS)];
        /// The share of those that went wrong.
        rollout_rate: Gauge "rollout_rate" [measure: OneOf(MEASURES), group: OneOf(GROUPS)];
        /// How near a decision is, from 0 to 1.
        rollout_evidence: Gauge "rollout_evidence" [
            measure: OneOf(MEASURES),
            toward: OneOf(&["promotion", "rollback"])
        ];
    }

    "The process" {
        /// Always 1.
        build_info: Gauge "build_info" [version: Text];
        /// Always 1.
        config_info: Gauge "config_info" [mode: OneOf(&["guard", "observe", "bypass"]), model: Text];
        /// 1 while `/readyz` answers 200.
        ready: Gauge "ready" [];
        /// Times that a changed configuration was read.
        config_reloads: Counter "config_reloads_total" [result: OneOf(&["applied", "refused"])];
        /// 0 while the configuration file holds something that was refused.
        config_valid: Gauge "config_valid" [];
        /// 0 while changed TLS files can't be used, and the old ones stay in use.
        certificates_valid: Gauge "certificates_valid" [];
        /// Incidents that were kept, or could not be.
        incidents: Counter "incidents_total" [result: OneOf(&["written", "dropped", "failed"])];
        /// User and system time, without a supervised reference's. Linux only.
        cpu_seconds: Total "process_cpu_seconds_total" [];
        /// Resident memory, without a supervised reference's. Linux only.
        resident_bytes: Gauge "process_resident_memory_bytes" [];
        /// Open files and sockets. Linux only.
        open_fds: Gauge "process_open_fds" [];
        /// The limit on those. Linux only.
        max_fds: Gauge "process_max_fds" [];
    }
}
