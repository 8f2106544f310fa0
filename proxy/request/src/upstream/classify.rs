//! Says what the bytes that have arrived amount to: an event, the end of the answer, or a fault.

use bytes::Bytes;
use plumbline_net::offload::is_large;
use plumbline_protocol::event::{Chunk, Delta, Event, Finish, Frame, Payload};
use plumbline_protocol::json;

use super::{Framing, MAX_RESPONSE_BYTES, Next, Upstream, blame, is_json, progress};
use crate::fault::Fault;

impl Upstream {
    pub(super) fn push(&mut self, piece: &Bytes) {
        match &mut self.framing {
            Framing::Events(splitter, _) => return splitter.push(piece),
            Framing::Whole(body, _) => body.push(piece),
            Framing::Audio if !piece.is_empty() => {
                let payload = Payload::Chunk(Chunk::opaque(Frame::None));
                let event = Event { raw: piece.clone(), payload };
                self.progress.note(&event);
                self.ahead.push_back(Next::Event(event));
            }
            Framing::Audio | Framing::Parsing(_) | Framing::Ended => {}
        }
        self.silence.note_progress();
    }

    pub(super) fn read(&mut self) -> Next {
        let closed = self.closed();
        match (&mut self.framing, closed) {
            _ if self.inquiry.is_some() => Next::Pending,
            (Framing::Events(splitter, reader), _) => match splitter.next_event() {
                Some(raw) => {
                    let event = Event::read(raw, &mut **reader);
                    self.classify(event)
                }
                None => self.read_past_events(),
            },
            (Framing::Ended, _) => Next::End,
            (Framing::Parsing(_), _) => Next::Pending,
            (Framing::Whole(body, _), _) if body.size() > MAX_RESPONSE_BYTES => {
                self.fail(Fault::Cut)
            }
            (_, None) => Next::Pending,
            (_, Some(Err(fault))) => self.fail(fault),
            (Framing::Audio, _)
                if !(self.progress.has_output() || self.exchange.request.info.may_be_empty) =>
            {
                self.fail(Fault::Cut)
            }
            (Framing::Audio | Framing::Whole(..), Some(Ok(()))) => self.read_whole(),
        }
    }

    /// What follows the last whole event of a stream.
    fn read_past_events(&mut self) -> Next {
        let closed = self.closed();
        let Framing::Events(splitter, reader) = &mut self.framing else { return Next::End };
        let end = match closed {
            Some(end) => end,
            None if splitter.overflows(self.exchange.generation.config.limits.event_size) => {
                self.exchange.metrics().refusals.count(["event_size"]);
                Err(Fault::Cut)
            }
            None => return Next::Pending,
        };
        // Some servers leave their last event without its blank line.
        let rest = splitter.take_rest();
        if end.is_ok() && !rest.is_empty() {
            let last = Event::read(rest, &mut **reader);
            let is_readable = !matches!(last.payload, Payload::Unreadable | Payload::Comment);
            if is_readable {
                self.progress.note(&last);
            }
            // Any other would spoil the event that a rescue writes next.
            let is_complete = self.progress.is_finished() || (is_readable && reader.may_end());
            if is_complete || matches!(last.payload, Payload::Done | Payload::Error { .. }) {
                return self.classify(last);
            }
            return self.fail(Fault::Cut);
        }
        match end {
            Ok(()) if reader.may_end() => {}
            _ if self.progress.is_finished() => {}
            Ok(()) | Err(Fault::Cut) if closed.is_some() => return self.inquire(None),
            Ok(()) => return self.fail(Fault::Cut),
            Err(fault) => return self.fail(fault),
        }
        self.framing = Framing::Ended;
        Next::End
    }

    fn classify(&mut self, event: Event) -> Next {
        match event.payload {
            _ if self.progress.is_finished() => {}
            Payload::Done => {
                let may_end =
                    matches!(&self.framing, Framing::Events(_, reader) if reader.may_end());
                if !(may_end || self.progress.may_be_done()) {
                    return self.fail(Fault::Cut);
                }
                self.progress.finish();
            }
            Payload::Error { .. }
                if !self.progress.has_output() && blame::says_busy(&event.raw) =>
            {
                self.error_event = Some(event.raw);
                return self.fail(Fault::Busy);
            }
            // Once the model has written, the request was good enough, whatever the code says.
            Payload::Error { .. } if !self.progress.has_output() => {
                return self.inquire(Some(event));
            }
            Payload::Error { .. } => {
                self.error_event = Some(event.raw);
                return self.fail(Fault::Error);
            }
            Payload::Chunk(_) | Payload::Comment | Payload::Unreadable => {
                self.progress.note(&event)
            }
        }
        if progress::has_output(&event) {
            self.silence.note_progress();
        }
        Next::Event(event)
    }

    fn read_whole(&mut self) -> Next {
        let Framing::Whole(body, mut reader) = std::mem::replace(&mut self.framing, Framing::Ended)
        else {
            return Next::End;
        };
        if is_large(body.size()) {
            self.framing =
                Framing::Parsing(tokio::task::spawn_blocking(move || body.read(&mut *reader)));
            return Next::Pending;
        }
        self.classify_body(body.read(&mut *reader))
    }

    pub(super) fn classify_body(&mut self, event: Event) -> Next {
        let may_be_empty = self.exchange.request.info.may_be_empty;
        let is_missing = event.raw.trim_ascii().is_empty() && !may_be_empty;
        // A transcript in plain text may begin with a brace.
        let is_plain = may_be_empty && !is_json(&self.head.headers);
        match event.payload {
            Payload::Unreadable if is_missing || (!is_plain && json::is_truncated(&event.raw)) => {
                self.fail(Fault::Cut)
            }
            // trtllm-serve answers a fatal error so.
            Payload::Unreadable if event.raw.trim_ascii() == b"null" && !is_plain => {
                self.fail(Fault::Error)
            }
            Payload::Error { .. } => self.classify(event),
            _ => Next::Event(event),
        }
    }

    pub(super) fn fail(&mut self, fault: Fault) -> Next {
        self.framing = Framing::Ended;
        Next::Fault(fault)
    }
}

/// The fault of a choice that its server finished without having answered.
pub fn finish_fault(delta: &Delta) -> Option<Fault> {
    match delta.finish? {
        Finish::Abort => Some(Fault::Aborted),
        Finish::Repetition => Some(Fault::EndedAsLoop),
        Finish::Stop | Finish::Length => None,
    }
}
