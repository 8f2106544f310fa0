//! Has the reference score a sample of finished answers: each part against the backend and the
//! settings that made it. What scores lead to is for `ejection` and `rollout` to say.

use std::sync::Arc;

use plumbline_fleet::backend::Backend;
use plumbline_fleet::model::Model;
use plumbline_protocol::dialect::DialectTable;
use plumbline_protocol::request::Resume;
use plumbline_request::exchange::{Exchange, KeptExchange, force};
use plumbline_request::observer::{Generated, Part};
use plumbline_verdict::{Observation, Vocabulary};

use crate::context::Audit;
use crate::ejection;
use crate::queue::Queue;
use crate::recheck::{assess_plain, prompt_of, request_of};
use crate::reference::Skip;
use crate::rollout::Assignment;
use crate::scoring::probe::{self, Answered, PromptUsed};
use crate::scoring::{self, Assessment, Case, Comparison};

pub struct Sample {
    audit: Arc<Audit>,
    exchange: KeptExchange,
    assignment: Assignment,
    parts: Vec<Part>,
    /// The first part's prompt, as its `usage` counted it.
    prompt_tokens: Option<u64>,
    trigger: Trigger,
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

/// A sample of fewer tokens than this says too little, if an agent's turn is all markup and calls.
const FEWEST_TOKENS: usize = 4;
/// How much of such a turn is asked for again, and what that counts as in probes.
const REPEAT_TOKENS: u64 = 128;
const REPEAT_COST: f64 = 2.0;

/// Queues an exchange if chance picks it, if its backend is being followed, or if it looped or moved.
pub fn offer(
    queue: &Queue<Sample>,
    audit: &Arc<Audit>,
    exchange: &Exchange,
    assignment: &Assignment,
    parts: Vec<Part>,
    prompt_tokens: Option<u64>,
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
    };
    if !queue.offer(sample, exchange.request.size()) {
        audit.metrics.shadow_skipped.count(["all", "queue_full"]);
    }
}

pub async fn assess_sample(sample: Sample) {
    let Sample { audit, assignment, exchange, parts, .. } = &sample;
    let Some(model) = &audit.generation.model else { return };
    for (number, part) in parts.iter().enumerate() {
        let trigger = if number == 0 { sample.trigger } else { Trigger::Rescue };
        let assessed = assess_part(model, &sample, part, number == 0).await;
        match &assessed {
            Ok(assessment) => record(audit, model, exchange, &part.backend, assessment, trigger),
            Err(reason) => skip(exchange, "all", reason),
        }
        let Ok(assessment) = assessed else { continue };
        let is_wrong =
            ejection::weigh(audit, exchange, part, &assessment, trigger != Trigger::Rescue);
        if trigger == Trigger::Chance {
            assignment.scored(&part.backend, is_wrong);
        }
    }
}

async fn assess_part(
    model: &Model,
    sample: &Sample,
    part: &Part,
    is_first: bool,
) -> Result<Assessment, Skip> {
    let (audit, exchange, backend) = (&*sample.audit, &sample.exchange, &part.backend);
    if part.is_out_of_context {
        return Err("prompt_differs");
    }
    let mut request = request_of(exchange, backend).await?;
    audit.reference.endpoint().await?;
    if part.is_nudged && backend.profile().sampler.penalties.is_lacking() {
        return Err("steered");
    } else if part.is_nudged {
        backend.dialect().nudge(&mut request);
    }
    let count = sample.prompt_tokens.filter(|_| is_first);
    if exchange.request.info.resume == Resume::ByPrompt {
        if is_first {
            skip(exchange, "first_token", "other_api");
        }
        return assess_plain(
            &audit.reference,
            exchange,
            backend,
            &request,
            count,
            &part.handed,
            &part.answer,
        )
        .await;
    }
    let prompt = &*prompt_of(model, exchange).await?;
    if !prompt.expanded {
        return Err("remote_media");
    }

    let (used, unscored) = (PromptUsed { count, ..PromptUsed::default() }, Generated::default());
    let mut case = Case::new(backend, &request, prompt, used, &part.answer);
    case.handed = &part.handed;
    if is_first {
        let probed = match ejection::pay_for_probes(audit, backend, 1.0) {
            true => case.probe_first_token(model).await,
            false => Err("probe_share"),
        };
        match probed {
            Ok(used) => case.used = used,
            Err(reason) => skip(exchange, "first_token", reason),
        }
    }
    case.is_forced = force::is_forced(exchange, backend).await;
    // Such a server's prompt is wrong at the right length, and we can't know its ids.
    if prompt.media > 0 && backend.dialect().moves_images() && !case.is_forced {
        return Err("prompt_differs");
    }
    // The probe went by the chat route, so the first token is assessed on its own prompt in any case.
    // A rescue went by it too. Any other answer has the same prompt if the counts say so.
    let is_exact = exchange.request.original.is_none()
        || match count.zip(case.used.count) {
            Some((answered, probed)) => answered == probed,
            None => {
                crate::prompts::renders_as_chat(exchange, model)
                    || !part.handed.0.is_empty()
                    || !part.handed.1.is_empty()
            }
        };
    if !is_exact {
        case.first_token.as_ref().ok_or("other_api")?;
        case.answer = &unscored;
    }
    let limit = exchange.plan.max_answer_tokens;
    if !is_exact {
        let assessment = scoring::assess(&audit.reference, model, case, limit).await?;
        return Ok(Assessment { answer: Err("other_api"), ..assessment });
    }

    // Where a parser has left too little of what the model wrote, the backend writes it again and
    // names the tokens.
    let is_parsed = !part.answer.calls.is_empty() || !part.answer.reasoning.is_empty();
    let may_repeat = is_first
        && is_parsed
        && part.answer.ids.is_none()
        && backend.dialect().names_tokens()
        && !exchange.request.info.has_side_effects;
    let repeat = async || {
        let is_paid = may_repeat && ejection::pay_for_probes(audit, backend, REPEAT_COST);
        is_paid.then(|| probe::answer(backend, &request, REPEAT_TOKENS))?.await.ok()
    };
    let assess_repeat = async |Answered { answer, used, .. }, first_token| {
        let mut case = Case::new(backend, &request, prompt, used, &answer);
        case.first_token = first_token;
        scoring::assess(&audit.reference, model, case, limit).await
    };
    let first_token = case.first_token.clone();
    if may_repeat
        && !case.is_readable(model).await
        && let Some(repeated) = repeat().await
    {
        return assess_repeat(repeated, first_token).await;
    }
    let assessed = scoring::assess(&audit.reference, model, case, limit).await;
    let says_little = match &assessed {
        Ok(assessment) => assessment.weighed() < FEWEST_TOKENS && assessment.score() == 0.0,
        Err(skip) => *skip == "parsed",
    };
    match says_little {
        true if let Some(repeated) = repeat().await => assess_repeat(repeated, first_token).await,
        _ => assessed,
    }
}

fn skip(exchange: &Exchange, check: &str, reason: &str) {
    exchange.metrics().shadow_skipped.count([check, reason]);
    tracing::debug!(
        request_id = exchange.id,
        trace_id = exchange.trace_id(),
        check,
        reason,
        "the shadow skipped a check"
    );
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
