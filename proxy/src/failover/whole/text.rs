//! A draft of an answer that is text.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use plumbline_guard::Level;
use tokio::time::Instant;

use super::reading::Reading;
use super::{Draft, MAX_RESPONSE_BYTES, Verdict};
use crate::api::{Chat, Finish, Format, Payload, Reader, Silence, Usage, Whole};
use crate::backend::{self, Lease, Received};
use crate::body::{self, Response};
use crate::exchange::Exchange;
use crate::failover::events::{End, Events, Next};
use crate::failover::ledger::{Ledger, Outcome};
use crate::failover::lookout::Loop;
use crate::failover::open::Opened;
use crate::failover::{Cause, usage};
use crate::headers;

pub struct Text {
    exchange: Arc<Exchange>,
    lease: Lease,
    /// The format that it comes in.
    format: &'static dyn Format,
    /// It comes from the chat route, and the client speaks another API.
    is_foreign: bool,
    head: Parts,
    sent_at: Instant,
    source: Source,
    reading: Reading,
}

enum Source {
    Unread(Received, Box<dyn Reader>),
    /// As the backend sent it.
    Whole(Bytes),
    /// Being put together from a stream, so that it can be dropped early.
    Stream {
        events: Events,
        so_far: Box<dyn Whole>,
        bytes: usize,
    },
    Assembled(Box<dyn Whole>),
    Broken(Cause),
}

impl Draft for Text {
    fn new(exchange: &Arc<Exchange>, opened: Opened, assembles: bool, part: usize) -> Self {
        let Opened { lease, response, sent, sent_at } = opened;
        let (format, reader) = (exchange.format_of(&sent), exchange.reader(&lease, &sent));
        let (mut head, body) = response.into_parts();
        headers::remove_hop_by_hop(&mut head.headers);
        let source = if assembles && headers::is_event_stream(&head.headers) {
            let events = Events::new(exchange, body, reader, sent_at);
            Source::Stream { events, so_far: format.whole(exchange, None), bytes: 0 }
        } else {
            Source::Unread(body, reader)
        };
        let reading = Reading::new(exchange, part);
        let (exchange, is_foreign) = (Arc::clone(exchange), sent.wish.as_chat);
        Self { exchange, lease, format, is_foreign, head, sent_at, source, reading }
    }

    fn lease(&self) -> &Lease {
        &self.lease
    }

    async fn read(&mut self, ledger: &mut Ledger, stop_at: Option<Level>) -> Verdict {
        loop {
            let level = self.reading.level();
            if let Some(level) =
                level.filter(|&level| stop_at.is_some_and(|stop_at| level >= stop_at))
            {
                return Verdict::Loops(level);
            }
            let source = std::mem::replace(&mut self.source, Source::Broken(Cause::Cut));
            self.source = match source {
                Source::Unread(body, reader) => self.read_whole(ledger, body, reader).await,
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

    fn is_complete(&self) -> bool {
        matches!(self.source, Source::Whole(_) | Source::Assembled(_))
    }

    fn elapsed(&self) -> Duration {
        self.sent_at.elapsed()
    }

    fn id(&self) -> Option<String> {
        match &self.source {
            _ if self.is_foreign => None,
            Source::Whole(bytes) => self.format.whole(&self.exchange, Some(bytes)).id(),
            Source::Assembled(whole) => whole.id(),
            _ => None,
        }
    }

    fn discard(self, ledger: &Ledger) {
        ledger.discarded(&self.lease, self.reading.tokens.values().sum());
    }
}

impl Text {
    async fn read_whole(
        &mut self,
        ledger: &mut Ledger,
        body: Received,
        mut reader: Box<dyn Reader>,
    ) -> Source {
        let Ok(bytes) = backend::read_all(body, MAX_RESPONSE_BYTES).await else {
            return Source::Broken(Cause::Cut);
        };
        if let Payload::Chunk(mut chunk) = reader.whole(&bytes) {
            // Without a stream, only the count shows how many tokens had no text.
            let each = chunk.usage.map_or(0, |usage| usage.completion_tokens)
                / chunk.deltas.len().max(1) as u64;
            for delta in &mut chunk.deltas {
                delta.tokens = each;
                if !delta.has_text() && delta.silence == Silence::None {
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
        mut so_far: Box<dyn Whole>,
        mut bytes: usize,
    ) -> Source {
        match events.next() {
            Next::Pending => events.wait(None).await,
            Next::Event(event) => match &event.payload {
                Payload::Chunk(chunk) => {
                    self.reading.read(ledger, &self.lease, chunk);
                    so_far.absorb(&event);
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

    /// Sends the answer as it is.
    pub fn deliver(mut self, ledger: &mut Ledger) -> Response {
        let outcome =
            if self.head.status.is_success() { Outcome::Complete } else { Outcome::Refused };
        ledger.conclude(outcome, self.reading.usage.map(|usage| usage.prompt_tokens));
        match &self.source {
            Source::Whole(bytes) if !self.is_foreign || outcome == Outcome::Refused => {
                Response::from_parts(self.head, body::full(bytes.clone()))
            }
            _ => {
                let whole = self.take_whole();
                self.respond(whole)
            }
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

        let mut completion = self.take_whole();
        let Self { exchange, lease, reading, .. } = &mut self;
        for found in certain {
            let (kept, whole) = completion.end_loop(found.choice, found.channel, found.onset);
            let read = reading.tokens.entry(found.choice).or_default();
            let in_proportion = read.saturating_mul(kept.len() as u64) / whole.max(1) as u64;
            let delivered = usage::tokens_in(exchange, lease, &kept).await.unwrap_or(in_proportion);
            ledger.discarded(lease, read.saturating_sub(delivered));
            *read = delivered;
        }
        let prompt_tokens = match prompt_tokens {
            Some(tokens) => tokens,
            None => usage::prompt_tokens(exchange, lease).await.unwrap_or(0),
        };
        completion.set_usage(Usage::new(prompt_tokens, reading.tokens.values().sum()));
        self.respond(completion)
    }

    fn take_whole(&mut self) -> Box<dyn Whole> {
        match std::mem::replace(&mut self.source, Source::Broken(Cause::Cut)) {
            Source::Whole(bytes) => self.format.whole(&self.exchange, Some(&bytes)),
            Source::Stream { so_far, .. } | Source::Assembled(so_far) => so_far,
            Source::Unread(..) | Source::Broken(_) => self.format.whole(&self.exchange, None),
        }
    }

    fn respond(mut self, whole: Box<dyn Whole>) -> Response {
        let mut bytes = whole.into_bytes();
        if self.is_foreign {
            let retold = match Reader::whole(&mut Chat, &bytes) {
                Payload::Chunk(chunk) => self.exchange.api.format().retell(&self.exchange, &chunk),
                _ => None,
            };
            let Some(retold) = retold else { return Cause::Error.to_api_error().into_response() };
            bytes = retold;
        }
        self.head.headers.remove(CONTENT_LENGTH);
        self.head.headers.insert(CONTENT_TYPE, body::JSON);
        Response::from_parts(self.head, body::full(bytes))
    }
}
