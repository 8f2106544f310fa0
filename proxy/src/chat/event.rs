//! What one event of a chat stream says. A whole response reads as a single chunk.

use bytes::Bytes;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::sse;

/// An event, with the bytes that it came as.
pub struct Event {
    pub raw: Bytes,
    pub payload: Payload,
}

pub enum Payload {
    Chunk(Chunk),
    /// The server reports a failure, its own or (with a 4xx code) the request's.
    Error {
        is_clients: bool,
    },
    Done,
    /// A keep-alive, or anything else without data.
    Comment,
    /// Data that we can't read. It may have held text.
    Unreadable,
}

pub struct Chunk {
    pub deltas: Vec<Delta>,
    pub usage: Option<Usage>,
}

/// One choice's part of a chunk.
#[derive(Default)]
pub struct Delta {
    pub choice: usize,
    /// Its place in the chunk's list of choices.
    pub slot: usize,
    pub has_role: bool,
    pub reasoning: String,
    pub reasoning_field: ReasoningField,
    pub content: String,
    pub calls: Vec<CallDelta>,
    pub finish: Option<Finish>,
    /// Exact if the chunk lists ids or logprobs; otherwise a chunk is taken for one token.
    pub tokens: u64,
    /// The tokens, where the client asked the server for them.
    pub ids: Vec<u32>,
    pub silence: Silence,
    /// It has a text field, if only an empty one.
    pub names_text: bool,
}

#[derive(Clone, Default)]
pub struct CallDelta {
    pub index: usize,
    pub name: String,
    pub arguments: String,
}

/// What a server calls reasoning. Some send it under both names.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ReasoningField {
    Reasoning,
    #[default]
    ReasoningContent,
    Both,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    /// The answer is complete.
    Stop,
    Length,
    /// vLLM's own loop detector ended it.
    Repetition,
    /// The server gave up on it.
    Abort,
}

/// What a delta without text shows about the token behind it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Silence {
    /// It has text, or no sign of a token.
    #[default]
    None,
    /// A token was generated and its text is the empty string.
    EmptyText,
    /// A token was generated, and a parser sent nothing for it.
    Withheld { id: Option<u32> },
    /// The token's logprob is NaN.
    NanLogprob,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Usage {
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    pub total_tokens: u64,
}

impl Usage {
    pub fn new(prompt_tokens: u64, completion_tokens: u64) -> Self {
        let total_tokens = prompt_tokens.saturating_add(completion_tokens);
        Self { prompt_tokens, completion_tokens, total_tokens }
    }
}

impl Event {
    pub fn parse(raw: Bytes) -> Self {
        let payload = match sse::data(&raw).as_deref() {
            // Older llama-server builds name the field `error` in place of `data`.
            None if raw.starts_with(b"error:") => Payload::Error { is_clients: false },
            None | Some(b"") => Payload::Comment,
            Some(b"[DONE]") => Payload::Done,
            Some(json) => Payload::parse(json),
        };
        Self { raw, payload }
    }

    pub fn deltas(&self) -> &[Delta] {
        match &self.payload {
            Payload::Chunk(chunk) => &chunk.deltas,
            _ => &[],
        }
    }
}

impl Payload {
    pub fn parse(json: &[u8]) -> Self {
        let Ok(wire) = serde_json::from_slice::<WireChunk>(json) else {
            return Self::Unreadable;
        };
        match (wire.error, wire.choices) {
            (Some(error), _) => {
                let is_clients =
                    error["code"].as_u64().is_some_and(|code| (400..500).contains(&code));
                Self::Error { is_clients }
            }
            (None, None) if wire.usage.is_none() => Self::Unreadable,
            (None, choices) => Self::Chunk(Chunk {
                deltas: choices.into_iter().flatten().enumerate().map(Delta::from_wire).collect(),
                usage: wire.usage,
            }),
        }
    }
}

impl Delta {
    pub fn has_text(&self) -> bool {
        !(self.content.is_empty() && self.reasoning.is_empty() && self.calls.is_empty())
    }

    fn from_wire((slot, choice): (usize, WireChoice)) -> Self {
        let text = choice.delta.unwrap_or_default();
        let names_text =
            text.content.is_some() || text.reasoning.is_some() || text.reasoning_content.is_some();
        let said = |field: Option<String>| field.filter(|text| !text.is_empty());
        let (reasoning, reasoning_field) =
            match (said(text.reasoning), said(text.reasoning_content)) {
                (Some(text), Some(_)) => (text, ReasoningField::Both),
                (Some(text), None) => (text, ReasoningField::Reasoning),
                (None, text) => (text.unwrap_or_default(), ReasoningField::ReasoningContent),
            };
        let calls = text.tool_calls.into_iter().flatten().enumerate().map(|(position, call)| {
            let function = call.function.unwrap_or_default();
            CallDelta {
                index: call.index.unwrap_or(position),
                name: function.name.unwrap_or_default(),
                arguments: function.arguments.unwrap_or_default(),
            }
        });
        let mut delta = Self {
            choice: choice.index,
            slot,
            has_role: text.role.is_some(),
            reasoning,
            reasoning_field,
            names_text,
            content: text.content.unwrap_or_default(),
            calls: calls.collect(),
            finish: choice.finish_reason.as_deref().and_then(Finish::from_wire),
            ..Self::default()
        };

        let ids = choice.token_ids.unwrap_or_default();
        let logprobs = choice.logprobs.and_then(|logprobs| logprobs.content).unwrap_or_default();
        let listed = ids.len().max(logprobs.len()) as u64;
        delta.silence = if delta.has_text() || (delta.has_role && listed == 0) {
            Silence::None
        } else if logprobs.iter().any(WireLogprob::is_nan) {
            Silence::NanLogprob
        } else if names_text {
            Silence::EmptyText
        } else if listed > 0 {
            Silence::Withheld { id: ids.last().copied() }
        } else {
            Silence::None
        };
        let is_token =
            delta.has_text() || (delta.silence != Silence::None && delta.finish.is_none());
        delta.tokens = listed.max(is_token.into());
        delta.ids = ids;
        delta
    }
}

impl Finish {
    fn from_wire(reason: &str) -> Option<Self> {
        match reason {
            "" => None,
            "length" => Some(Self::Length),
            "repetition" => Some(Self::Repetition),
            "abort" | "error" => Some(Self::Abort),
            _ => Some(Self::Stop),
        }
    }
}

#[derive(Deserialize)]
struct WireChunk {
    choices: Option<Vec<WireChoice>>,
    usage: Option<Usage>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct WireChoice {
    #[serde(default)]
    index: usize,
    #[serde(alias = "message")]
    delta: Option<WireText>,
    finish_reason: Option<String>,
    token_ids: Option<Vec<u32>>,
    logprobs: Option<WireLogprobs>,
}

#[derive(Default, Deserialize)]
struct WireText {
    role: Option<IgnoredAny>,
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<WireCall>>,
}

#[derive(Deserialize)]
struct WireCall {
    index: Option<usize>,
    function: Option<WireFunction>,
}

#[derive(Default, Deserialize)]
struct WireFunction {
    name: Option<String>,
    arguments: Option<String>,
}

#[derive(Deserialize)]
struct WireLogprobs {
    content: Option<Vec<WireLogprob>>,
}

#[derive(Deserialize)]
struct WireLogprob {
    logprob: Option<IgnoredAny>,
    top_logprobs: Option<Vec<WireLogprob>>,
}

impl WireLogprob {
    /// A null alone proves nothing: TensorRT-Edge-LLM gives one to a token outside the top few.
    fn is_nan(&self) -> bool {
        let mut top = self.top_logprobs.iter().flatten();
        self.logprob.is_none() && top.all(|other| other.logprob.is_none())
    }
}
