//! Lets a response's audio through up to a limit, whether it is the body itself or comes as
//! base64 in events.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::HeaderMap;
use plumbline_net::headers;
use serde_json::{Value, json};

use super::DONE;
use crate::event::LOOP_STOP_REASON;
use crate::meter::{Meter, Pcm};
use crate::sse::{self, Splitter, event};

pub struct SpeechLimiter {
    meter: Meter,
    /// `None` if the body is the audio.
    events: Option<Splitter>,
    /// A larger event isn't collected.
    event_size: u64,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Measuring,
    /// The duration can't be known, so everything passes.
    Lost,
    /// The limit is reached, and nothing more passes.
    Overrun,
    /// The backend's last event has come, and everything passes.
    Done,
    /// The same, for an error event.
    Failed,
}

impl SpeechLimiter {
    pub fn new(limit: f64, headers: &HeaderMap, pcm_was_asked_for: bool, event_size: u64) -> Self {
        Self {
            meter: Meter::new(limit, Pcm::declared(headers, pcm_was_asked_for)),
            events: headers::is_event_stream(headers).then(Splitter::default),
            event_size,
            state: State::Measuring,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn seconds(&self) -> f64 {
        self.meter.seconds()
    }

    /// What may go out now that `piece` has arrived. An event goes out only when it is whole.
    pub fn pass(&mut self, piece: Bytes) -> Bytes {
        match (self.state, &mut self.events) {
            (State::Overrun, _) => Bytes::new(),
            (State::Lost | State::Done | State::Failed, _) => piece,
            (State::Measuring, None) => piece.slice(..self.measure(&piece)),
            (State::Measuring, Some(events)) => {
                events.push(&piece);
                self.pass_events()
            }
        }
    }

    /// What is left at the body's end: a last event that the server left open.
    pub fn rest(&mut self) -> Bytes {
        self.events.as_mut().map(Splitter::take_rest).unwrap_or_default()
    }

    /// See [`Meter::repair_header`].
    pub fn repair_header(&self, body: &mut [u8]) {
        if self.events.is_none() {
            self.meter.repair_header(body);
        }
    }

    fn pass_events(&mut self) -> Bytes {
        let mut out = Vec::new();
        while self.state == State::Measuring {
            let Some(events) = &mut self.events else { break };
            match events.next_event() {
                Some(raw) => out.extend(self.pass_event(raw)),
                None if events.overflows(self.event_size) => self.state = State::Lost,
                None => return out.into(),
            }
        }
        let rest = self.rest();
        out.extend(match self.state {
            State::Overrun => event(&json!({"type": DONE, "stop_reason": LOOP_STOP_REASON})),
            _ => rest,
        });
        out.into()
    }

    fn pass_event(&mut self, raw: Bytes) -> Bytes {
        let data = sse::data(&raw).unwrap_or_default();
        let mut json: Value = serde_json::from_slice(&data).unwrap_or_default();
        if !json["error"].is_null() {
            self.state = State::Failed;
        } else if json["type"] == DONE {
            self.state = State::Done;
        }
        let Some(encoded) = json["audio"].as_str() else { return raw };
        let Ok(audio) = BASE64_STANDARD.decode(encoded) else {
            self.state = State::Lost;
            return raw;
        };
        let within = self.measure(&audio);
        if within == audio.len() {
            return raw;
        }
        json["audio"] = BASE64_STANDARD.encode(&audio[..within]).into();
        event(&json)
    }

    /// How many bytes of `audio` are within the limit.
    fn measure(&mut self, audio: &[u8]) -> usize {
        let cut = self.meter.read(audio);
        if cut.is_some() {
            self.state = State::Overrun;
        } else if self.meter.is_lost() {
            self.state = State::Lost;
        }
        cut.unwrap_or(audio.len())
    }
}
