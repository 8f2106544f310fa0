//! A response as the client has it, and the events that take it further.

use std::borrow::Cow;

use http::StatusCode;
use plumbline_guard::Channel;
use plumbline_net::body::ApiError;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::items;
use super::output::Output;
use crate::blocks::{self, set, take};
use crate::chunks::unix_time;
use crate::event::{Event, Finish, Payload, Usage, json_of};
use crate::format::{AnswerContext, Marker, Piece, Whole, Writer, error_message, write_named};
use crate::{json, sse};

/// What a response repeats of its request.
const ECHOED: [&str; 11] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
];

pub struct Answer {
    context: AnswerContext,
    /// The event with its fields, which most streams never need to look at again.
    head: Option<Vec<u8>>,
    output: Output,
    /// Set once we, and no backend, have to write how it ended.
    ending: Option<Finish>,
    usage: Option<Usage>,
    marker: Option<Marker>,
    is_rewritten: bool,
    has_failed: bool,
    stored: Option<Value>,
}

impl Answer {
    pub fn new(context: AnswerContext) -> Self {
        Self {
            context,
            head: None,
            output: Output::default(),
            ending: None,
            usage: None,
            marker: None,
            is_rewritten: false,
            has_failed: false,
            stored: None,
        }
    }

    /// The same, with all of a whole response.
    pub fn holding(mut self, body: Option<&[u8]>) -> Self {
        if let Some(response) = body {
            self.hold(response);
        }
        self
    }

    /// Takes a response for its own. The items stay JSON text, since they may have logprobs.
    fn hold(&mut self, response: &[u8]) {
        let mut fields = json::fields(response).unwrap_or_default();
        let output = fields.extract_if(.., |(name, _)| name == "output").last().map(|it| it.1);
        self.output.blocks = items::blocks_of(output);
        self.output.blocks.note_gap(fields.is_empty());
        let items = output.and_then(|output| serde_json::from_str::<Vec<_>>(output.get()).ok());
        for (block, raw) in self.output.blocks.list.iter_mut().zip(items.unwrap_or_default()) {
            block.raw = Some(raw);
        }
        let parse = |(name, value): (String, &RawValue)| {
            (name, serde_json::from_str(value.get()).unwrap_or_default())
        };
        self.set_head(fields.into_iter().map(parse).collect::<Map<_, _>>().into());
    }

    fn set_head(&mut self, response: Value) {
        self.head = Some(format!("data: {}\n\n", json!({"response": response})).into_bytes());
    }

    fn head(&self) -> Value {
        self.head.as_deref().map(json_of).unwrap_or_default()
    }

    /// Makes ready for events of our own, opening the response if no backend has.
    fn take_over(&mut self, out: &mut Vec<u8>) {
        if std::mem::replace(&mut self.is_rewritten, true) {
            return;
        }
        if self.head.is_some() {
            let first = self.head()["sequence_number"].as_u64().unwrap_or(0);
            self.output.sequence = self.output.sequence.saturating_add(first);
            return;
        }
        let mut response = json!({
            "id": blocks::new_id("resp"),
            "object": "response",
            "created_at": unix_time(),
            "model": self.context.request.info.model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": true,
            "tool_choice": "auto",
            "tools": [],
        });
        let request = self.context.request.original_json();
        for name in ECHOED {
            if let Some(value) = request.and_then(|request| request.get(name)) {
                response[name] = value;
            }
        }
        for name in ["created", "in_progress"] {
            self.output.emit(out, name, json!({"response": response}));
        }
        self.set_head(response);
    }

    fn status(&self) -> &'static str {
        if self.ending == Some(Finish::Stop) { "completed" } else { "incomplete" }
    }

    /// The response with all of its output.
    fn to_json(&self) -> Value {
        let mut response = self.fields();
        let output =
            self.output.blocks.list.iter().map(|block| items::filled(block, self.status()));
        set(&mut response, "output", output.collect::<Value>());
        response
    }

    /// The response's fields as they now stand, but for its output.
    fn fields(&self) -> Value {
        let mut response = take(&mut self.head(), "response");
        if let Some(finish) = self.ending {
            let details = (finish != Finish::Stop).then(|| json!({"reason": "max_output_tokens"}));
            set(&mut response, "status", self.status());
            set(&mut response, "incomplete_details", details);
        }
        if let Some(usage) = self.usage {
            let usage = json!({
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.total_tokens,
            });
            set(&mut response, "usage", usage);
        }
        if let Some(marker) = self.marker {
            set(&mut response, "plumbline", marker.to_json());
        }
        response
    }
}

impl Writer for Answer {
    fn follow(&mut self, event: &Event) {
        self.has_failed |= matches!(event.payload, Payload::Error { .. });
        if self.head.is_none() && event.deltas().iter().any(|delta| delta.has_role) {
            self.head = Some(event.raw.to_vec());
        }
        self.output.follow(event);
    }

    fn id(&mut self) -> Option<String> {
        Whole::id(self)
    }

    fn write(&mut self, out: &mut Vec<u8>, piece: &Piece) {
        self.take_over(out);
        self.output.write(out, piece);
        if piece.delta.finish.is_some() {
            (self.ending, self.marker) = (piece.delta.finish, piece.marker);
        }
    }

    /// OpenAI's own. It has no number, since the events that follow it have theirs already.
    fn empty_event(&mut self, _: usize) -> Option<Vec<u8>> {
        self.head.as_ref()?;
        let mut out = Vec::new();
        write_named(&mut out, &json!({"type": "keepalive"}));
        Some(out)
    }

    fn has_gaps(&self) -> bool {
        self.output.blocks.has_gaps()
    }

    fn needs_usage(&self) -> bool {
        self.ending.is_some()
    }

    fn end(&mut self, out: &mut Vec<u8>, usage: Option<Usage>) {
        if self.has_failed {
            return;
        }
        if self.ending.is_none_or(|finish| finish == Finish::Abort) || self.output.blocks.has_gaps()
        {
            let message = "no backend could finish the answer";
            return self.fail(
                out,
                None,
                &ApiError::new(StatusCode::BAD_GATEWAY, "backend_error", message),
            );
        }
        self.output.end_all(out, self.status());
        self.usage = usage;
        let response = self.to_json();
        // Codex takes `response.completed` for success, whatever its status says.
        self.output.emit(out, self.status(), json!({"response": response}));
        self.stored = Some(response);
    }

    fn take_stored(&mut self) -> Option<Value> {
        self.stored.take()
    }

    fn fail(&mut self, out: &mut Vec<u8>, theirs: Option<&[u8]>, ours: &ApiError) {
        self.has_failed = true;
        if let Some(event) =
            theirs.filter(|event| !self.is_rewritten && event.starts_with(b"event:"))
        {
            return out.extend_from_slice(event);
        }
        self.take_over(out);
        let message = error_message(theirs, ours);
        // OpenAI's clients raise only on an event that has an `error` object.
        let event = json!({
            "type": "error",
            "code": ours.code,
            "message": message,
            "param": null,
            "error": {"type": "server_error", "code": ours.code, "message": message, "param": null},
            "sequence_number": self.output.next_number(),
        });
        write_named(out, &event);

        self.ending = None;
        let mut response = self.to_json();
        set(&mut response, "status", "failed");
        set(&mut response, "error", json!({"code": "server_error", "message": message}));
        self.output.emit(out, "failed", json!({"response": response}));
    }
}

impl Whole for Answer {
    fn absorb(&mut self, event: &Event) {
        if event.deltas().iter().any(|delta| delta.finish.is_some()) {
            let data = sse::data(&event.raw).unwrap_or_default();
            let mut fields = json::fields(&data).into_iter().flatten();
            let response = fields.find(|(name, _)| name == "response");
            self.hold(response.map_or("", |(_, response)| response.get()).as_bytes());
        } else {
            self.follow(event);
        }
    }

    fn has_gaps(&self) -> bool {
        self.output.blocks.has_gaps()
    }

    fn end_loop(&mut self, _: usize, channel: Channel, length: usize) -> (String, usize) {
        (self.ending, self.marker) = (Some(Finish::Length), Some(Marker::Ended));
        self.output.blocks.end_loop(channel, length)
    }

    fn go_on(&mut self, rest: &Piece) {
        self.write(&mut Vec::new(), rest);
    }

    fn set_usage(&mut self, usage: Usage) {
        self.usage = Some(usage);
    }

    fn id(&self) -> Option<String> {
        self.head()["response"]["id"].as_str().map(str::to_owned)
    }

    fn into_bytes(mut self: Box<Self>) -> Vec<u8> {
        #[derive(Serialize)]
        struct Response<'a> {
            #[serde(flatten)]
            fields: Value,
            output: Vec<Cow<'a, RawValue>>,
        }
        self.take_over(&mut Vec::new());
        let mut fields = self.fields();
        fields.as_object_mut().map(|fields| fields.shift_remove("output"));
        let output = self.output.blocks.list.iter().filter_map(|block| match &block.raw {
            Some(raw) => Some(Cow::Borrowed(&**raw)),
            None => to_raw_value(&items::filled(block, self.status())).ok().map(Cow::Owned),
        });
        let response = Response { fields, output: output.collect() };
        serde_json::to_vec(&response).unwrap_or_default()
    }
}
