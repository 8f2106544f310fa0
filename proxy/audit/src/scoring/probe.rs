//! Plumbline's own requests to a backend: for a first token's logprobs, or for a whole answer.

use std::time::Duration;

use plumbline_canonicalizer::Tokenizer;
use plumbline_fleet::backend::{Backend, Credentials};
use plumbline_net::client::{Reply, SendError};
use plumbline_protocol::chat::{self, Chat};
use plumbline_protocol::completions::Completions;
use plumbline_protocol::dialect::{self, DialectTable};
use plumbline_protocol::event::{Delta, Payload, Reader};
use plumbline_protocol::json::RequestJson;
use plumbline_request::observer::Generated;
use plumbline_request::upstream::blame;
use plumbline_verdict::protocol::RoutedExperts;
use serde_json::Value;

use super::routes;
use crate::reference::{COMPARED, Skip};

/// The most that vLLM and trtllm-serve give by default.
pub const TOP: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(300);
const QUOTED_BYTES: usize = 300;

/// What a response says of the prompt that the backend used.
#[derive(Clone, Default)]
pub struct PromptUsed {
    pub ids: Option<Vec<u32>>,
    pub count: Option<u64>,
    pub routes: Option<RoutedExperts>,
}

pub struct Answered {
    pub answer: Generated,
    pub used: PromptUsed,
    /// An entry for each token, if they were asked for and came.
    pub logprobs: Vec<Value>,
}

#[derive(Clone)]
pub enum FirstToken {
    /// The likeliest tokens that could be identified, best first, with their logprobs.
    Listed(Vec<(u32, f64)>),
    Nan,
}

pub async fn first_token(
    backend: &Backend,
    request: &RequestJson,
    tokenizer: &Tokenizer,
) -> Result<(FirstToken, PromptUsed), Skip> {
    if !backend.may_ask_logprobs() {
        return Err("logprobs_off");
    }
    let reply =
        send(backend, &first_token_request(backend, request)).await.map_err(|_| "probe_failed")?;
    if blame::says_nan(&reply.body) {
        return Ok((FirstToken::Nan, PromptUsed::default()));
    }
    let response = reply.json().ok_or("probe_refused")?;
    // llama-server leaves out a token that ends mid-character, so its first entry may be the second.
    if response["usage"]["completion_tokens"].as_u64().is_some_and(|tokens| tokens > 1) {
        return Err("no_logprobs");
    }
    let entries = response["choices"][0]["logprobs"]["content"][0]["top_logprobs"].as_array();
    let entries = entries.filter(|entries| !entries.is_empty()).ok_or("no_logprobs")?;
    if entries.iter().all(|entry| entry["logprob"].is_null()) {
        return Ok((FirstToken::Nan, PromptUsed::of(&response)));
    }
    let listed = identified(entries, tokenizer);
    if listed.is_empty() {
        Err("no_logprobs")
    } else {
        Ok((FirstToken::Listed(listed), PromptUsed::of(&response)))
    }
}

/// The tokens that can be told apart, best first.
pub fn identified(entries: &[Value], tokenizer: &Tokenizer) -> Vec<(u32, f64)> {
    let mut listed: Vec<(u32, f64)> = Vec::new();
    for entry in entries.iter().take(TOP + 1) {
        let id =
            token_id(entry, tokenizer).filter(|&id| listed.iter().all(|&(seen, _)| seen != id));
        listed.extend(id.zip(entry["logprob"].as_f64()));
    }
    listed.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    listed
}

pub fn first_token_request(backend: &Backend, request: &RequestJson) -> RequestJson {
    let mut probe = request.clone();
    // Some fields would have the server report other logprobs than the raw ones.
    probe.retain(dialect::is_modelled);
    probe.ask_one_token();
    backend.dialect().ask_logprobs(&mut probe, TOP);
    probe
}

/// The backend's answer under the request's own sampling, with at most `max_tokens` tokens.
///
/// The error says what came instead. It may quote the request.
pub async fn answer(
    backend: &Backend,
    request: &RequestJson,
    max_tokens: u64,
) -> Result<Answered, String> {
    answer_as_is(backend, &answer_request(backend, request, max_tokens)).await
}

/// The same with each token's logprobs, if the backend will give those.
pub async fn listed_answer(
    backend: &Backend,
    request: &RequestJson,
    max_tokens: u64,
) -> Result<Answered, String> {
    if backend.may_ask_logprobs() {
        let mut listing = answer_request(backend, request, max_tokens);
        backend.dialect().ask_listed_tokens(&mut listing, COMPARED);
        if let Ok(answered) = answer_as_is(backend, &listing).await {
            return Ok(answered);
        }
    }
    answer(backend, request, max_tokens).await
}

pub async fn answer_as_is(backend: &Backend, request: &RequestJson) -> Result<Answered, String> {
    answer_on(chat::PATH, Chat, backend, request).await
}

/// The same for a plain completion.
pub async fn completion(
    backend: &Backend,
    request: &RequestJson,
    max_tokens: u64,
) -> Result<Answered, String> {
    let request = answer_request(backend, request, max_tokens);
    answer_on(Completions::PATH, Completions::plain_reader(), backend, &request).await
}

/// A chat answer with all its parts, tool calls included.
pub async fn whole_answer(
    backend: &Backend,
    request: &RequestJson,
    max_tokens: u64,
) -> Result<Delta, String> {
    let request = answer_request(backend, request, max_tokens);
    Ok(first_choice(chat::PATH, Chat, backend, &request).await?.0)
}

async fn answer_on(
    path: &str,
    reader: impl Reader,
    backend: &Backend,
    request: &RequestJson,
) -> Result<Answered, String> {
    let (delta, response) = first_choice(path, reader, backend, request).await?;
    let mut answer = Generated::default();
    answer.record(&delta);
    let logprobs = response["choices"][0]["logprobs"]["content"].as_array().cloned();
    Ok(Answered { answer, used: PromptUsed::of(&response), logprobs: logprobs.unwrap_or_default() })
}

async fn first_choice(
    path: &str,
    mut reader: impl Reader,
    backend: &Backend,
    request: &RequestJson,
) -> Result<(Delta, Value), String> {
    let reply = backend.call(Credentials::Probe, path, Some(request), TIMEOUT).await;
    let reply = reply.map_err(|error| error.to_string())?;
    let instead = || {
        format!(
            "{}: {}",
            reply.status,
            String::from_utf8_lossy(&reply.body[..reply.body.len().min(QUOTED_BYTES)])
        )
    };
    let (Some(response), Payload::Chunk(chunk)) = (reply.json(), reader.whole(&reply.body)) else {
        return Err(instead());
    };
    Ok((chunk.deltas.into_iter().next().ok_or_else(instead)?, response))
}

pub fn answer_request(backend: &Backend, request: &RequestJson, max_tokens: u64) -> RequestJson {
    let mut probe = request.clone();
    // NaN logprobs would turn the answer into an error.
    probe.retain(|field| {
        !field.starts_with("stream") && !field.contains("logprobs") && field != "n"
    });
    probe.set_max_tokens(request.max_tokens().map_or(max_tokens, |asked| asked.min(max_tokens)));
    backend.dialect().ask_ids(&mut probe);
    probe
}

async fn send(backend: &Backend, request: &RequestJson) -> Result<Reply, SendError> {
    backend.call(Credentials::Probe, chat::PATH, Some(request), TIMEOUT).await
}

impl PromptUsed {
    fn of(response: &Value) -> Self {
        let ids = serde_json::from_value(response["prompt_token_ids"].clone()).ok();
        Self {
            ids,
            count: response["usage"]["prompt_tokens"].as_u64(),
            routes: routes::of(response),
        }
    }
}

pub fn token_id(entry: &Value, tokenizer: &Tokenizer) -> Option<u32> {
    let text = entry["token"].as_str()?;
    let named = (entry["id"].as_u64().or(entry["token_id"].as_u64()))
        .or_else(|| text.strip_prefix("token_id:")?.parse().ok());
    if let Some(id) = named {
        return id.try_into().ok();
    }
    let bytes: Vec<u8> =
        serde_json::from_value(entry["bytes"].clone()).unwrap_or_else(|_| text.into());
    // trtllm-serve spells every part of a character as U+FFFD, and decodes each token alone,
    // which in some vocabularies drops the space that tells two tokens apart.
    let loses_space =
        |id: u32| tokenizer.decode(&[id], false).is_ok_and(|alone| alone.as_bytes() == bytes);
    let has_lookalike =
        tokenizer.id_of_bytes(&[b" ", &bytes[..]].concat()).is_some_and(loses_space);
    tokenizer.id_of_bytes(&bytes).filter(|_| bytes != "\u{FFFD}".as_bytes() && !has_lookalike)
}
