//! The events of a streamed transcript: vLLM's, which are shaped as chat's, and OpenAI's.

use bytes::Bytes;
use plumbline_guard::Channel;
use plumbline_net::body::ApiError;
use serde_json::{Map, Value, json};

use super::text;
use crate::event::{Chunk, Delta, Event, Finish, Frame, LOOP_STOP_REASON, Payload, Reader, Usage};
use crate::format::{Marker, Piece, Whole, Writer};
use crate::sse;

const DELTA: &str = "transcript.text.delta";
const DONE: &str = "transcript.text.done";
const LAST_CHUNK: &[u8] = b"data: [DONE]\n\n";
/// What the chunks of one stream have in common.
const ENVELOPE: [&str; 4] = ["id", "object", "created", "model"];
/// A week of talk. A writer keeps no more, and a longer transcript can't move.
const MAX_FOLLOWED_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct TranscriptReader {
    /// The latest text had a finish. But vLLM finishes every 30 s of a recording, so more may follow.
    may_end: bool,
}

impl Reader for TranscriptReader {
    fn event(&mut self, data: &[u8]) -> Payload {
        let json: Value = serde_json::from_slice(data).unwrap_or_default();
        let choice = &json["choices"][0];
        let text = match json["type"].as_str() {
            _ if !json["error"].is_null() => return Payload::error(&json["error"]),
            Some(DONE) => {
                let finish =
                    Chunk::of(Delta { ends_window: true, ..Delta::finished(Finish::Stop, 0) });
                return Payload::Chunk(Chunk { frame: Frame::Last, ..finish });
            }
            Some(DELTA) => &json["delta"],
            _ if choice.is_object() => &choice["delta"]["content"],
            _ if json["choices"].is_array() => return Payload::Chunk(Chunk::default()),
            _ => {
                // Events of a kind that we don't know may have ended it.
                self.may_end = true;
                return Payload::Unreadable;
            }
        };
        let finish = choice["finish_reason"].as_str().and_then(Finish::from_reason);
        self.may_end = finish.is_some();
        let mut delta = Delta::token(Channel::Content, 0, text.as_str().unwrap_or_default().into());
        delta.ends_window = finish.is_some();
        delta.finish = finish.filter(|&finish| finish == Finish::Abort);
        Payload::Chunk(Chunk::of(delta))
    }

    fn whole(&mut self, body: &[u8]) -> Payload {
        match text::words(body) {
            content if content.is_empty() => Payload::error_or_unreadable(body),
            content => {
                Payload::Chunk(Chunk::of(Delta { content, ends_window: true, ..Delta::default() }))
            }
        }
    }

    fn may_end(&self) -> bool {
        self.may_end
    }
}

/// What some events add up to, or a transcript that wasn't streamed.
pub struct Transcript {
    body: Option<Bytes>,
    text: String,
    /// The fields that its events share, if they are shaped as chat's. `None` before any text.
    envelope: Option<Map<String, Value>>,
    usage: Value,
    is_ended: bool,
}

impl Transcript {
    pub fn new(body: Option<Bytes>) -> Self {
        Self { body, text: String::new(), envelope: None, usage: Value::Null, is_ended: false }
    }

    fn is_chunks(&self) -> bool {
        self.envelope.as_ref().is_some_and(|envelope| envelope.contains_key("choices"))
    }

    fn chunk(&self, choices: Value) -> Value {
        let mut chunk = Value::Object(self.envelope.clone().unwrap_or_default());
        chunk["choices"] = choices;
        chunk
    }
}

fn envelope_of(event: &Value) -> Map<String, Value> {
    if !event["choices"].is_array() {
        return Map::new();
    }
    let fields =
        ENVELOPE.into_iter().filter_map(|name| Some((name.to_owned(), event.get(name)?.clone())));
    fields.chain([("choices".to_owned(), json!([]))]).collect()
}

impl Writer for Transcript {
    fn follow(&mut self, event: &Event) {
        if self.text.len() <= MAX_FOLLOWED_BYTES {
            self.absorb(event);
        }
    }

    fn id(&mut self) -> Option<String> {
        None
    }

    /// Writes all that the client lacks, and closes the stream. The piece's source is the transcript
    /// as it should have been, from [`Whole::into_bytes`], or null if nothing is added.
    fn write(&mut self, out: &mut Vec<u8>, Piece { delta, source, marker, .. }: &Piece) {
        self.envelope.get_or_insert_with(|| envelope_of(source));

        let (rest, usage) = (&delta.content, source.get("usage").unwrap_or(&self.usage));
        let stop_reason = (*marker == Some(Marker::Ended)).then_some(LOOP_STOP_REASON);
        let mut events = Vec::new();
        if self.is_chunks() {
            let finish = if stop_reason.is_some() { "length" } else { "stop" };
            let last = json!({"delta": {"content": rest}, "finish_reason": finish, "stop_reason": stop_reason});
            events.push(self.chunk(json!([last])));
            if usage["prompt_tokens"].is_number() {
                let mut counts = self.chunk(json!([]));
                counts["usage"] = usage.clone();
                events.push(counts);
            }
        } else {
            events.extend((!rest.is_empty()).then(|| json!({"type": DELTA, "delta": rest})));
            let mut done =
                json!({"type": DONE, "text": source["text"].as_str().unwrap_or(&self.text)});
            if usage["type"].is_string() {
                done["usage"] = usage.clone();
            }
            if let Some(reason) = stop_reason {
                done["stop_reason"] = reason.into();
            }
            events.push(done);
        }
        if let (Some(marker @ Marker::Rescued(_)), Some(finishing)) =
            (marker, events.iter_mut().find(|event| event["type"] != DELTA))
        {
            finishing["plumbline"] = marker.to_json();
        }
        out.extend(events.iter().flat_map(sse::event));
    }

    fn needs_usage(&self) -> bool {
        false
    }

    fn end(&mut self, out: &mut Vec<u8>, _: Option<Usage>) {
        if self.is_chunks() {
            out.extend_from_slice(LAST_CHUNK);
        }
    }

    fn fail(&mut self, out: &mut Vec<u8>, theirs: Option<&[u8]>, ours: &ApiError) {
        out.extend_from_slice(theirs.unwrap_or(&sse::event(&ours.to_json())));
        self.end(out, None);
    }
}

impl Whole for Transcript {
    fn absorb(&mut self, event: &Event) {
        let Payload::Chunk(chunk) = &event.payload else { return };
        if self.envelope.is_none() && !chunk.deltas.is_empty() {
            self.envelope = Some(envelope_of(&event.to_json()));
        }
        self.text.extend(chunk.deltas.iter().map(|delta| &*delta.content));
        if (chunk.deltas.is_empty() || chunk.frame == Frame::Last)
            && let Some(usage) = event.to_json().get_mut("usage")
        {
            self.usage = usage.take();
        }
    }

    fn end_loop(&mut self, _: usize, _: Channel, length: usize) -> (String, usize) {
        self.is_ended = true;
        self.body = self.body.as_ref().map(|body| text::cut(body, length));
        self.text = self.text.chars().take(length).collect();
        Default::default()
    }

    fn set_usage(&mut self, _: Usage) {}

    fn id(&self) -> Option<String> {
        None
    }

    fn into_bytes(self: Box<Self>) -> Vec<u8> {
        if let Some(body) = self.body {
            return body.into();
        }
        let mut json = Value::Object(self.envelope.unwrap_or_default());
        (json["text"], json["usage"]) = (self.text.into(), self.usage);
        if self.is_ended {
            json["stop_reason"] = LOOP_STOP_REASON.into();
        }
        json.to_string().into_bytes()
    }
}
