//! The client's side of a stream. It gets the backend's own bytes until a rescue, and after
//! one, events that its API's writer makes to match.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;

use super::transcript::Transcript;
use crate::api::{Delta, Event, Finish, Frame, Marker, Payload, Piece, Usage, Writer};
use crate::body::ApiError;
use crate::exchange::Exchange;
use crate::failover::Cause;

pub struct Outbox {
    exchange: Arc<Exchange>,
    /// An event that is next to go out, as it came. Most go out alone, and so are never copied.
    first: Bytes,
    /// What is written after that, and not yet taken.
    bytes: Vec<u8>,
    rewriting: bool,
    rescued: Option<Cause>,
    writer: Box<dyn Writer>,
    transcripts: BTreeMap<usize, Transcript>,
    /// The client got data that we couldn't read.
    has_gaps: bool,
    is_done: bool,
}

impl Outbox {
    pub fn new(exchange: &Arc<Exchange>) -> Self {
        Self {
            exchange: Arc::clone(exchange),
            first: Bytes::new(),
            bytes: Vec::new(),
            rewriting: false,
            rescued: None,
            writer: exchange.api.format().writer(exchange),
            transcripts: BTreeMap::new(),
            has_gaps: false,
            is_done: false,
        }
    }

    pub fn take(&mut self) -> Option<Bytes> {
        let first = std::mem::take(&mut self.first);
        if self.bytes.is_empty() {
            return (!first.is_empty()).then_some(first);
        }
        let mut bytes = std::mem::take(&mut self.bytes);
        bytes.splice(..0, first);
        Some(bytes.into())
    }

    pub fn transcript(&mut self, choice: usize) -> &mut Transcript {
        let transcript = self.transcripts.entry(choice).or_default();
        transcript.has_gaps |= self.has_gaps;
        transcript
    }

    pub fn transcripts(&self) -> impl Iterator<Item = &Transcript> {
        self.transcripts.values()
    }

    pub fn start_rewriting(&mut self) {
        self.rewriting = true;
    }

    pub fn rescued(&mut self, cause: Cause) {
        self.rescued = Some(cause);
    }

    pub fn completion_id(&mut self) -> Option<String> {
        self.writer.id()
    }

    pub fn deliver(&mut self, event: Event) {
        self.has_gaps |= match &event.payload {
            Payload::Chunk(chunk) => chunk.is_opaque,
            payload => matches!(payload, Payload::Unreadable),
        };
        // It may come from the chat route, whose events this client can't read.
        let is_foreign = self.rewriting && self.exchange.original.is_some();
        match &event.payload {
            Payload::Chunk(chunk) if self.rewriting => {
                let source = event.to_json();
                let marker = self.rescued.map(|cause| Marker::Rescued(cause.name()));
                return chunk.deltas.iter().for_each(|delta| self.rewrite(delta, &source, marker));
            }
            Payload::Done if self.rewriting => return,
            Payload::Error { is_clients: true } if is_foreign => {
                return self.fail(Some(event.raw), &Cause::Error.to_api_error());
            }
            Payload::Error { .. } | Payload::Unreadable if is_foreign => return,
            Payload::Chunk(chunk) => {
                self.is_done |= chunk.frame == Frame::Last;
                let choices = self.exchange.asked.choices;
                for delta in chunk.deltas.iter().filter(|delta| delta.choice < choices) {
                    self.transcript(delta.choice).record(delta);
                }
            }
            Payload::Done => self.is_done = true,
            Payload::Error { .. } | Payload::Unreadable | Payload::Comment => {}
        }
        self.writer.follow(&event);
        if self.first.is_empty() && self.bytes.is_empty() {
            self.first = event.raw;
        } else {
            self.bytes.extend_from_slice(&event.raw);
        }
    }

    pub fn finish_as_loop(&mut self, choice: usize) {
        self.finish(choice, Marker::Ended.into());
    }

    pub fn finish_at_length(&mut self, choice: usize) {
        self.finish(choice, self.rescued.map(|cause| Marker::Rescued(cause.name())));
    }

    fn finish(&mut self, choice: usize, marker: Option<Marker>) {
        let delta = Delta { choice, finish: Some(Finish::Length), ..Delta::default() };
        self.rewrite(&delta, &Value::Null, marker);
    }

    fn rewrite(&mut self, delta: &Delta, source: &Value, marker: Option<Marker>) {
        if delta.choice >= self.exchange.asked.choices || self.is_done {
            return;
        }
        let transcript = self.transcripts.entry(delta.choice).or_default();
        let says_nothing = !delta.has_text()
            && delta.echo.is_empty()
            && delta.tokens == 0
            && delta.finish.is_none();
        if says_nothing && transcript.has_role {
            return;
        }
        let piece = Piece {
            delta,
            source,
            is_first: !transcript.has_role,
            reasoning_field: transcript.reasoning_field.unwrap_or(delta.reasoning_field),
            known_calls: &transcript.calls,
            marker: marker.filter(|_| delta.finish.is_some()),
        };
        self.writer.write(&mut self.bytes, &piece);
        transcript.record(delta);
        transcript.has_role = true;
    }

    pub fn needs_usage(&self) -> bool {
        !self.is_done && self.writer.needs_usage()
    }

    pub fn fail(&mut self, backend_error: Option<Bytes>, ours: &ApiError) {
        if !std::mem::replace(&mut self.is_done, true) {
            self.writer.fail(&mut self.bytes, backend_error.as_deref(), ours);
        }
    }

    /// The backend closed a complete stream. If that was untouched, nothing may be added to it.
    pub fn end_as_it_came(&mut self) {
        self.is_done |= !self.rewriting;
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn end(&mut self, usage: Option<Usage>) {
        if !std::mem::replace(&mut self.is_done, true) {
            self.writer.end(&mut self.bytes, usage);
        }
    }
}
