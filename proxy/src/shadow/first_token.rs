//! Asks a backend again for a request's first token, and compares its logprobs with the reference's.

use std::time::Duration;

use plumbline_canonicalizer::{Prompt, Tokenizer};
use plumbline_verdict::protocol::{ScoreRequest, Scores};
use plumbline_verdict::{Candidate, Divergence};
use serde_json::Value;

use super::Sample;
use super::reference::Reference;
use crate::backend::Sender;
use crate::canonical::{self, Model};
use crate::chat::{self, ChatRequest};
use crate::dialect::{self, Ways};

/// The most that vLLM and trtllm-serve give by default.
const TOP: usize = 20;
const PROBE_TIMEOUT: Duration = Duration::from_secs(120);
/// These change which tokens are possible, in ways that the reference doesn't model.
const STEERING: [&str; 5] =
    ["logit_bias", "ignore_eos", "allowed_token_ids", "bad_words", "use_beam_search"];

/// The error is the reason why the sample could not be judged.
pub async fn check(
    sample: &Sample,
    model: &Model,
    reference: &Reference<'_>,
) -> Result<(), &'static str> {
    let Sample { exchange, backend, .. } = sample;
    if let Some(reason) = obstacle(sample) {
        return Err(reason);
    }
    let url = reference.address().await?;
    let prompt = exchange.prompt().await.ok_or("render_failed")?;
    let mut probe = exchange.request_for(backend).await.map_err(|_| "probe_failed")?;
    probe.ask_one_token();
    backend.dialect().ask_logprobs(&mut probe, TOP);

    let reply = backend.call(Sender::Probe, chat::PATH, Some(&probe), PROBE_TIMEOUT).await;
    let reply = reply.map_err(|_| "probe_failed")?;
    // Python's servers can't write NaN as JSON, and say so with a 400.
    if !reply.status.is_success() && reply.mentions("Out of range float values") {
        record(sample, Divergence::NAN_LOGITS, "the backend's logprobs are NaN");
        return Ok(());
    }
    let answer = reply.json().ok_or("probe_failed")?;
    let listed = top_tokens(&answer, model.tokenizer());
    let favourite = listed.first().ok_or("no_logprobs")?.0;

    let token_ids = ids_used(sample, prompt, &probe, &answer).await.ok_or("prompt_differs")?;
    let candidates = listed.iter().map(|&(id, _)| id).collect();
    let request = ScoreRequest { token_ids, top: 1, candidates, ..ScoreRequest::default() };
    let scores = reference.score(&url, &request).await?;
    if scores.candidates.len() != listed.len() {
        return Err("reference_failed");
    }
    let pairs: Vec<Candidate> = (listed.iter().zip(&scores.candidates))
        .map(|(&(_, backend), score)| Candidate { backend, reference: score.logprob.into() })
        .collect();
    let show_text = exchange.shared.config.canonicalize.log_text;
    let detail = describe(favourite, &pairs, &scores, show_text.then(|| model.tokenizer()));
    record(sample, Divergence::of(&pairs), &detail);
    Ok(())
}

fn obstacle(Sample { exchange, backend, .. }: &Sample) -> Option<&'static str> {
    let logprobs = backend.config.logprobs.unwrap_or(backend.dialect().logprobs_are_safe());
    let reasons = [
        (!logprobs, "logprobs_off"),
        (exchange.asked.media > 0, "media"),
        (exchange.asked.constrained, "constrained"),
        (STEERING.iter().any(|field| exchange.request.uses(field)), "steered"),
    ];
    exchange
        .obstacle()
        .or(reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason)))
}

/// The prompt as the backend had it, so that a difference in prompts isn't taken for one in logits.
async fn ids_used(
    sample: &Sample,
    prompt: &Prompt,
    probe: &ChatRequest,
    answer: &Value,
) -> Option<Vec<u32>> {
    if let Ok(ids) = serde_json::from_value(answer["prompt_token_ids"].clone()) {
        return Some(ids);
    }
    let mut ids = None;
    if !canonical::is_forced(&sample.exchange, &sample.backend).await {
        ids = dialect::prompt_ids(&sample.backend, probe, false).await;
    }
    let ids = ids.unwrap_or_else(|| prompt.token_ids.clone());
    let count = answer["usage"]["prompt_tokens"].as_u64();
    count.is_none_or(|count| count == ids.len() as u64).then_some(ids)
}

/// The backend's likeliest first tokens that can be identified, with their logprobs.
fn top_tokens(answer: &Value, tokenizer: &Tokenizer) -> Vec<(u32, f64)> {
    // llama-server leaves out a token that ends mid-character, so its first entry may be the second.
    if answer["usage"]["completion_tokens"].as_u64().is_some_and(|tokens| tokens > 1) {
        return Vec::new();
    }
    let entries = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"].as_array();
    let mut listed: Vec<(u32, f64)> = Vec::new();
    for entry in entries.into_iter().flatten().take(TOP + 1) {
        let id =
            token_id(entry, tokenizer).filter(|&id| listed.iter().all(|&(seen, _)| seen != id));
        listed.extend(id.map(|id| (id, entry["logprob"].as_f64().unwrap_or(f64::NAN))));
    }
    listed.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    listed
}

fn token_id(entry: &Value, tokenizer: &Tokenizer) -> Option<u32> {
    if let Some(id) = entry["id"].as_u64().or(entry["token_id"].as_u64()) {
        return id.try_into().ok();
    }
    let text = entry["token"].as_str()?;
    if let Some(id) = text.strip_prefix("token_id:") {
        return id.parse().ok();
    }
    let bytes: Vec<u8> =
        serde_json::from_value(entry["bytes"].clone()).unwrap_or_else(|_| text.into());
    // trtllm-serve spells every part of a character as U+FFFD, and decodes each token alone,
    // which in some vocabularies drops the space that tells two tokens apart.
    let loses_space =
        |id: u32| tokenizer.decode(&[id], false).is_ok_and(|alone| alone.as_bytes() == bytes);
    let has_twin = tokenizer.id_of_bytes(&[b" ", &bytes[..]].concat()).is_some_and(loses_space);
    tokenizer.id_of_bytes(&bytes).filter(|_| bytes != "\u{FFFD}".as_bytes() && !has_twin)
}

/// A token is the model's answer to a user, so it is named only if `tokenizer` is given.
fn describe(
    favourite: u32,
    pairs: &[Candidate],
    scores: &Scores,
    tokenizer: Option<&Tokenizer>,
) -> String {
    let name = |id: u32| {
        let bytes = tokenizer.and_then(|tokenizer| tokenizer.token_bytes(id));
        bytes.map(|bytes| format!(" {:?}", String::from_utf8_lossy(bytes))).unwrap_or_default()
    };
    let Some(Candidate { backend, reference }) = pairs.first() else { return String::new() };
    let mut sentence = format!(
        "the backend gives its likeliest token{} logprob {backend:.2}, the reference {reference:.2}",
        name(favourite)
    );
    if let Some(best) = scores.top.first().filter(|best| best.id != favourite) {
        sentence +=
            &format!("; the reference prefers another{} at {:.2}", name(best.id), best.logprob);
    }
    sentence
}

fn record(Sample { exchange, backend, trigger }: &Sample, divergence: Divergence, detail: &str) {
    let (shared, name, request_id) = (&exchange.shared, backend.name(), &exchange.id);
    let Divergence { kl, largest_gap, .. } = divergence;
    let is_mismatch = kl > shared.config.shadow.tolerance;
    {
        let mut tally = backend.tally();
        tally.first_token_checks += 1;
        tally.first_token_mismatches += u64::from(is_mismatch);
        tally.last_kl = Some(kl);
    }
    // An infinity would spoil the histogram's sum for good.
    shared.metrics.first_token_kl.with_label_values(&[name]).observe(kl.min(100.0));
    shared.metrics.shadow_checks.count([
        name,
        trigger,
        if is_mismatch { "mismatch" } else { "match" },
    ]);
    if is_mismatch {
        tracing::warn!(
            request_id,
            backend = name,
            trigger,
            kl,
            largest_gap,
            "first-token mismatch: {detail}"
        );
    } else {
        tracing::debug!(
            request_id,
            backend = name,
            trigger,
            kl,
            largest_gap,
            "first token matches"
        );
    }
}
