//! The client's side of a stream. It gets the backend's own bytes until a rescue, and after
//! one, chunks written to match: one id, one role, one finish, one `[DONE]`.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Value, json};

use super::transcript::Transcript;
use crate::body::ApiError;
use crate::chat::{Delta, Envelope, Event, Finish, Payload, Usage};
use crate::exchange::Exchange;
use crate::failover::Cause;

pub struct Outbox {
    exchange: Arc<Exchange>,
    /// Written and not yet taken.
    bytes: Vec<u8>,
    rewriting: bool,
    rescued: Option<Cause>,
    /// The source of the [`Envelope`], which most streams never need.
    first_chunk: Option<Vec<u8>>,
    envelope: Option<Envelope>,
    transcripts: BTreeMap<usize, Transcript>,
    /// The client got data that we couldn't read.
    has_gaps: bool,
    has_usage: bool,
    is_done: bool,
}

impl Outbox {
    pub fn new(exchange: Arc<Exchange>) -> Self {
        Self {
            exchange,
            bytes: Vec::new(),
            rewriting: false,
            rescued: None,
            first_chunk: None,
            envelope: None,
            transcripts: BTreeMap::new(),
            has_gaps: false,
            has_usage: false,
            is_done: false,
        }
    }

    pub fn take(&mut self) -> Option<Bytes> {
        (!self.bytes.is_empty()).then(|| std::mem::take(&mut self.bytes).into())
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
        self.first_chunk.as_ref()?;
        self.envelope().id().map(str::to_owned)
    }

    pub fn deliver(&mut self, event: Event) {
        if self.first_chunk.is_none() && !event.deltas().is_empty() {
            self.first_chunk = Some(event.raw.to_vec());
        }
        match &event.payload {
            Payload::Chunk(chunk) if self.rewriting => {
                let source = event.to_json();
                return chunk.deltas.iter().for_each(|delta| self.rewrite(delta, &source, false));
            }
            Payload::Done if self.rewriting => return,
            Payload::Chunk(chunk) => {
                self.has_usage |= chunk.usage.is_some() && chunk.deltas.is_empty();
                let choices = self.exchange.asked.choices;
                for delta in chunk.deltas.iter().filter(|delta| delta.choice < choices) {
                    self.transcript(delta.choice).record(delta);
                }
            }
            Payload::Done => self.is_done = true,
            Payload::Unreadable => self.has_gaps = true,
            Payload::Error { .. } | Payload::Comment => {}
        }
        self.bytes.extend_from_slice(&event.raw);
    }

    pub fn finish_as_loop(&mut self, choice: usize) {
        self.rewrite(
            &Delta { choice, finish: Some(Finish::Length), ..Delta::default() },
            &Value::Null,
            true,
        );
    }

    pub fn finish_at_length(&mut self, choice: usize) {
        let delta = Delta { choice, finish: Some(Finish::Length), ..Delta::default() };
        self.rewrite(&delta, &json!({"choices": [{"finish_reason": "length"}]}), false);
    }

    fn rewrite(&mut self, delta: &Delta, source: &Value, as_loop: bool) {
        if delta.choice >= self.exchange.asked.choices {
            return;
        }
        let transcript = self.transcript(delta.choice);
        let says_nothing = !delta.has_text() && delta.tokens == 0 && delta.finish.is_none();
        if says_nothing && transcript.has_role {
            return;
        }
        let field = transcript.reasoning_field.unwrap_or(delta.reasoning_field);
        let is_known = |index| transcript.calls.iter().any(|call| call.index == index);
        let mut choice = delta.to_choice(source, !transcript.has_role, field, is_known);
        transcript.record(delta);
        transcript.has_role = true;
        if as_loop {
            Delta::mark_loop(&mut choice);
        }
        let mut chunk = self.envelope().chunk(choice);
        if let Some(cause) = self.rescued.filter(|_| delta.finish.is_some() && !as_loop) {
            chunk.insert("plumbline".into(), json!({"rescued": cause.name()}));
        }
        self.write(chunk);
    }

    pub fn lacks_usage(&self) -> bool {
        !self.has_usage && !self.is_done
    }

    pub fn usage(&mut self, usage: Usage) {
        let chunk = self.envelope().usage_chunk(usage);
        self.write(chunk);
    }

    pub fn fail(&mut self, backend_error: Option<Bytes>, ours: &ApiError) {
        match backend_error.filter(|event| event.starts_with(b"data:")) {
            Some(event) => self.bytes.extend_from_slice(&event),
            None => self.write(ours.to_json()),
        }
        self.done();
    }

    /// The backend closed a complete stream. If that was untouched, nothing may be added to it.
    pub fn end_as_it_came(&mut self) {
        self.is_done |= !self.rewriting;
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn done(&mut self) {
        if !std::mem::replace(&mut self.is_done, true) {
            self.bytes.extend_from_slice(b"data: [DONE]\n\n");
        }
    }

    fn envelope(&mut self) -> &Envelope {
        let Self { exchange, first_chunk, envelope, .. } = self;
        envelope.get_or_insert_with(|| {
            Envelope::new(first_chunk.as_deref(), &exchange.id, &exchange.asked.model)
        })
    }

    fn write(&mut self, json: impl Into<Value>) {
        self.bytes.extend(format!("data: {}\n\n", json.into()).bytes());
    }
}
