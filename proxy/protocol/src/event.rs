//! What one event of a stream says, in any API. A whole response reads as a single chunk.

use bytes::Bytes;
use plumbline_guard::Channel;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::extras::Extras;
use crate::sse;

/// The `stop_reason` of an answer that the guard ended.
pub const LOOP_STOP_REASON: &str = "plumbline:loop";

/// What servers and gateways call an event that only keeps the connection open.
const KEEP_ALIVE_NAMES: [&str; 5] = ["ping", "keepalive", "keep-alive", "keep_alive", "heartbeat"];

/// Reads one response. It runs for every token, so it parses an event once and builds no tree.
pub trait Reader: Send + Sync {
    /// `data` is the event's payload: neither empty nor `[DONE]`.
    fn event(&mut self, data: &[u8]) -> Payload;

    /// A response that wasn't streamed, as a single chunk.
    fn whole(&mut self, body: &[u8]) -> Payload;

    /// Whether the stream is complete if it ends here, though no delta had a finish.
    fn may_end(&self) -> bool {
        false
    }
}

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

#[derive(Default)]
pub struct Chunk {
    pub deltas: Vec<Delta>,
    pub usage: Option<Usage>,
    pub frame: Frame,
    /// It holds a part of the answer that we can't hand to another backend.
    pub is_opaque: bool,
    /// The ids under which the server stores the response and its items, if it does.
    pub stored_ids: Vec<String>,
}

/// What an event does to the structure of an answer that comes in blocks.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Frame {
    #[default]
    None,
    BlockStart,
    PartStart,
    TextEnd,
    PartEnd,
    BlockEnd,
    /// Nothing follows it, and clients hang up.
    Last,
}

/// One choice's part of a chunk.
#[derive(Clone, Default)]
pub struct Delta {
    pub choice: usize,
    /// Its place in the chunk's list of choices.
    pub slot: usize,
    /// It opens the choice.
    pub has_role: bool,
    /// Text before `content` that the model didn't write. The client gets it, the guard doesn't.
    pub echo: String,
    pub reasoning: String,
    pub reasoning_field: ReasoningField,
    pub content: String,
    pub calls: Vec<CallDelta>,
    pub extras: Extras,
    pub finish: Option<Finish>,
    /// Its finish says that the answer has tool calls.
    pub claims_calls: bool,
    /// It ends a stretch of a recording. Speech servers don't say if their token limit did that.
    pub ends_window: bool,
    /// The stop string that it finished on, if the server said.
    pub stop_string: Option<String>,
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
    pub id: String,
    pub name: String,
    pub arguments: String,
    /// Its `type`, unless that is `function` or unsaid.
    pub kind: Option<String>,
    pub extras: Extras,
}

impl CallDelta {
    pub fn is_function(&self) -> bool {
        self.kind.is_none() && !self.extras.contains("custom")
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        let names = self.id.len() + self.name.len() + self.kind.as_ref().map_or(0, String::len);
        size_of::<Self>() + names + self.arguments.len() + self.extras.size()
    }

    /// Adds the next piece of the same call.
    pub fn append(&mut self, piece: &Self) {
        if self.id.is_empty() {
            self.id.clone_from(&piece.id);
        }
        // Some servers repeat the name in every chunk.
        if self.name != piece.name {
            self.name.push_str(&piece.name);
        }
        self.arguments.push_str(&piece.arguments);
        self.extras.append(&piece.extras);
    }

    /// Adds it to the call that it is a piece of, or as a new one.
    pub fn add_to(&self, calls: &mut Vec<Self>) {
        match calls.iter_mut().rfind(|call| call.index == self.index) {
            Some(call) => call.append(self),
            None => calls.push(self.clone()),
        }
    }
}

/// What a server calls reasoning. Some send it under both names.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ReasoningField {
    Reasoning,
    #[default]
    ReasoningContent,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The answer is complete.
    Stop,
    Length,
    /// vLLM's own loop detector ended it.
    Repetition,
    /// The server gave up on it.
    Abort,
}

impl Finish {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Repetition => "repetition",
            Self::Abort => "abort",
        }
    }
}

/// What a delta without text shows about the token behind it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Silence {
    /// It has text, or no sign of a token.
    #[default]
    None,
    /// A token was generated and its text is the empty string.
    EmptyText,
    /// A token was generated, and a parser sent nothing for it, or nothing that we read.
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
    pub fn read(raw: Bytes, reader: &mut dyn Reader) -> Self {
        let payload = match sse::data(&raw).as_deref() {
            // Older llama-server builds name the field `error` in place of `data`.
            None if raw.starts_with(b"error:") => Payload::Error { is_clients: false },
            None | Some(b"") => Payload::Comment,
            Some(b"[DONE]") => Payload::Done,
            Some(data) => match reader.event(data) {
                Payload::Unreadable if is_keep_alive(&raw, data) => Payload::Comment,
                payload => payload,
            },
        };
        Self { raw, payload }
    }

    pub fn deltas(&self) -> &[Delta] {
        match &self.payload {
            Payload::Chunk(chunk) => &chunk.deltas,
            _ => &[],
        }
    }

    pub fn to_json(&self) -> Value {
        json_of(&self.raw)
    }
}

fn is_keep_alive(event: &[u8], data: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Named {
        #[serde(rename = "type", alias = "object", alias = "event")]
        name: String,
    }
    let named = serde_json::from_slice(data).ok().map(|Named { name }| name);
    let names = [sse::name(event), named.as_ref().map(String::as_bytes), Some(data)];
    let is_listed = |name: &[u8]| KEEP_ALIVE_NAMES.iter().any(|it| name == it.as_bytes());
    data == b"{}" || names.into_iter().flatten().any(is_listed)
}

pub(crate) fn json_of(event: &[u8]) -> Value {
    sse::data(event).and_then(|data| serde_json::from_slice(&data).ok()).unwrap_or_default()
}

impl Payload {
    /// For an error object, which blames the request if its code is a 4xx.
    pub fn error(error: &Value) -> Self {
        Self::Error {
            is_clients: error["code"].as_u64().is_some_and(|code| (400..500).contains(&code)),
        }
    }

    /// For a whole body that isn't an answer.
    pub fn error_or_unreadable(body: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Failure {
            error: serde_json::Map<String, Value>,
        }
        serde_json::from_slice(body)
            .map_or(Self::Unreadable, |Failure { error }| Self::error(&error.into()))
    }
}

impl Chunk {
    pub fn of(delta: Delta) -> Self {
        Self { deltas: vec![delta], ..Self::default() }
    }

    pub fn frame(frame: Frame) -> Self {
        Self { frame, ..Self::default() }
    }

    pub fn opaque(frame: Frame) -> Self {
        Self { frame, is_opaque: true, ..Self::default() }
    }
}

impl Delta {
    /// Whether it has some of the answer, in any field.
    pub fn has_text(&self) -> bool {
        !(self.content.is_empty() && self.reasoning.is_empty() && self.calls.is_empty())
            || self.extras.has_content()
    }

    /// One event's text in `channel`, taken for one token. `call` says whose arguments they are.
    pub fn token(channel: Channel, call: usize, text: String) -> Self {
        let mut delta = Self { names_text: true, tokens: 1, ..Self::default() };
        match channel {
            _ if text.is_empty() => delta.tokens = 0,
            Channel::Reasoning => delta.reasoning = text,
            Channel::Content => delta.content = text,
            Channel::ToolArguments => {
                delta.calls.push(CallDelta {
                    index: call,
                    arguments: text,
                    ..CallDelta::default()
                });
            }
        }
        delta
    }

    /// The finish of a stream that has no events for tokens without text, after `silent` of them.
    pub fn finished(finish: Finish, silent: u64) -> Self {
        let (silence, names_text) =
            if silent > 0 { (Silence::EmptyText, true) } else { (Silence::None, false) };
        Self { finish: Some(finish), tokens: silent, silence, names_text, ..Self::default() }
    }
}

impl Finish {
    /// Reads a `finish_reason`.
    pub fn from_reason(reason: &str) -> Option<Self> {
        match reason {
            "" => None,
            "length" => Some(Self::Length),
            "repetition" => Some(Self::Repetition),
            "abort" | "error" | "cancelled" | "timeout" => Some(Self::Abort),
            _ => Some(Self::Stop),
        }
    }
}
