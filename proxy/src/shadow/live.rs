//! Judges a live exchange: each part against the backend and the settings that made it.

use std::sync::Arc;

use plumbline_verdict::Vocabulary;

use super::judge::{self, Case, Comparison, Judgement};
use super::probe::{self, PromptUsed, Skip};
use super::{Answer, Part, Sample, plain};
use crate::api::Resume;
use crate::backend::Backend;
use crate::canonical::{self, Model};
use crate::chat::ChatRequest;
use crate::court;
use crate::dialect::Ways;
use crate::exchange::Exchange;

/// These change which tokens are possible, the first included, in ways that we don't model.
const STEERING: [&str; 5] =
    ["logit_bias", "ignore_eos", "allowed_token_ids", "bad_words", "use_beam_search"];
/// How much of an answer a peer is asked for, to see whether it comes out clean.
const REPLAY_TOKENS: u64 = 512;

pub(super) async fn judge_sample(sample: Sample) {
    let Sample { exchange, parts, is_random, .. } = &sample;
    let Some(model) = &exchange.shared.model else { return };
    for (number, part) in parts.iter().enumerate() {
        let is_calibrated = *is_random && number == 0;
        let judged = judge_part(model, &sample, part, number == 0).await;
        match &judged {
            Ok(judgement) => record(model, exchange, &part.backend, judgement, is_calibrated),
            Err(reason) => skip(exchange, "all", reason),
        }
        court::hear(exchange, part, judged.ok().as_ref(), is_calibrated);
    }
}

/// Has `peer` answer an exchange's request, and judges that answer.
pub async fn judge_again(exchange: &Exchange, peer: &Backend) -> Result<Judgement, Skip> {
    let model = exchange.shared.model.as_ref().ok_or("no_reference")?;
    let request = request_of(exchange, peer).await?;
    if exchange.asked.resume == Resume::ByPrompt {
        let (mut answer, used) =
            probe::completion(peer, &request, REPLAY_TOKENS).await.map_err(|_| "probe_failed")?;
        answer.ids = None;
        return judge_plain(exchange, peer, &request, used.count, &Default::default(), &answer)
            .await;
    }
    let prompt = exchange.prompt().await.ok_or("render_failed")?;
    let (mut answer, used) =
        probe::answer(peer, &request, REPLAY_TOKENS).await.map_err(|_| "probe_failed")?;
    // Our way of reading a text can mislead, and the peer's answer has to pass it too.
    answer.ids = None;
    let is_forced = canonical::is_forced(exchange, peer).await;
    let mut case = Case { is_forced, ..Case::new(peer, &request, prompt, used, &answer) };
    let _ = case.probe_first_token(model).await;
    judge::judge_up_to(&exchange.shared, model, case, exchange.plan.max_answer_tokens).await
}

async fn judge_part(
    model: &Model,
    sample: &Sample,
    part: &Part,
    is_first: bool,
) -> Result<Judgement, Skip> {
    let (exchange, backend) = (&sample.exchange, &part.backend);
    let mut request = request_of(exchange, backend).await?;
    exchange.shared.shadow.reference.endpoint().await?;
    if part.is_nudged {
        backend.dialect().nudge(&mut request);
    }
    let count = sample.prompt_tokens.filter(|_| is_first);
    if exchange.asked.resume == Resume::ByPrompt {
        if is_first {
            skip(exchange, "first_token", "other_api");
        }
        return judge_plain(exchange, backend, &request, count, &part.handed, &part.answer).await;
    }
    let prompt = exchange.prompt().await.ok_or("render_failed")?;
    if !prompt.expanded {
        return Err("remote_media");
    }

    let (used, unheard) = (PromptUsed { ids: None, count }, Answer::default());
    let mut case =
        Case { handed: &part.handed, ..Case::new(backend, &request, prompt, used, &part.answer) };
    if is_first {
        let probed = match court::pay_for_probe(&exchange.shared, backend) {
            true => case.probe_first_token(model).await,
            false => Err("probe_share"),
        };
        match probed {
            Ok(used) => case.used = used,
            Err(reason) => skip(exchange, "first_token", reason),
        }
    }
    case.is_forced = canonical::is_forced(exchange, backend).await;
    // Such a server's prompt is wrong at the right length, and we can't know its ids.
    if prompt.media > 0 && backend.dialect().moves_images() && !case.is_forced {
        return Err("prompt_differs");
    }
    // The probe went by the chat route, so the first token is judged on its own prompt in any case.
    let counts_agree =
        count.zip(case.used.count).is_none_or(|(answered, probed)| answered == probed);
    let is_exact = exchange.original.is_none() || (exchange.asked.renders_as_chat && counts_agree);
    if !is_exact {
        case.first_token.as_ref().ok_or("other_api")?;
        case.answer = &unheard;
    }
    let judgement =
        judge::judge_up_to(&exchange.shared, model, case, exchange.plan.max_answer_tokens).await?;
    Ok(if is_exact { judgement } else { Judgement { answer: Err("other_api"), ..judgement } })
}

/// Judges the answer to a plain completion, whose prompt the backend counted as `count` tokens.
async fn judge_plain(
    exchange: &Exchange,
    backend: &Backend,
    request: &ChatRequest,
    count: Option<u64>,
    handed: &(String, String),
    answer: &Answer,
) -> Result<Judgement, Skip> {
    let model = exchange.shared.model.as_ref().ok_or("no_reference")?;
    let (prompt, used) = plain::prompt(model, backend, request, count).await?;
    let case =
        Case { is_forced: true, handed, ..Case::new(backend, request, &prompt, used, answer) };
    judge::judge_up_to(&exchange.shared, model, case, exchange.plan.max_answer_tokens).await
}

/// The request as `backend` gets it, if it is of a kind that the reference can judge.
async fn request_of(exchange: &Exchange, backend: &Backend) -> Result<ChatRequest, Skip> {
    let asked = &exchange.asked;
    let reasons = [
        (asked.media > asked.images, "media"),
        (asked.constrained, "constrained"),
        (STEERING.iter().any(|field| exchange.request.uses(field)), "steered"),
    ];
    let obstacle = match asked.resume {
        Resume::ByPrompt => exchange.names_other_model().then_some("other_model"),
        Resume::AsChat | Resume::Never => exchange.obstacle(),
    };
    match obstacle.or(reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))) {
        Some(reason) => Err(reason),
        None => exchange.request_for(backend).await.map_err(|_| "cannot_move"),
    }
}

fn skip(exchange: &Exchange, check: &str, reason: &str) {
    exchange.shared.metrics.shadow_skipped.count([check, reason]);
    tracing::debug!(
        request_id = exchange.id,
        trace_id = exchange.trace_id(),
        check,
        reason,
        "the shadow skipped a check"
    );
}

fn record(
    model: &Model,
    exchange: &Exchange,
    backend: &Arc<Backend>,
    judgement: &Judgement,
    is_calibrated: bool,
) {
    let (metrics, name, request_id) = (&exchange.shared.metrics, backend.name(), &exchange.id);
    let trace_id = exchange.trace_id();
    let trigger = if is_calibrated { "sample" } else { "rescue" };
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

    if let Some(Comparison { candidates, divergence }) = &judgement.first_token {
        let is_mismatch = divergence.score(judgement.tolerance) > 0.0;
        let (kl, gap) = (divergence.kl, divergence.largest_gap);
        let mut tally = backend.tally();
        tally.first_token_checks += 1;
        tally.first_token_mismatches += u64::from(is_mismatch);
        tally.last_noise = Some(divergence.noise());
        drop(tally);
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
    match &judgement.answer {
        Ok(answer) => {
            let evidence = &answer.evidence;
            let is_mismatch = evidence.score > 0.0;
            let mut tally = backend.tally();
            tally.answer_checks += 1;
            tally.answer_mismatches += u64::from(is_mismatch);
            drop(tally);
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
    if is_calibrated {
        let score = judgement.score();
        metrics.shadow_score.observe([name], score);
        let noise = judgement.first_token.as_ref().map(|first| first.divergence.noise());
        let evidence = judgement.answer.as_ref().ok().map(|answer| &answer.evidence);
        let (nats, tokens) = (
            evidence.map(|evidence| evidence.peak),
            evidence.map(|evidence| evidence.tokens.len()),
        );
        tracing::debug!(
            request_id,
            trace_id,
            backend = name,
            score,
            noise,
            nats,
            tokens,
            "sample scored"
        );
    }
}
