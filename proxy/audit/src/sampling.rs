//! Has the reference score a sample of finished answers: each part against the backend and the
//! settings that made it. What scores lead to is for `ejection` and `rollout` to say.

use std::sync::Arc;

use plumbline_fleet::backend::Backend;
use plumbline_fleet::model::Model;
use plumbline_request::exchange::{Exchange, KeptExchange};
use plumbline_request::observer::Part;
use plumbline_verdict::{Observation, Vocabulary};

use crate::context::Audit;
use crate::live_answer::{assess_part, skip};
use crate::queue::Queue;
use crate::rollout::Assignment;
use crate::scoring::{Assessment, Comparison};
use crate::{ejection, incidents};

pub struct Sample {
    audit: Arc<Audit>,
    exchange: KeptExchange,
    assignment: Assignment,
    parts: Vec<Part>,
    /// The first part's prompt, as its `usage` counted it.
    prompt_tokens: Option<u64>,
    trigger: Trigger,
    /// The id of its incident, which gets the scores.
    incident: Option<String>,
}

/// Why an answer is scored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trigger {
    Chance,
    /// An earlier answer of its backend was bad. That says nothing of this one.
    FollowUp,
    /// It looped or moved, and so would bias the statistics.
    Rescue,
}

impl Trigger {
    fn name(self) -> &'static str {
        match self {
            Self::Chance => "sample",
            Self::FollowUp => "follow_up",
            Self::Rescue => "rescue",
        }
    }
}

/// Queues an exchange if chance picks it, if its backend is being followed, or if it looped or moved.
pub fn offer(
    queue: &Queue<Sample>,
    audit: &Arc<Audit>,
    exchange: &Exchange,
    assignment: &Assignment,
    parts: Vec<Part>,
    prompt_tokens: Option<u64>,
    incident: Option<String>,
) {
    let is_followed =
        |part: &Part| exchange.plan.sample > 0.0 && audit.evidence(&part.backend).take_follow_up();
    let trigger = match parts.first().is_some_and(is_followed) {
        _ if !audit.reference.is_on() => return,
        _ if fastrand::f64() < exchange.plan.sample => Trigger::Chance,
        true => Trigger::FollowUp,
        false if parts.len() > 1 || parts.iter().any(|part| part.looped) => Trigger::Rescue,
        false => return,
    };
    let sample = Sample {
        audit: Arc::clone(audit),
        exchange: exchange.keep(),
        assignment: assignment.clone(),
        parts,
        prompt_tokens,
        trigger,
        incident,
    };
    let size =
        exchange.request.size() + sample.parts.iter().map(|it| it.answer.size()).sum::<usize>();
    if !queue.offer(sample, size) {
        audit.metrics.shadow_skipped.count(["all", "queue_full"]);
    }
}

pub async fn assess_sample(sample: Sample) {
    let Sample { audit, assignment, exchange, parts, .. } = &sample;
    let Some(model) = &audit.generation.model else { return };
    for (number, part) in parts.iter().enumerate() {
        let trigger = if number == 0 { sample.trigger } else { Trigger::Rescue };
        let assessed = assess_part(audit, exchange, part, number == 0, sample.prompt_tokens).await;
        match &assessed {
            Ok(assessment) => record(audit, model, exchange, &part.backend, assessment, trigger),
            Err(reason) => skip(exchange, "all", reason),
        }
        let Ok(assessment) = assessed else { continue };
        if let Some(id) = sample.incident.clone() {
            let scores = Some(incidents::scores(&assessment));
            audit.incidents.amend(id, move |it| {
                if let Some(answer) = it.answers.get_mut(number) {
                    answer.scores = scores;
                }
            });
        }
        let is_wrong =
            ejection::weigh(audit, exchange, part, &assessment, trigger != Trigger::Rescue);
        if trigger == Trigger::Chance {
            assignment.scored(&part.backend, is_wrong);
        }
    }
}

fn record(
    audit: &Audit,
    model: &Model,
    exchange: &Exchange,
    backend: &Arc<Backend>,
    assessment: &Assessment,
    trigger: Trigger,
) {
    let (metrics, name, request_id) = (&audit.metrics, backend.name(), &exchange.id);
    let trace_id = exchange.trace_id();
    let (is_random, trigger) = (trigger == Trigger::Chance, trigger.name());
    let count = |check, is_mismatch| {
        metrics.shadow_checks.count([
            name,
            check,
            trigger,
            if is_mismatch { "mismatch" } else { "match" },
        ])
    };
    // A token is the model's answer to a user, so it is named only with the operator's consent.
    let token = |id: u32| match exchange.plan.log_text {
        true => format!(" {:?}", String::from_utf8_lossy(model.spelling(id))),
        false => String::new(),
    };

    if let Some(Comparison { candidates, divergence }) = &assessment.first_token {
        let is_mismatch = divergence.score(assessment.noise) > 0.0;
        let (kl, gap) = (divergence.kl, divergence.largest_gap);
        let mut counts = audit.counts(backend);
        counts.first_token_checks += 1;
        counts.first_token_mismatches += u64::from(is_mismatch);
        counts.last_noise = Some(divergence.noise());
        drop(counts);
        // An infinity would spoil the histogram's sum for good.
        metrics.first_token_kl.observe([name], kl.min(100.0));
        count("first_token", is_mismatch);
        if is_mismatch {
            let detail = candidates.first().map_or(
                "the backend's logprobs are NaN".to_owned(),
                |(id, pair)| {
                    format!(
                        "its likeliest token{} has logprob {:.2}, and {:.2} in the reference",
                        token(*id),
                        pair.backend,
                        pair.reference
                    )
                },
            );
            tracing::warn!(
                request_id,
                trace_id,
                backend = name,
                trigger,
                kl,
                gap,
                "first-token mismatch: {detail}"
            );
        }
    }
    match &assessment.answer {
        Ok(answer) => {
            let evidence = &answer.evidence;
            let is_mismatch = evidence.score > 0.0;
            let mut counts = audit.counts(backend);
            counts.answer_checks += 1;
            counts.answer_mismatches += u64::from(is_mismatch);
            drop(counts);
            count("answer", is_mismatch);
            if let Some(first) = evidence.tokens.get(evidence.onset).filter(|_| is_mismatch) {
                let (at, nats) = (evidence.onset, evidence.peak);
                tracing::warn!(
                    request_id,
                    trace_id,
                    backend = name,
                    trigger,
                    nats,
                    "answer mismatch from token {at}, where the reference expects another{}",
                    token(first.expected)
                );
            }
        }
        Err(reason) => skip(exchange, "answer", reason),
    }
    if is_random {
        let Observation { score, mild } = assessment.observation();
        metrics.shadow_score.observe([name], score);
        let noise = assessment.first_token.as_ref().map(|first| first.divergence.noise());
        let evidence = assessment.answer.as_ref().ok().map(|answer| &answer.evidence);
        let (nats, tokens) =
            (evidence.map(|evidence| evidence.peak), evidence.map(|evidence| evidence.weighed));
        tracing::debug!(
            request_id,
            trace_id,
            backend = name,
            score,
            mild,
            noise,
            nats,
            tokens,
            "sample scored"
        );
    }
}
