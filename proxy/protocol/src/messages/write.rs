//! A message as the client has it, and the events that take it further.

use http::StatusCode;
use plumbline_guard::Channel;
use plumbline_net::body::ApiError;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error_json;
use super::read::{self, Counts};
use crate::blocks::{self, Block, Blocks, Kind, Stage, set, take};
use crate::event::{CallDelta, Event, Finish, Frame, Payload, Usage, json_of};
use crate::format::{AnswerContext, Marker, Piece, Whole, Writer, write_named};
use crate::queue::{Passage, Queue};

pub struct Message {
    context: AnswerContext,
    /// Its `message_start`, which most streams never need to look at again.
    start: Option<Vec<u8>>,
    blocks: Blocks,
    queue: Queue,
    /// The fields that its ending sets: the `delta` of `message_delta`.
    ending: Value,
    usage: Value,
    marker: Option<Marker>,
    progress: Progress,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    /// The client has only had a backend's own events.
    Untouched,
    Rewritten,
    /// It has had its `message_delta`.
    Finished,
    Failed,
}

impl Message {
    pub fn new(context: AnswerContext) -> Self {
        Self {
            context,
            start: None,
            blocks: Blocks::default(),
            queue: Queue::default(),
            ending: Value::Null,
            usage: Value::Null,
            marker: None,
            progress: Progress::Untouched,
        }
    }

    /// The same, with all of a whole response.
    pub fn holding(mut self, body: Option<&[u8]>) -> Self {
        if let Some(mut message) = body.and_then(|body| serde_json::from_slice(body).ok()) {
            let content = serde_json::from_value(take(&mut message, "content"));
            self.blocks = read::blocks_of(content.unwrap_or_default());
            self.open_with(message);
        }
        self
    }

    fn open_with(&mut self, message: Value) {
        let mut start = Vec::new();
        write_named(&mut start, &json!({"type": "message_start", "message": message}));
        self.start = Some(start);
    }

    /// Its fields as they were at the start.
    fn head(&self) -> Value {
        take(&mut self.start.as_deref().map(json_of).unwrap_or_default(), "message")
    }

    fn open(&mut self, out: &mut Vec<u8>) {
        if self.start.is_none() {
            self.open_with(json!({
                "id": blocks::new_id("msg"),
                "type": "message",
                "role": "assistant",
                "content": [],
                "model": self.context.request.info.model,
                "stop_reason": null,
                "stop_sequence": null,
                "usage": {"input_tokens": 0, "output_tokens": 0},
            }));
            out.extend(self.start.iter().flatten());
        }
    }

    fn start_block(&mut self, out: &mut Vec<u8>, kind: Kind, call: Option<&CallDelta>) {
        self.end_blocks(out);
        let mut block = match call {
            Some(call) => {
                json!({"type": "tool_use", "id": blocks::call_id(call), "name": call.name, "input": {}})
            }
            None if kind == Kind::Reasoning => {
                json!({"type": "thinking", "thinking": "", "signature": ""})
            }
            None => json!({"type": "text", "text": ""}),
        };
        blocks::add_extras(&mut block, call);
        let index = self.blocks.list.len();
        write_named(
            out,
            &json!({"type": "content_block_start", "index": index, "content_block": block}),
        );
        self.blocks.start(kind, block, 0);
    }

    fn end_blocks(&mut self, out: &mut Vec<u8>) {
        for index in self.blocks.unended() {
            let block = &mut self.blocks.list[index];
            if block.kind == Kind::Reasoning && block.stage < Stage::TextEnded {
                write_delta(out, index, json!({"type": "signature_delta", "signature": ""}));
            }
            block.stage = Stage::Ended;
            write_named(out, &json!({"type": "content_block_stop", "index": index}));
        }
    }

    /// Whether it was cut short in a call's arguments, which a whole message has no way to show.
    fn ends_inside_call(&self) -> bool {
        let is_unfinished = |block: &Block| {
            is_broken_call(block) || (matches!(block.kind, Kind::Call(_)) && block.text.is_empty())
        };
        self.ending["stop_reason"] == "max_tokens"
            && self.blocks.list.last().is_some_and(is_unfinished)
    }

    fn finish(&mut self, piece: &Piece, finish: Finish) {
        let (theirs, stop) = (&piece.source["delta"]["stop_reason"], &piece.delta.stop_string);
        let reason = match finish {
            Finish::Abort => return,
            _ if theirs.is_string() => theirs.as_str().unwrap_or_default(),
            Finish::Length | Finish::Repetition => "max_tokens",
            Finish::Stop if self.blocks.has_calls() => "tool_use",
            Finish::Stop if stop.is_some() => "stop_sequence",
            Finish::Stop => "end_turn",
        };
        let stop = stop.as_ref().filter(|_| reason == "stop_sequence");
        self.ending = json!({"stop_reason": reason, "stop_sequence": stop});
        self.marker = piece.marker;
    }
}

impl Writer for Message {
    fn follow(&mut self, event: &Event) {
        let chunk = match &event.payload {
            Payload::Chunk(chunk) => chunk,
            Payload::Error { .. } => return self.progress = Progress::Failed,
            _ => return,
        };
        match chunk.frame {
            Frame::BlockStart => {
                let block = take(&mut event.to_json(), "content_block");
                self.blocks.start(read::kind_of(&block, &self.blocks), block, event.raw.len());
            }
            Frame::TextEnd => {
                let mut open =
                    self.blocks.list.iter_mut().filter(|block| block.stage < Stage::Ended);
                if let Some(block) = open.rfind(|block| block.kind == Kind::Reasoning) {
                    block.stage = Stage::TextEnded;
                    set(
                        &mut block.json,
                        "signature",
                        event.to_json()["delta"]["signature"].clone(),
                    );
                }
            }
            Frame::BlockEnd => {
                let index = event.to_json()["index"].as_u64().unwrap_or(0);
                if let Some(block) = self.blocks.list.get_mut(index as usize) {
                    block.stage = Stage::Ended;
                }
            }
            _ => {}
        }
        for delta in &chunk.deltas {
            self.blocks.record(delta);
            if delta.has_role && self.start.is_none() {
                self.start = Some(event.raw.to_vec());
            }
            if delta.finish.is_some() {
                self.progress = Progress::Finished;
            }
        }
    }

    fn id(&mut self) -> Option<String> {
        Whole::id(self)
    }

    fn write(&mut self, out: &mut Vec<u8>, piece: &Piece) {
        self.progress = Progress::Rewritten;
        self.open(out);
        self.queue.push(&mut self.blocks, piece);
        while let Some((place, Passage { kind, text, call, .. })) = self.queue.pop(&mut self.blocks)
        {
            let index = place.unwrap_or(self.blocks.list.len());
            if place.is_none() {
                self.start_block(out, kind, call.as_ref());
            }
            if text.is_empty() {
                continue;
            }
            self.blocks.add(index, &text);
            write_delta(out, index, text_delta(kind, &text));
        }
        if let Some(finish) = piece.delta.finish {
            self.finish(piece, finish);
        }
    }

    /// Claude Code gives up after ten minutes of nothing but pings.
    fn empty_event(&mut self, _: usize) -> Option<Vec<u8>> {
        let index = self.blocks.list.len().checked_sub(1)?;
        let Block { kind, stage, .. } = self.blocks.list[index];
        (kind != Kind::Other && stage < Stage::TextEnded).then(|| {
            let mut out = Vec::new();
            write_delta(&mut out, index, text_delta(kind, ""));
            out
        })
    }

    fn has_gaps(&self) -> bool {
        self.blocks.has_gaps()
    }

    fn needs_usage(&self) -> bool {
        self.progress == Progress::Rewritten
    }

    fn end(&mut self, out: &mut Vec<u8>, usage: Option<Usage>) {
        match self.progress {
            Progress::Failed => return,
            Progress::Finished => {}
            _ if self.ending.is_null() || self.blocks.has_gaps() => {
                let message = "no backend could finish the answer";
                let error = ApiError::new(StatusCode::BAD_GATEWAY, "backend_error", message);
                return self.fail(out, None, &error);
            }
            Progress::Untouched | Progress::Rewritten => {
                self.end_blocks(out);
                self.set_usage(usage.unwrap_or_default());
                let mut event =
                    json!({"type": "message_delta", "delta": self.ending, "usage": self.usage});
                if let Some(marker) = self.marker {
                    event["plumbline"] = marker.to_json();
                }
                write_named(out, &event);
            }
        }
        write_named(out, &json!({"type": "message_stop"}));
    }

    fn fail(&mut self, out: &mut Vec<u8>, theirs: Option<&[u8]>, ours: &ApiError) {
        self.progress = Progress::Failed;
        match theirs {
            Some(event) if event.starts_with(b"event:") => out.extend_from_slice(event),
            _ => write_named(out, &error_json(theirs, ours)),
        }
    }
}

impl Whole for Message {
    fn absorb(&mut self, event: &Event) {
        self.follow(event);
        // A block that we can't read is kept as it opened, but nothing can be added to it.
        if let Payload::Chunk(chunk) = &event.payload {
            self.blocks.note_gap(chunk.is_opaque && chunk.frame != Frame::BlockStart);
        }
        if event.deltas().iter().any(|delta| delta.finish.is_some()) {
            let mut json = event.to_json();
            (self.ending, self.usage) = (take(&mut json, "delta"), take(&mut json, "usage"));
        }
    }

    fn has_gaps(&self) -> bool {
        let has_broken_call = || {
            let kept = self.blocks.list.len() - usize::from(self.ends_inside_call());
            self.blocks.list[..kept].iter().any(is_broken_call)
        };
        self.blocks.has_gaps() || (!self.ending.is_null() && has_broken_call())
    }

    fn end_loop(&mut self, _: usize, channel: Channel, length: usize) -> (String, usize) {
        self.ending = json!({"stop_reason": "max_tokens", "stop_sequence": null});
        self.marker = Some(Marker::Ended);
        self.blocks.end_loop(channel, length)
    }

    fn go_on(&mut self, rest: &Piece) {
        self.write(&mut Vec::new(), rest);
    }

    fn set_usage(&mut self, usage: Usage) {
        // The client keeps the counts of cached tokens that it was given, and adds them to this.
        let cached = Counts::deserialize(&self.head()["usage"]).unwrap_or_default().cached();
        let input_tokens = usage.prompt_tokens.saturating_sub(cached);
        self.usage =
            json!({"input_tokens": input_tokens, "output_tokens": usage.completion_tokens});
    }

    fn id(&self) -> Option<String> {
        self.head()["id"].as_str().map(str::to_owned)
    }

    fn into_bytes(mut self: Box<Self>) -> Vec<u8> {
        self.open(&mut Vec::new());
        if self.ends_inside_call() {
            self.blocks.list.pop();
        }
        let mut message = self.head();
        let mut usage = take(&mut message, "usage");
        for (changes, fields) in [(&self.ending, &mut message), (&self.usage, &mut usage)] {
            for (name, value) in changes.as_object().into_iter().flatten() {
                set(fields, name, value.clone());
            }
        }
        set(&mut message, "usage", usage);
        set(&mut message, "content", self.blocks.list.into_iter().map(filled).collect::<Value>());
        if let Some(marker) = self.marker {
            set(&mut message, "plumbline", marker.to_json());
        }
        message.to_string().into_bytes()
    }
}

fn is_broken_call(block: &Block) -> bool {
    matches!(block.kind, Kind::Call(_)) && input_of(&block.text).is_none()
}

/// A call without arguments may have no text at all.
fn input_of(arguments: &str) -> Option<Value> {
    if arguments.trim().is_empty() { Some(json!({})) } else { serde_json::from_str(arguments).ok() }
}

fn filled(Block { kind, mut json, text, .. }: Block) -> Value {
    match kind {
        Kind::Text => set(&mut json, "text", text),
        Kind::Reasoning => set(&mut json, "thinking", text),
        Kind::Call(_) => set(&mut json, "input", input_of(&text)),
        Kind::Other => {}
    }
    json
}

fn text_delta(kind: Kind, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
        Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
        Kind::Text | Kind::Other => json!({"type": "text_delta", "text": text}),
    }
}

fn write_delta(out: &mut Vec<u8>, index: usize, delta: Value) {
    write_named(out, &json!({"type": "content_block_delta", "index": index, "delta": delta}));
}
