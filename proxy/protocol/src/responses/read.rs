//! Reads a response's events, or all of it at once.

use std::borrow::Cow;

use plumbline_guard::Channel;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::items;
use crate::aliases::{Alias, CUSTOM_CALL};
use crate::blocks::MAX_BLOCKS;
use crate::event::{CallDelta, Chunk, Delta, Finish, Frame, Payload, Reader, Silence, Usage};

pub struct ResponseReader {
    /// Whether the backend is to store the response.
    is_stored: bool,
    calls: Vec<Call>,
    /// Whether anything but empty text has come.
    has_output: bool,
}

struct Call {
    item_id: String,
    has_arguments: bool,
}

impl Reader for ResponseReader {
    fn event(&mut self, data: &[u8]) -> Payload {
        let Ok(wire) = serde_json::from_slice::<WireEvent>(data) else {
            return Payload::Unreadable;
        };
        if let Some(error) = &wire.error {
            return Payload::error(error);
        }
        let text =
            |channel, call| Chunk::of(Delta::token(channel, call, wire.delta.unwrap_or_default()));
        let chunk = match wire.kind.strip_prefix("response.").unwrap_or(&wire.kind) {
            "output_text.delta" => text(Channel::Content, 0),
            "reasoning_text.delta" => text(Channel::Reasoning, 0),
            "function_call_arguments.delta" | "custom_tool_call_input.delta" => {
                let call = self.call_with_arguments(&wire.item_id);
                call.map_or(Chunk::opaque(Frame::None), |call| text(Channel::ToolArguments, call))
            }
            "created" => {
                let response: Option<WireResponse> = wire.response.and_then(parse);
                let stored_ids = self.stored(response.map(|response| response.id));
                Chunk { stored_ids, ..Chunk::of(Delta { has_role: true, ..Delta::default() }) }
            }
            "in_progress" | "queued" | "keepalive" => Chunk::default(),
            "ping" => return Payload::Comment,
            "output_item.added" => {
                let item = wire.item.unwrap_or_default();
                Chunk { stored_ids: self.stored(item.id.clone()), ..self.start(item) }
            }
            "content_part.added" | "reasoning_part.added" => {
                let is_refusal = wire.part.is_some_and(|part| part.kind == "refusal");
                Chunk {
                    is_opaque: wire.content_index > 0 || is_refusal,
                    ..Chunk::frame(Frame::PartStart)
                }
            }
            "output_text.done"
            | "reasoning_text.done"
            | "function_call_arguments.done"
            | "custom_tool_call_input.done" => Chunk::frame(Frame::TextEnd),
            "content_part.done" | "reasoning_part.done" => Chunk::frame(Frame::PartEnd),
            "output_item.done" => self.end(wire.item.unwrap_or_default()),
            "completed" | "incomplete" | "cancelled" => match wire.response {
                Some(response) => self.finish(response),
                None => return Payload::Unreadable,
            },
            "error" | "failed" => return Payload::Error { is_clients: false },
            _ => Chunk::opaque(Frame::None),
        };
        self.has_output |= chunk.is_opaque || chunk.deltas.iter().any(Delta::has_text);
        Payload::Chunk(chunk)
    }

    fn whole(&mut self, body: &[u8]) -> Payload {
        let Ok(response) = serde_json::from_slice::<WireResponse>(body) else {
            return Payload::error_or_unreadable(body);
        };
        let blocks = items::blocks_of(response.output);
        let item_ids = blocks.list.iter().filter_map(|item| item.json["id"].as_str());
        let stored_ids = self.stored(item_ids.chain([&*response.id]).map(str::to_owned));
        let mut delta = Delta { finish: response.finish(), ..blocks.to_delta() };
        if response.has_reasoned() && !delta.has_text() {
            (delta.names_text, delta.silence) = (false, Silence::Withheld { id: None });
        }
        Payload::Chunk(Chunk { usage: response.usage(), stored_ids, ..Chunk::of(delta) })
    }
}

impl ResponseReader {
    pub fn new(is_stored: bool) -> Self {
        Self { is_stored, calls: Vec::new(), has_output: false }
    }

    fn stored(&self, ids: impl IntoIterator<Item = String>) -> Vec<String> {
        if self.is_stored { ids.into_iter().collect() } else { Vec::new() }
    }

    /// The call that an event adds arguments to. Some servers name no item, and mean the last.
    fn call_with_arguments(&mut self, item_id: &str) -> Option<usize> {
        let named = self.calls.iter().rposition(|call| call.item_id == item_id);
        let index = named.or(self.calls.len().checked_sub(1))?;
        self.calls[index].has_arguments = true;
        Some(index)
    }

    fn start(&mut self, item: WireItem) -> Chunk {
        let item_id = item.id.unwrap_or_default();

        match item.kind.as_str() {
            "message" => Chunk::frame(Frame::BlockStart),
            "reasoning" => {
                self.has_output = true;
                Chunk::frame(Frame::BlockStart)
            }
            "function_call" | "custom_tool_call" if self.calls.len() < MAX_BLOCKS => {
                let (index, id) = (self.calls.len(), item.call_id.unwrap_or_default());
                let mut call = CallDelta { index, id, ..CallDelta::default() };
                let (name, is_custom) = (item.name.unwrap_or_default(), item.kind == CUSTOM_CALL);
                Alias { namespace: item.namespace, name, is_custom }.apply(&mut call);
                self.calls.push(Call { item_id, has_arguments: false });
                let delta = Delta { calls: vec![call], tokens: 1, ..Delta::default() };
                Chunk { frame: Frame::BlockStart, ..Chunk::of(delta) }
            }
            _ => Chunk::opaque(Frame::BlockStart),
        }
    }

    /// A server may send a call's arguments only with its end.
    fn end(&self, item: WireItem) -> Chunk {
        let is_bare = |call: &Call| !call.has_arguments && Some(&call.item_id) == item.id.as_ref();
        let unheard = self.calls.iter().rposition(is_bare).zip(item.arguments.or(item.input));
        let delta = unheard.map(|(call, text)| Delta::token(Channel::ToolArguments, call, text));
        Chunk { deltas: delta.into_iter().collect(), ..Chunk::frame(Frame::BlockEnd) }
    }

    fn finish(&self, raw: &RawValue) -> Chunk {
        let response: WireResponse = parse(raw).unwrap_or_default();

        let usage = response.usage();
        // Some servers put the text in this event alone.
        let has_text = || items::blocks_of(response.output).to_delta().has_text();
        let is_opaque = !self.has_output && has_text();
        let is_mute = !(self.has_output || is_opaque || response.has_reasoned());
        let silent = usage.filter(|_| is_mute).map_or(0, |usage| usage.completion_tokens);
        let deltas = vec![Delta::finished(response.finish().unwrap_or(Finish::Stop), silent)];
        Chunk { deltas, usage, frame: Frame::Last, is_opaque, ..Chunk::default() }
    }
}

fn parse<'a, T: Deserialize<'a>>(raw: &'a RawValue) -> Option<T> {
    serde_json::from_str(raw.get()).ok()
}

#[derive(Deserialize)]
struct WireEvent<'a> {
    #[serde(borrow, default, rename = "type")]
    kind: Cow<'a, str>,
    delta: Option<String>,
    #[serde(borrow, default)]
    item_id: Cow<'a, str>,
    #[serde(default)]
    content_index: usize,
    item: Option<WireItem>,
    #[serde(borrow)]
    part: Option<WirePart<'a>>,
    #[serde(borrow)]
    response: Option<&'a RawValue>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct WirePart<'a> {
    #[serde(borrow, default, rename = "type")]
    kind: Cow<'a, str>,
}

#[derive(Default, Deserialize)]
struct WireItem {
    #[serde(default, rename = "type")]
    kind: String,
    id: Option<String>,
    call_id: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    arguments: Option<String>,
    input: Option<String>,
}

#[derive(Default, Deserialize)]
struct WireResponse<'a> {
    id: String,
    status: Option<String>,
    #[serde(borrow)]
    output: Option<&'a RawValue>,
    usage: Option<WireUsage>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireUsage {
    input_tokens: u64,
    output_tokens: u64,
    output_tokens_details: Option<WireDetails>,
}

#[derive(Deserialize)]
struct WireDetails {
    reasoning_tokens: Option<u64>,
}

impl WireResponse<'_> {
    fn finish(&self) -> Option<Finish> {
        match self.status.as_deref() {
            Some("queued" | "in_progress") => None,
            Some("incomplete") => Some(Finish::Length),
            Some("failed" | "cancelled") => Some(Finish::Abort),
            _ => Some(Finish::Stop),
        }
    }

    fn usage(&self) -> Option<Usage> {
        self.usage.as_ref().map(|usage| Usage::new(usage.input_tokens, usage.output_tokens))
    }

    /// Reasoning that isn't shown explains tokens without text.
    fn has_reasoned(&self) -> bool {
        let details = self.usage.as_ref().and_then(|usage| usage.output_tokens_details.as_ref());
        details.and_then(|details| details.reasoning_tokens).is_some_and(|tokens| tokens > 0)
    }
}
