//! Reads a message's events, or all of it at once.

use std::borrow::Cow;

use plumbline_guard::Channel;
use serde::Deserialize;
use serde_json::Value;

use crate::blocks::{Blocks, Kind, MAX_BLOCKS};
use crate::event::{CallDelta, Chunk, Delta, Finish, Frame, Payload, Reader, Usage};

#[derive(Default)]
pub struct MessageReader {
    /// The block that each tool call is in.
    calls: Vec<usize>,
    /// The counts so far. Each event replaces only those that it has.
    counts: Counts,
    /// Whether anything but empty text has come.
    has_output: bool,
    /// Whether its `message_delta` has come, and whether that had a `stop_reason`.
    has_ending: bool,
    is_finished: bool,
}

impl Reader for MessageReader {
    fn event(&mut self, data: &[u8]) -> Payload {
        let Ok(wire) = serde_json::from_slice::<WireEvent>(data) else {
            return Payload::Unreadable;
        };
        let chunk = match (&*wire.kind, wire.error) {
            (_, Some(error)) if error["type"] == "invalid_request_error" => {
                return Payload::Error { is_clients: true };
            }
            (_, Some(error)) => return Payload::error(&error),
            ("error", _) => return Payload::Error { is_clients: false },
            ("ping", _) => return Payload::Comment,
            ("content_block_delta", _) => self.text(wire.index, wire.delta.unwrap_or_default()),
            ("message_start", _) => Chunk {
                usage: self.count(wire.message.and_then(|message| message.usage)),
                ..Chunk::of(Delta { has_role: true, ..Delta::default() })
            },
            ("content_block_start", _) => {
                self.start(wire.index, wire.content_block.unwrap_or_default())
            }
            ("content_block_stop", _) => Chunk::frame(Frame::BlockEnd),
            ("message_delta", _) => self.finish(wire.delta.unwrap_or_default(), wire.usage),
            ("message_stop", _) if self.is_finished || !self.has_ending => return Payload::Done,
            // vLLM has no `stop_reason` for an answer that it gave up on.
            ("message_stop", _) => {
                Chunk { frame: Frame::Last, ..Chunk::of(Delta::finished(Finish::Abort, 0)) }
            }
            _ => Chunk::opaque(Frame::None),
        };
        self.has_output |= chunk.is_opaque || chunk.deltas.iter().any(Delta::has_text);
        Payload::Chunk(chunk)
    }

    fn whole(&mut self, body: &[u8]) -> Payload {
        let Ok(message) = serde_json::from_slice::<WireMessage>(body) else {
            return Payload::error_or_unreadable(body);
        };
        let finish = message.stop_reason.as_deref().map_or(Finish::Abort, finish_of);
        let claims_calls = message.stop_reason.as_deref() == Some("tool_use");
        let delta =
            Delta { finish: Some(finish), claims_calls, ..blocks_of(message.content).to_delta() };
        Payload::Chunk(Chunk { usage: self.count(message.usage), ..Chunk::of(delta) })
    }
}

impl MessageReader {
    fn start(&mut self, index: usize, block: WireText) -> Chunk {
        let delta = match &*block.kind {
            "text" => Delta::token(Channel::Content, 0, block.text.unwrap_or_default()),
            "thinking" => {
                self.has_output = true;
                Delta::token(Channel::Reasoning, 0, block.thinking.unwrap_or_default())
            }
            "tool_use" if self.calls.len() < MAX_BLOCKS => {
                // A server may send the whole call at once.
                let input =
                    block.input.filter(|input| input.as_object().is_some_and(|it| !it.is_empty()));
                let call = CallDelta {
                    index: self.calls.len(),
                    id: block.id.unwrap_or_default(),
                    name: block.name.unwrap_or_default(),
                    arguments: input.map(|input| input.to_string()).unwrap_or_default(),
                    ..CallDelta::default()
                };
                self.calls.push(index);
                Delta { calls: vec![call], tokens: 1, ..Delta::default() }
            }
            _ => return Chunk::opaque(Frame::BlockStart),
        };
        Chunk { frame: Frame::BlockStart, ..Chunk::of(delta) }
    }

    fn text(&self, index: usize, delta: WireText) -> Chunk {
        let call = || self.calls.iter().rposition(|&block| block == index);
        let (channel, call, text) = match &*delta.kind {
            "text_delta" => (Channel::Content, 0, delta.text),
            "thinking_delta" => (Channel::Reasoning, 0, delta.thinking),
            "signature_delta" => return Chunk::frame(Frame::TextEnd),
            "input_json_delta" => match call() {
                Some(call) => (Channel::ToolArguments, call, delta.partial_json),
                None => return Chunk::opaque(Frame::None),
            },
            _ => return Chunk::opaque(Frame::None),
        };
        Chunk::of(Delta::token(channel, call, text.unwrap_or_default()))
    }

    fn finish(&mut self, delta: WireText, counts: Option<Counts>) -> Chunk {
        let usage = self.count(counts);
        self.has_ending = true;
        let Some(reason) = delta.stop_reason else { return Chunk { usage, ..Chunk::default() } };
        self.is_finished = true;
        let silent = self.counts.output_tokens.filter(|_| !self.has_output).unwrap_or(0);
        let claims_calls = reason == "tool_use";
        let finish = Delta { claims_calls, ..Delta::finished(finish_of(&reason), silent) };
        Chunk { usage, ..Chunk::of(Delta { stop_string: delta.stop_sequence, ..finish }) }
    }

    fn count(&mut self, new: Option<Counts>) -> Option<Usage> {
        let (new, old) = (new?, self.counts);
        self.counts = Counts {
            input_tokens: new.input_tokens.or(old.input_tokens),
            cache_read_input_tokens: new.cache_read_input_tokens.or(old.cache_read_input_tokens),
            cache_creation_input_tokens: (new.cache_creation_input_tokens)
                .or(old.cache_creation_input_tokens),
            output_tokens: new.output_tokens.or(old.output_tokens),
        };
        let prompt = self.counts.cached().saturating_add(self.counts.input_tokens.unwrap_or(0));
        // Some servers open with zeros, and count at the end.
        (prompt > 0).then(|| Usage::new(prompt, self.counts.output_tokens.unwrap_or(0)))
    }
}

fn finish_of(reason: &str) -> Finish {
    match reason {
        "max_tokens" | "model_context_window_exceeded" => Finish::Length,
        _ => Finish::Stop,
    }
}

pub fn kind_of(block: &Value, before: &Blocks) -> Kind {
    match block["type"].as_str() {
        Some("text") => Kind::Text,
        Some("thinking") => Kind::Reasoning,
        Some("tool_use") => before.next_call(),
        _ => Kind::Other,
    }
}

/// The blocks of a whole message.
pub fn blocks_of(content: Vec<Value>) -> Blocks {
    let mut blocks = Blocks::default();
    for json in content {
        let kind = kind_of(&json, &blocks);
        let text = match kind {
            Kind::Text => json["text"].as_str().unwrap_or_default().to_owned(),
            Kind::Reasoning => json["thinking"].as_str().unwrap_or_default().to_owned(),
            Kind::Call(_) => json["input"].to_string(),
            Kind::Other => String::new(),
        };
        blocks.push_whole(kind, json, text);
    }
    blocks
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Counts {
    /// Of the prompt, less what is counted as cached.
    input_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    output_tokens: Option<u64>,
}

impl Counts {
    pub fn cached(&self) -> u64 {
        let read = self.cache_read_input_tokens.unwrap_or(0);
        read.saturating_add(self.cache_creation_input_tokens.unwrap_or(0))
    }
}

#[derive(Deserialize)]
struct WireEvent<'a> {
    #[serde(borrow, default, rename = "type")]
    kind: Cow<'a, str>,
    #[serde(default)]
    index: usize,
    #[serde(borrow)]
    delta: Option<WireText<'a>>,
    #[serde(borrow)]
    content_block: Option<WireText<'a>>,
    message: Option<WireStart>,
    usage: Option<Counts>,
    error: Option<Value>,
}

/// A block, or a change to one or to the message.
#[derive(Default, Deserialize)]
struct WireText<'a> {
    #[serde(borrow, default, rename = "type")]
    kind: Cow<'a, str>,
    text: Option<String>,
    thinking: Option<String>,
    partial_json: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Box<Value>>,
    stop_reason: Option<String>,
    stop_sequence: Option<String>,
}

#[derive(Deserialize)]
struct WireStart {
    usage: Option<Counts>,
}

#[derive(Deserialize)]
struct WireMessage {
    content: Vec<Value>,
    stop_reason: Option<String>,
    usage: Option<Counts>,
}
