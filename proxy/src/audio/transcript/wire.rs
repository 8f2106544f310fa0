//! The events of a streamed transcript: vLLM's, which are shaped as chat's, and OpenAI's.

use bytes::Bytes;
use plumbline_guard::Channel;
use serde_json::{Value, json};

use crate::api::{Chunk, Delta, Event, Finish, LOOP_STOP_REASON, Payload, Reader};
use crate::audio::event;
use crate::failover::Cause;
use crate::sse::Splitter;

const DELTA: &str = "transcript.text.delta";
const DONE: &str = "transcript.text.done";
const LAST_CHUNK: &[u8] = b"data: [DONE]\n\n";

pub struct Wire;

impl Reader for Wire {
    fn event(&mut self, data: &[u8]) -> Payload {
        let json: Value = serde_json::from_slice(data).unwrap_or_default();
        let choice = &json["choices"][0];
        let text = match json["type"].as_str() {
            _ if !json["error"].is_null() => return Payload::error(&json["error"]),
            Some(DONE) => return Payload::Done,
            Some(DELTA) => &json["delta"],
            _ if choice.is_object() => &choice["delta"]["content"],
            _ if json["choices"].is_array() => return Payload::Comment,
            _ => return Payload::Unreadable,
        };
        let mut delta = Delta::token(Channel::Content, 0, text.as_str().unwrap_or_default().into());
        delta.finish = choice["finish_reason"].as_str().and_then(Finish::from_reason);
        Payload::Chunk(Chunk::of(delta))
    }

    fn whole(&mut self, _: &[u8]) -> Payload {
        Payload::Unreadable
    }
}

/// What some events add up to.
#[derive(Default)]
pub struct Said {
    pub text: String,
    /// The first event with text, which later ones are modelled on.
    first: Option<Value>,
    usage: Value,
    /// Whether a stream that closed here would have been cut. vLLM finishes every 30 s of a
    /// recording, so a finish doesn't show that nothing follows.
    pub is_open: bool,
    /// It has events that we can't read, and so can't write again.
    pub has_gaps: bool,
}

impl Said {
    pub fn in_stream(body: &[u8]) -> Result<Self, Cause> {
        let (mut said, mut splitter) = (Self::default(), Splitter::default());
        splitter.push(body);
        splitter.push(b"\n\n");
        while let Some(raw) = splitter.next_event() {
            let event = Event::read(raw, &mut Wire);
            if matches!(event.payload, Payload::Error { .. }) {
                return Err(Cause::Error);
            }
            said.add(&event);
        }
        let is_foreign = said.has_gaps && said.text.is_empty();
        if said.is_open || is_foreign { Err(Cause::Cut) } else { Ok(said) }
    }

    pub fn add(&mut self, event: &Event) {
        self.model_on(event);
        for delta in event.deltas() {
            self.text.push_str(&delta.content);
            self.is_open = delta.finish.is_none();
        }
        self.is_open &= !matches!(event.payload, Payload::Done);
        self.has_gaps |= matches!(event.payload, Payload::Unreadable);
        if matches!(event.payload, Payload::Done | Payload::Comment)
            && let Some(usage) = event.to_json().get_mut("usage")
        {
            self.usage = usage.take();
        }
    }

    /// Takes the stream's shape and id from `event`, if it is the first that shows them.
    pub fn model_on(&mut self, event: &Event) {
        if self.first.is_none() && !event.deltas().is_empty() {
            self.first = Some(event.to_json());
        }
    }

    /// The events that add `rest` to these and close the stream. `whole` is the transcript as it
    /// should have been.
    pub fn close(&self, rest: &str, whole: &Self, is_ended: bool) -> Bytes {
        let first = self.first.as_ref().or(whole.first.as_ref());
        let mut events = Vec::new();
        let Some(first) = first.filter(|first| first["choices"].is_array()) else {
            events.extend((!rest.is_empty()).then(|| json!({"type": DELTA, "delta": rest})));
            let mut done = json!({"type": DONE, "text": whole.text});
            if whole.usage["type"].is_string() {
                done["usage"] = whole.usage.clone();
            }
            if is_ended {
                done["stop_reason"] = LOOP_STOP_REASON.into();
            }
            return events.iter().chain([&done]).flat_map(event).collect();
        };
        let chunk = |choices: Value| {
            let names = ["id", "object", "created", "model"].into_iter();
            let envelope = names.filter_map(|name| Some((name, first.get(name)?.clone())));
            envelope.chain([("choices", choices)]).collect::<Value>()
        };
        let (finish, why) =
            if is_ended { ("length", Some(LOOP_STOP_REASON)) } else { ("stop", None) };
        let last = json!({"delta": {"content": rest}, "finish_reason": finish, "stop_reason": why});
        events.push(chunk(json!([last])));
        if whole.usage["prompt_tokens"].is_number() {
            let mut usage = chunk(json!([]));
            usage["usage"] = whole.usage.clone();
            events.push(usage);
        }
        events.iter().flat_map(event).chain(LAST_CHUNK.iter().copied()).collect()
    }

    /// The events that close the stream with `error`.
    pub fn fail(&self, error: &[u8]) -> Bytes {
        let is_chunks = self.first.as_ref().is_some_and(|first| first["choices"].is_array());
        [error, if is_chunks { LAST_CHUNK } else { b"" }].concat().into()
    }
}
