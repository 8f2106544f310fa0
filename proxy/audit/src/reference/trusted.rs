//! A trusted vLLM as the reference: the scoring protocol in terms of its prompt logprobs.

use plumbline_verdict::protocol::{PositionScores, ScoreRequest, Scores, TokenScore};
use serde_json::{Value, json};

use super::{COMPARED, Skip};

pub const PATH: &str = "/v1/completions";
/// For prompt logprobs vLLM holds every position's logits at once, outside its memory plan.
pub const DEFAULT_MAX_TOKENS: usize = 2048;
/// Its default `--max-logprobs`.
const TOP: usize = 20;

pub fn request(request: &ScoreRequest) -> Result<Value, Skip> {
    if !request.images.is_empty() {
        return Err("media");
    }
    // Logprobs are given for the prompt's own tokens, so something has to stand in the first place.
    let first = request.answer_ids.is_empty().then(|| request.candidates.first()).flatten();
    let prompt: Vec<&u32> =
        request.token_ids.iter().chain(&request.answer_ids).chain(first).collect();
    Ok(json!({"prompt": prompt, "max_tokens": 1, "temperature": 0, "prompt_logprobs": TOP}))
}

/// Has it continue `prompt` for a while.
pub fn generation(prompt: &[u32]) -> Value {
    json!({"prompt": prompt, "max_tokens": 32, "temperature": 0, "logprobs": COMPARED, "repetition_penalty": 1, "return_tokens_as_token_ids": true})
}

/// The tokens in the reply to a [`generation`], and the likeliest ones at each.
pub fn generated(reply: &Value) -> Option<(Vec<u32>, Vec<Vec<TokenScore>>)> {
    let logprobs = &reply["choices"][0]["logprobs"];
    let ids = logprobs["tokens"].as_array()?.iter().map(|token| id_of(token.as_str()?));
    let lists = logprobs["top_logprobs"].as_array()?.iter().map(listed);
    Some((ids.collect::<Option<_>>()?, lists.collect::<Option<_>>()?))
}

fn id_of(name: &str) -> Option<u32> {
    name.trim_start_matches("token_id:").parse().ok()
}

/// Only the candidates that are among vLLM's likeliest get a score.
pub fn scores(request: &ScoreRequest, reply: &Value) -> Option<Scores> {
    let places =
        reply["choices"][0]["prompt_logprobs"].as_array()?.get(request.token_ids.len()..)?;
    let temperature = request.temperature.unwrap_or(1.0);
    let position = |(place, &id): (&Value, &u32)| {
        let mut top = listed(place)?;
        let token = *top.iter().find(|score| score.id == id)?;
        top.truncate(TOP);
        let tempered_log_sum_exp = tempered_total(&top, temperature)?;
        Some(PositionScores { token, top, log_sum_exp: 0.0, tempered_log_sum_exp })
    };
    let top = listed(places.first()?)?;
    Some(Scores {
        candidates: top
            .iter()
            .filter(|score| request.candidates.contains(&score.id))
            .copied()
            .collect(),
        answer: places.iter().zip(&request.answer_ids).map(position).collect::<Option<_>>()?,
        top,
        rounding: None,
    })
}

/// One place's tokens, best first. A NaN makes the whole reply useless.
fn listed(place: &Value) -> Option<Vec<TokenScore>> {
    let score = |(id, entry): (&String, &Value)| {
        let logprob = entry.get("logprob").unwrap_or(entry).as_f64()?;
        Some(TokenScore { id: id_of(id)?, logprob: logprob as f32 })
    };
    let mut scores: Vec<TokenScore> =
        place.as_object()?.iter().map(score).collect::<Option<_>>()?;
    scores.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
    Some(scores)
}

/// An upper bound, for a temperature up to 1: no unlisted token is likelier than the last listed.
fn tempered_total(top: &[TokenScore], temperature: f32) -> Option<f32> {
    let (best, last) = (top.first()?.logprob, top.last()?.logprob);
    let weight = |logprob: f32| ((logprob - best) / temperature).exp();
    let unlisted = (1.0 - top.iter().map(|score| score.logprob.exp()).sum::<f32>()).max(0.0);
    let unlisted_tokens = (unlisted / last.exp()).min(1e6);
    let total =
        top.iter().map(|score| weight(score.logprob)).sum::<f32>() + unlisted_tokens * weight(last);
    Some(total.ln() + best / temperature)
}
