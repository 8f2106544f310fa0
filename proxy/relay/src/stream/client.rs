//! The client's side of a stream. It gets the backend's own bytes until a rescue, and after
//! one, events that its API's writer makes to match.

use std::sync::Arc;

use bytes::Bytes;
use plumbline_net::body::ApiError;
use plumbline_protocol::event::{Delta, Event, Finish, Frame, Payload, Usage};
use plumbline_protocol::format::{Marker, Piece, Writer};
use plumbline_request::exchange::Exchange;
use plumbline_request::fault::{Cause, Fault};
use serde_json::Value;

use crate::delivered::Delivered;
use crate::log::AnswerLog;
use crate::per_choice::PerChoice;

pub struct ClientStream {
    exchange: Arc<Exchange>,
    /// An event that is next to go out, as it came. Most go out alone, and so are never copied.
    first: Bytes,
    /// What is written after that, and not yet taken.
    bytes: Vec<u8>,
    rewriting: bool,
    rescued: Option<Cause>,
    writer: Box<dyn Writer>,
    choices: PerChoice<Delivered>,
    /// The client got data that we couldn't read.
    has_gaps: bool,
    is_done: bool,
}

impl ClientStream {
    pub fn new(exchange: &Arc<Exchange>) -> Self {
        Self {
            exchange: Arc::clone(exchange),
            first: Bytes::new(),
            bytes: Vec::new(),
            rewriting: false,
            rescued: None,
            writer: exchange.api.format().writer(exchange.answer_context()),
            choices: PerChoice::default(),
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

    pub fn delivered(&mut self, choice: usize) -> &mut Delivered {
        let delivered = self.choices.get_or_default(choice);
        delivered.has_gaps |= self.has_gaps;
        delivered
    }

    pub fn choices(&self) -> impl Iterator<Item = &Delivered> {
        self.choices.values()
    }

    pub fn start_rewriting(&mut self) {
        self.rewriting = true;
    }

    /// Sets the marker of the next finish.
    pub fn mark_rescued(&mut self, cause: Option<Cause>) {
        self.rescued = cause;
    }

    /// Keeps the connection open, but most clients don't take it for a sign of life.
    pub fn comment(&self) -> Bytes {
        Bytes::from_static(self.exchange.api.format().keep_alive().as_bytes())
    }

    /// An event that resets a client's idle timer, if one fits here.
    pub fn keep_alive(&mut self) -> Bytes {
        let open = self.choices.iter().find(|(_, choice)| !choice.is_finished && !self.is_done);
        let event = open.and_then(|(choice, _)| self.writer.empty_event(choice));
        event.map_or_else(|| self.comment(), Bytes::from)
    }

    pub fn completion_id(&mut self) -> Option<String> {
        self.writer.id()
    }

    /// Tells the log what the client has.
    pub fn tell(&mut self, log: &mut AnswerLog) {
        log.note_id(|| self.writer.id());
        log.note_delivered(|_| self.choices.get(0).map(Delivered::to_generated));
    }

    pub fn deliver(&mut self, event: Event) {
        self.has_gaps |= match &event.payload {
            Payload::Chunk(chunk) => chunk.is_opaque,
            payload => matches!(payload, Payload::Unreadable),
        };
        // It may come from the chat route, whose events this client can't read.
        let is_foreign = self.rewriting && self.exchange.request.original.is_some();
        match &event.payload {
            Payload::Chunk(chunk) if self.rewriting => {
                let source = event.to_json();
                let marker = self.rescued.map(|cause| Marker::Rescued(cause.name()));
                return chunk.deltas.iter().for_each(|delta| self.rewrite(delta, &source, marker));
            }
            Payload::Done if self.rewriting => return,
            Payload::Error { is_clients: true } if is_foreign => {
                return self.fail(Some(event.raw), &Fault::Error.to_api_error());
            }
            Payload::Error { .. } | Payload::Unreadable if is_foreign => return,
            Payload::Chunk(chunk) => {
                self.is_done |= chunk.frame == Frame::Last;
                let choices = self.exchange.request.info.choices;
                for delta in chunk.deltas.iter().filter(|delta| delta.choice < choices) {
                    self.delivered(delta.choice).record(delta);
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

    /// Closes a transcript with the `rest` that the client lacks of the `whole`.
    pub fn finish_with(&mut self, rest: String, whole: &Value, is_ended: bool) {
        let delta = Delta { content: rest, finish: Some(Finish::Stop), ..Delta::default() };
        let rescued = self.rescued.map(|cause| Marker::Rescued(cause.name()));
        self.rewrite(&delta, whole, if is_ended { Some(Marker::Ended) } else { rescued });
    }

    fn finish(&mut self, choice: usize, marker: Option<Marker>) {
        let delta = Delta { choice, finish: Some(Finish::Length), ..Delta::default() };
        self.rewrite(&delta, &Value::Null, marker);
    }

    fn rewrite(&mut self, delta: &Delta, source: &Value, marker: Option<Marker>) {
        if delta.choice >= self.exchange.request.info.choices || self.is_done {
            return;
        }
        let delivered = self.choices.get_or_default(delta.choice);
        let says_nothing = !delta.has_text()
            && delta.extras.is_empty()
            && delta.echo.is_empty()
            && delta.tokens == 0
            && delta.finish.is_none();
        if says_nothing && delivered.has_role {
            return;
        }
        let piece = Piece {
            delta,
            source,
            is_first: !delivered.has_role,
            reasoning_field: delivered.reasoning_field.unwrap_or(delta.reasoning_field),
            known_calls: &delivered.calls,
            marker: marker.filter(|_| delta.finish.is_some_and(|it| it != Finish::Abort)),
        };
        self.writer.write(&mut self.bytes, &piece);
        delivered.record(delta);
        delivered.has_role = true;
    }

    /// Whether a rescue has come to something that the client's API has no way to say.
    pub fn cannot_go_on(&self) -> bool {
        self.rewriting && !self.is_done && self.writer.has_gaps()
    }

    pub fn needs_usage(&self) -> bool {
        !self.is_done && self.writer.needs_usage()
    }

    pub fn fail(&mut self, backend_error: Option<Bytes>, ours: &ApiError) {
        // The backend's may be its last bytes, with no blank line.
        let backend_error = backend_error.map(|event| {
            match event.ends_with(b"\n\n") || event.ends_with(b"\n\r\n") {
                true => event,
                false => [event.trim_ascii_end(), b"\n\n"].concat().into(),
            }
        });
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

    /// Gives the response, if it is one that no backend has and that is to be stored.
    pub fn end(&mut self, usage: Option<Usage>) -> Option<Value> {
        if !std::mem::replace(&mut self.is_done, true) {
            self.writer.end(&mut self.bytes, usage);
        }
        self.writer.take_stored()
    }
}
