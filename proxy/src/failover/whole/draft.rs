//! One backend's try at a whole answer, as far as it has been read.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use plumbline_guard::Level;
use serde_json::Value;
use tokio::time::Instant;

use super::MAX_RESPONSE_BYTES;
use super::reading::Reading;
use crate::backend::{self, Lease, Received};
use crate::body::{self, Response};
use crate::chat::{Completion, Finish, Payload, Silence, Usage};
use crate::exchange::Exchange;
use crate::failover::events::{End, Events, Next};
use crate::failover::ledger::{Ledger, Outcome};
use crate::failover::lookout::Loop;
use crate::failover::open::Opened;
use crate::failover::{Cause, usage};
use crate::headers;

pub struct Draft {
    pub lease: Lease,
    head: Parts,
    sent_at: Instant,
    source: Source,
    reading: Reading,
}

enum Source {
    Unread(Received),
    /// As the backend sent it.
    Whole(Bytes),
    /// Being put together from a stream, so that it can be dropped early.
    Stream {
        events: Events,
        so_far: Completion,
        bytes: usize,
    },
    Assembled(Completion),
    Broken(Cause),
}

pub enum Verdict {
    Sound,
    /// The backend put a 4xx into the stream that we had asked for.
    Refused,
    Loops(Level),
    Broken(Cause),
}

impl Draft {
    pub fn new(exchange: &Exchange, opened: Opened, assembles: bool, part: usize) -> Self {
        let Opened { lease, response, sent_at } = opened;
        let (mut head, body) = response.into_parts();
        headers::remove_hop_by_hop(&mut head.headers);
        let source = if assembles && headers::is_event_stream(&head.headers) {
            let events = Events::new(body, sent_at, &exchange.plan.guard);
            Source::Stream { events, so_far: Completion::default(), bytes: 0 }
        } else {
            Source::Unread(body)
        };
        let reading = Reading::new(exchange, part);
        Self { lease, head, sent_at, source, reading }
    }

    /// Reads on to the end, or until an alarm reaches `stop_at`.
    pub async fn read(&mut self, ledger: &mut Ledger, stop_at: Option<Level>) -> Verdict {
        loop {
            let level = self.reading.level();
            if let Some(level) =
                level.filter(|&level| stop_at.is_some_and(|stop_at| level >= stop_at))
            {
                return Verdict::Loops(level);
            }
            let source = std::mem::replace(&mut self.source, Source::Broken(Cause::Cut));
            self.source = match source {
                Source::Unread(body) => self.read_whole(ledger, body).await,
                Source::Stream { events, so_far, bytes } => {
                    self.read_event(ledger, events, so_far, bytes).await
                }
                Source::Broken(cause) => {
                    self.source = source;
                    ledger.backend_failed(&self.lease, cause);
                    return Verdict::Broken(cause);
                }
                Source::Whole(_) | Source::Assembled(_) => {
                    self.source = source;
                    if !self.head.status.is_success() {
                        return Verdict::Refused;
                    }
                    if self.reading.gave_up != Some(Finish::Abort) {
                        return Verdict::Sound;
                    }
                    ledger.backend_failed(&self.lease, Cause::Error);
                    return Verdict::Broken(Cause::Error);
                }
            };
        }
    }

    async fn read_whole(&mut self, ledger: &mut Ledger, body: Received) -> Source {
        let Ok(bytes) = backend::read_all(body, MAX_RESPONSE_BYTES).await else {
            return Source::Broken(Cause::Cut);
        };
        if let Payload::Chunk(mut chunk) = Payload::parse(&bytes) {
            // Without a stream, only the count shows how many tokens had no text.
            let each = chunk.usage.map_or(0, |usage| usage.completion_tokens)
                / chunk.deltas.len().max(1) as u64;
            for delta in &mut chunk.deltas {
                delta.tokens = each;
                if !delta.has_text() && delta.silence == Silence::None && delta.names_text {
                    delta.silence = Silence::EmptyText;
                }
            }
            self.reading.read(ledger, &self.lease, &chunk);
        }
        Source::Whole(bytes)
    }

    async fn read_event(
        &mut self,
        ledger: &mut Ledger,
        mut events: Events,
        mut so_far: Completion,
        mut bytes: usize,
    ) -> Source {
        match events.next() {
            Next::Pending => events.wait(None).await,
            Next::Event(event) => match &event.payload {
                Payload::Chunk(chunk) => {
                    self.reading.read(ledger, &self.lease, chunk);
                    so_far.absorb(event.to_json());
                    bytes += event.raw.len();
                }
                Payload::Comment => {}
                Payload::Done => return Source::Assembled(so_far),
                Payload::Error { is_clients: true } => {
                    let error = event.to_json();
                    let code =
                        error["error"]["code"].as_u64().and_then(|code| code.try_into().ok());
                    let status = code.and_then(|code| StatusCode::from_u16(code).ok());
                    self.head.status = status.unwrap_or(StatusCode::BAD_REQUEST);
                    self.head.headers.remove(CONTENT_LENGTH);
                    self.head.headers.insert(CONTENT_TYPE, body::JSON);
                    self.reading.loops.clear();
                    return Source::Whole(error.to_string().into());
                }
                Payload::Error { .. } | Payload::Unreadable => return Source::Broken(Cause::Error),
            },
            Next::End(_) if self.reading.unfinished.is_empty() => return Source::Assembled(so_far),
            Next::End(End::Closed) => return Source::Broken(Cause::Cut),
            Next::End(End::Broken(cause)) => return Source::Broken(cause),
        }
        if bytes > MAX_RESPONSE_BYTES {
            Source::Broken(Cause::Cut)
        } else {
            Source::Stream { events, so_far, bytes }
        }
    }

    pub fn is_complete(&self) -> bool {
        matches!(self.source, Source::Whole(_) | Source::Assembled(_))
    }

    pub fn elapsed(&self) -> Duration {
        self.sent_at.elapsed()
    }

    pub fn id(&self) -> Option<String> {
        match &self.source {
            Source::Whole(bytes) => {
                Some(serde_json::from_slice::<Value>(bytes).ok()?["id"].as_str()?.to_owned())
            }
            Source::Assembled(completion) => completion.id().map(str::to_owned),
            _ => None,
        }
    }

    pub fn discard(self, ledger: &Ledger) {
        ledger.discarded(&self.lease, self.reading.tokens.values().sum());
    }

    /// Sends the answer as it is.
    pub fn deliver(self, ledger: &mut Ledger) -> Response {
        let outcome =
            if self.head.status.is_success() { Outcome::Complete } else { Outcome::Refused };
        ledger.conclude(outcome, self.reading.usage.map(|usage| usage.prompt_tokens));
        match self.source {
            Source::Whole(bytes) => Response::from_parts(self.head, body::full(bytes)),
            source => respond(self.head, source.into_completion()),
        }
    }

    /// Tells the client that it broke. An answer that the server itself marked as aborted says so.
    pub fn fail(self, ledger: &mut Ledger, cause: Cause) -> Response {
        ledger.conclude(Outcome::Failed, None);
        if self.is_complete() { self.deliver(ledger) } else { cause.to_api_error().into_response() }
    }

    /// Sends the answer up to where each certain loop began.
    pub async fn end(mut self, ledger: &mut Ledger) -> Response {
        // The other choices deserve their endings.
        while self.reading.unfinished.iter().any(|choice| !self.reading.is_certain(*choice)) {
            match std::mem::replace(&mut self.source, Source::Broken(Cause::Cut)) {
                Source::Stream { events, so_far, bytes } => {
                    self.source = self.read_event(ledger, events, so_far, bytes).await;
                }
                Source::Broken(cause) => return self.fail(ledger, cause),
                complete => {
                    self.source = complete;
                    break;
                }
            }
        }
        let prompt_tokens = self.reading.usage.map(|usage| usage.prompt_tokens);
        ledger.conclude(Outcome::Ended, prompt_tokens);
        let certain: Vec<Loop> = self
            .reading
            .loops
            .values()
            .filter(|found| found.level == Level::Certain)
            .copied()
            .collect();
        if certain.is_empty() && self.is_complete() {
            // vLLM's own detector ended it, at the client's request.
            return self.deliver(ledger);
        }

        let Self { lease, head, source, mut reading, .. } = self;
        let exchange = &ledger.exchange;
        let mut completion = source.into_completion();
        for found in certain {
            let (kept, whole) = completion.end_loop(found.choice, found.channel, found.onset);
            let read = reading.tokens.entry(found.choice).or_default();
            let in_proportion = read.saturating_mul(kept.len() as u64) / whole.max(1) as u64;
            let delivered =
                usage::tokens_in(exchange, &lease, &kept).await.unwrap_or(in_proportion);
            ledger.discarded(&lease, read.saturating_sub(delivered));
            *read = delivered;
        }
        let prompt_tokens = match prompt_tokens {
            Some(tokens) => tokens,
            None => usage::prompt_tokens(exchange, &lease).await.unwrap_or(0),
        };
        completion.set_usage(Usage::new(prompt_tokens, reading.tokens.values().sum()));
        respond(head, completion)
    }
}

impl Source {
    fn into_completion(self) -> Completion {
        match self {
            Self::Whole(bytes) => Completion::parse(&bytes).unwrap_or_default(),
            Self::Stream { so_far, .. } | Self::Assembled(so_far) => so_far,
            Self::Unread(_) | Self::Broken(_) => Completion::default(),
        }
    }
}

fn respond(mut head: Parts, completion: Completion) -> Response {
    head.headers.remove(CONTENT_LENGTH);
    head.headers.insert(CONTENT_TYPE, body::JSON);
    Response::from_parts(head, body::full(completion.into_bytes()))
}
