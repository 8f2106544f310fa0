//! One backend's response: bytes become events, and what is wrong with them becomes a fault.
//!
//! ```text
//! Sending ── head ──▶ Upstream ── next ──▶ event, event, … ──▶ the end, or one final fault
//! ```
//!
//! A response that isn't streamed reads as a single event, and bare audio as one for each piece. So
//! every sink, in every mode, meets the same faults in the same way.

mod attempt_span;
pub mod blame;
mod classify;
mod inquiry;
mod progress;
mod sending;
mod silence;
mod whole;

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use http_body::Body;
use plumbline_fleet::backend::{Backend, Lease};
use plumbline_net::client::Received;
use plumbline_net::headers;

use plumbline_protocol::event::{Event, Reader};
use plumbline_protocol::request::Medium;
use plumbline_protocol::sse::Splitter;
use tokio::task::JoinHandle;
use tokio::time::Instant;

pub use classify::finish_fault;
pub use sending::{Head, Sending};
pub use silence::FROZEN_AFTER;
pub use whole::{MAX_RESPONSE_BYTES, WholeBody};

use crate::exchange::{Exchange, Outgoing, Overrides};
use crate::fault::Fault;
use attempt_span::AttemptSpan;
use inquiry::Inquiry;
use plumbline_net::body::{self, Response};
use progress::Progress;
use silence::{Flags, SilenceWatch};

/// Events without output that are read ahead. Any more are taken for a sign of life.
const MAX_READ_AHEAD: usize = 1024;

/// Dropping it aborts the request.
pub struct Upstream {
    exchange: Arc<Exchange>,
    lease: Lease,
    /// Without its hop-by-hop headers.
    pub head: Parts,
    /// How the request differed from the client's.
    pub overrides: Overrides,
    pub sent_at: Instant,
    /// How the bytes ended, once they have. The socket is then let go.
    body: Result<Received, Result<(), Fault>>,
    framing: Framing,
    progress: Progress,
    silence: SilenceWatch,
    /// What has been read and not yet taken. Most events never pass through it.
    ahead: VecDeque<Next>,
    error_event: Option<Bytes>,
    is_event_stream: bool,
    /// Where that isn't what its status says.
    true_fault: Option<Fault>,
    /// It has failed before any output, and the server is being asked why.
    inquiry: Option<Box<Inquiry>>,
    span: Option<Box<AttemptSpan>>,
}

enum Framing {
    Events(Splitter, Box<dyn Reader>),
    Whole(WholeBody, Box<dyn Reader>),
    /// A large body, on another thread.
    Parsing(JoinHandle<Event>),
    Audio,
    /// The end or a final fault has been found. Any more bytes pass unread.
    Ended,
}

pub enum Next {
    Event(Event),
    Fault(Fault),
    /// Nothing more has arrived: call [`Upstream::wait`].
    Pending,
    /// After a complete answer, and after a final fault.
    End,
}

impl Upstream {
    fn new(
        exchange: Arc<Exchange>,
        lease: Lease,
        sent_at: Instant,
        mut silence: SilenceWatch,
        response: http::Response<Received>,
        sent: &Outgoing,
    ) -> Self {
        let (mut head, body) = response.into_parts();
        headers::remove_hop_by_hop(&mut head.headers);
        let info = &exchange.request.info;
        let is_event_stream = headers::is_event_stream(&head.headers);
        let framing = if is_event_stream {
            Framing::Events(Splitter::default(), exchange.reader(sent))
        } else if info.medium == Medium::Speech && !is_json(&head.headers) {
            Framing::Audio
        } else {
            Framing::Whole(WholeBody::new(exchange.process.memory.reserve()), exchange.reader(sent))
        };
        // A file had been generated when its head came, however long that took.
        let is_generated = match framing {
            Framing::Events(..) => false,
            Framing::Audio => head.headers.contains_key(CONTENT_LENGTH),
            _ => true,
        };
        match timeouts(&exchange) {
            limits @ ((Some(_), _) | (_, Some(_))) if !is_generated => {
                silence.limit(limits, sent_at.elapsed())
            }
            _ => silence.limit((None, None), Duration::ZERO),
        }
        Self {
            progress: Progress::new(if sent.overrides.choice.is_some() { 1 } else { info.choices }),
            exchange,
            lease,
            head,
            overrides: sent.overrides,
            sent_at,
            body: if body.is_end_stream() { Err(Ok(())) } else { Ok(body) },
            framing,
            silence,
            ahead: VecDeque::new(),
            error_event: None,
            is_event_stream,
            true_fault: None,
            inquiry: None,
            span: None,
        }
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.lease
    }

    /// What its head says is wrong. A compressed answer can't be read, and so is none to us.
    pub fn status_fault(&self) -> Option<Fault> {
        let encoding = self.head.headers.get(CONTENT_ENCODING);
        match self.head.status {
            _ if self.true_fault.is_some() => self.true_fault,
            status if status.is_server_error() => Some(Fault::Error),
            status if status.is_success() && encoding.is_none_or(|it| it == "identity") => None,
            _ => Some(Fault::Refused),
        }
    }

    pub fn is_rate_limit(&self) -> bool {
        self.head.status == http::StatusCode::TOO_MANY_REQUESTS && self.true_fault.is_none()
    }

    /// For relaying unread. The backend counts as busy for as long as the lease lives.
    pub fn into_response(self) -> (Response, Lease) {
        let body = self.body.map_or_else(|_| body::full(Bytes::new()), body::boxed);
        (Response::from_parts(self.head, body), self.lease)
    }

    pub fn is_event_stream(&self) -> bool {
        self.is_event_stream
    }

    /// How its bytes ended, if they have. Whether the answer is complete is another matter.
    pub fn closed(&self) -> Option<Result<(), Fault>> {
        self.body.as_ref().err().copied()
    }

    /// Hangs up, so that the server stops work on it.
    pub fn abort(&mut self) {
        (self.body, self.framing) = (Err(Err(Fault::Cut)), Framing::Ended);
    }

    /// The server's own word on a [`Fault::Error`]: an event, or a whole body.
    pub fn take_error(&mut self) -> Option<Bytes> {
        self.error_event.take()
    }

    pub fn take_next(&mut self) -> Next {
        let next = self.ahead.pop_front().unwrap_or_else(|| self.read());
        if let Some(span) = &mut self.span {
            span.note(&next);
        }
        next
    }

    /// Returns when more has arrived, and at `wake` at the latest. Gives the new bytes as they came.
    /// Nothing is lost if it is cancelled.
    pub async fn wait(&mut self, wake: Option<Instant>) -> Option<Bytes> {
        if self.inquiry.is_some() {
            self.settle_inquiry().await;
            return None;
        }
        if let Framing::Parsing(parsing) = &mut self.framing {
            let (parsed, at) = (parsing.await, self.ahead.len());
            self.framing = Framing::Ended;
            let next = parsed.map_or(Next::Fault(Fault::Cut), |event| self.classify_body(event));
            self.ahead.insert(at, next);
            return None;
        }
        let (flags, body) = (flags(&self.exchange, &self.lease), self.body.as_mut().ok()?);
        let piece =
            match self.silence.wait(flags, wake, |cx| Pin::new(&mut *body).poll_frame(cx)).await {
                Ok(None) => return None,
                Err(Fault::Frozen) => {
                    self.ahead.push_back(Next::Fault(Fault::Frozen));
                    return None;
                }
                Ok(Some(Some(Ok(frame)))) => Ok(frame.into_data().unwrap_or_default()),
                Ok(Some(None)) => Err(Ok(())),
                Ok(Some(Some(Err(_)))) => Err(Err(Fault::Cut)),
                Err(fault) => Err(Err(fault)),
            };
        match &piece {
            Ok(piece) => {
                // A body of known length needn't be polled past its last byte.
                if body.is_end_stream() {
                    self.body = Err(Ok(()));
                }
                self.push(piece);
            }
            Err(end) => self.body = Err(*end),
        }
        piece.ok()
    }

    /// Reads ahead until the model shows that it is at work. All that is read still comes from
    /// [`Upstream::take_next`], but for a [`Fault::Frozen`].
    pub async fn await_output(&mut self) -> Result<(), Fault> {
        let mut seen = 0;
        loop {
            match self.ahead.get(seen) {
                Some(Next::Event(event))
                    if !progress::has_output(event) && seen < MAX_READ_AHEAD =>
                {
                    seen += 1
                }
                Some(Next::Fault(Fault::Frozen)) => {
                    self.ahead.remove(seen);
                    return Err(Fault::Frozen);
                }
                Some(Next::Fault(fault)) => return Err(*fault),
                Some(_) => return Ok(()),
                None => match self.read() {
                    Next::Pending => _ = self.wait(None).await,
                    // Before anything that reading it has queued.
                    next => self.ahead.insert(seen, next),
                },
            }
        }
    }

    /// Completes if a response that froze goes on after all.
    pub async fn resumed(&mut self) {
        loop {
            match self.await_output().await {
                Ok(()) => return,
                Err(Fault::Frozen) => {}
                Err(_) => std::future::pending().await,
            }
        }
    }
}

fn is_json(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/json"))
}

fn flags<'a>(exchange: &'a Exchange, backend: &'a Backend) -> Flags<'a> {
    Flags { down: &backend.down, shutdown: &exchange.process.lifecycle.out_of_time }
}

/// For the first token and for later ones. An answer that is only watched has none.
fn timeouts(exchange: &Exchange) -> (Option<Duration>, Option<Duration>) {
    let guard = &exchange.plan.guard;
    match exchange.request.info.is_watched_only {
        true => (None, None),
        false => (guard.first_token_timeout, guard.stall_timeout),
    }
}
