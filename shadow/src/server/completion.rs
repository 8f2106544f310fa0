//! A chat completion and its chunks, in vLLM's shape.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use plumbline_canonicalizer::Canonicalizer;
use plumbline_verdict::protocol::TokenScore;
use serde_json::{Value, json};

use super::request::Fields;
use crate::Result;
use crate::generate::{Finish, Step};

const FINGERPRINT: &str = concat!("plumbline-", env!("CARGO_PKG_VERSION"));

/// Writes one answer.
pub struct CompletionWriter {
    pub streams: bool,
    pub parses_calls: bool,
    id: String,
    created: u64,
    model: String,
    canonicalizer: Arc<Canonicalizer>,
    prompt_tokens: usize,
    streamed_tokens: usize,
    /// Present if the request has `return_token_ids`.
    prompt_token_ids: Option<Vec<u32>>,
    tokens_as_ids: bool,
    include_usage: bool,
}

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

fn call_in(text: &str) -> Option<Value> {
    let call: Value = serde_json::from_str(text).ok()?;
    let function =
        json!({"name": call["name"].as_str()?, "arguments": call.get("arguments")?.to_string()});
    Some(
        json!({"id": format!("call_{:016x}", fastrand::u64(..)), "type": "function", "function": function}),
    )
}

impl CompletionWriter {
    pub fn new(
        fields: &Fields,
        model: &str,
        prompt: &[u32],
        canonicalizer: Arc<Canonicalizer>,
    ) -> Result<Self> {
        let stream_options: Fields = fields.get("stream_options")?.unwrap_or_default();
        Ok(Self {
            streams: fields.flag("stream")?,
            parses_calls: false,
            id: format!("chatcmpl-{:016x}", fastrand::u64(..)),
            created: now(),
            model: model.to_owned(),
            canonicalizer,
            prompt_tokens: prompt.len(),
            streamed_tokens: 0,
            prompt_token_ids: fields.flag("return_token_ids")?.then(|| prompt.to_vec()),
            tokens_as_ids: fields.flag("return_tokens_as_token_ids")?,
            include_usage: stream_options.flag("include_usage")?,
        })
    }

    pub fn completion(&self, steps: &[Step]) -> Value {
        let content: String = steps.iter().map(|step| step.text.as_str()).collect();
        let message = json!({"role": "assistant", "content": content, "refusal": null});
        let mut choice = self.choice("message", message, steps);
        if self.parses_calls
            && let Some(call) = call_in(&content)
        {
            choice["message"] = json!({"role": "assistant", "content": null, "tool_calls": [call]});
            choice["finish_reason"] = "tool_calls".into();
        }
        let mut completion = self.envelope("chat.completion", [choice]);
        completion["system_fingerprint"] = FINGERPRINT.into();
        completion["usage"] = self.usage(steps.len());
        completion["prompt_token_ids"] = json!(self.prompt_token_ids);
        completion
    }

    pub fn role_chunk(&self) -> Value {
        let delta = json!({"role": "assistant", "content": ""});
        let mut chunk = self
            .chunk([json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": null})]);
        chunk["prompt_token_ids"] = json!(self.prompt_token_ids);
        chunk
    }

    /// A token's chunk, and after the last one the usage, if it was asked for.
    pub fn chunks(&mut self, step: &Step) -> Vec<Value> {
        self.streamed_tokens += 1;
        let delta = if step.text.is_empty() { json!({}) } else { json!({"content": step.text}) };
        let mut last = self.chunk([self.choice("delta", delta, std::slice::from_ref(step))]);
        let mut chunks = Vec::new();
        if step.finish.is_some() {
            if self.include_usage {
                chunks.push(std::mem::replace(&mut last, self.chunk([])));
                last["usage"] = self.usage(self.streamed_tokens);
            }
            last["system_fingerprint"] = FINGERPRINT.into();
        }
        chunks.push(last);
        chunks
    }

    fn chunk<const N: usize>(&self, choices: [Value; N]) -> Value {
        self.envelope("chat.completion.chunk", choices)
    }

    fn envelope<const N: usize>(&self, object: &str, choices: [Value; N]) -> Value {
        let mut envelope =
            json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        envelope["choices"] = choices.into();
        envelope
    }

    fn choice(&self, key: &str, content: Value, steps: &[Step]) -> Value {
        let mut choice = json!({"index": 0, key: content, "logprobs": null, "finish_reason": null});
        let entries = steps.iter().map(|step| {
            let logprobs = step.logprobs.as_ref()?;
            let mut entry = self.logprob(&logprobs.token);
            entry["top_logprobs"] = logprobs.top.iter().map(|token| self.logprob(token)).collect();
            Some(entry)
        });
        if let Some(entries) = entries.collect::<Option<Value>>() {
            choice["logprobs"]["content"] = entries;
        }
        if let Some(finish) = steps.last().and_then(|step| step.finish.as_ref()) {
            let (finish_reason, stop_reason) = match finish {
                Finish::EndOfTurn => ("stop", Value::Null),
                Finish::StopToken(id) => ("stop", json!(id)),
                Finish::StopString(stop) => ("stop", json!(stop)),
                Finish::Length => ("length", Value::Null),
            };
            choice["finish_reason"] = finish_reason.into();
            choice["stop_reason"] = stop_reason;
        }
        let ids = steps.iter().map(|step| step.id);
        choice["token_ids"] =
            if self.prompt_token_ids.is_some() { ids.collect() } else { Value::Null };
        choice
    }

    fn logprob(&self, &TokenScore { id, logprob }: &TokenScore) -> Value {
        let bytes = self.canonicalizer.tokenizer().token_bytes(id).unwrap_or_default();
        let token = if self.tokens_as_ids {
            format!("token_id:{id}").into()
        } else {
            String::from_utf8_lossy(bytes)
        };
        json!({"token": token, "logprob": logprob, "bytes": bytes, "id": id})
    }

    fn usage(&self, completion_tokens: usize) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + completion_tokens,
            "completion_tokens": completion_tokens,
        })
    }
}
