//! `mode = "observe"`: one attempt, every byte passed on as it arrives, and the guard looking on.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::ledger::{Ledger, Outcome};
use super::lookout::Lookout;
use super::open::{self, Opened};
use super::{Cause, whole};
use crate::backend::{Lease, Received};
use crate::body::{self, Response};
use crate::chat::{Event, Payload};
use crate::exchange::Exchange;
use crate::headers;
use crate::sse::Splitter;
use crate::stack::passthrough;

pub async fn answer(exchange: Arc<Exchange>) -> Response {
    let backend = exchange.shared.fleet.for_observing(&exchange.plan);
    let mut ledger = Ledger::new(Arc::clone(&exchange), Arc::clone(&backend));
    let Opened { lease, mut response, .. } =
        match open::send(&exchange, &backend, &exchange.request, None).await {
            Ok(opened) => opened,
            Err(cause) => {
                ledger.backend_failed(&backend, cause);
                ledger.conclude(Outcome::Failed, None);
                return cause.to_api_error().into_response();
            }
        };
    if !response.status().is_success() {
        let failed = response.status().is_server_error();
        if failed {
            ledger.backend_failed(&backend, Cause::Error);
        }
        ledger.conclude(if failed { Outcome::Failed } else { Outcome::Refused }, None);
        return passthrough::relay(response, lease);
    }
    headers::remove_hop_by_hop(response.headers_mut());
    let copy = if headers::is_event_stream(response.headers()) {
        Copy::Stream(Splitter::default())
    } else {
        Copy::Whole(Vec::new())
    };
    let lookout = Lookout::new(&exchange);
    response.map(|body| {
        body::boxed(Tap {
            body,
            copy,
            lookout,
            ledger,
            lease,
            finished: false,
            prompt_tokens: None,
        })
    })
}

struct Tap {
    body: Received,
    copy: Copy,
    lookout: Lookout,
    ledger: Ledger,
    lease: Lease,
    /// Whether some choice has finished.
    finished: bool,
    prompt_tokens: Option<u64>,
}

/// What has passed and isn't yet enough to read.
enum Copy {
    Stream(Splitter),
    Whole(Vec<u8>),
    /// It grew past its limit, and the rest passes unread.
    Dropped,
}

impl Tap {
    fn see(&mut self, bytes: &[u8]) {
        match &mut self.copy {
            Copy::Stream(splitter) if !splitter.overflows() => {
                splitter.push(bytes);
                let events: Vec<Bytes> = std::iter::from_fn(|| splitter.next_event()).collect();
                events.into_iter().for_each(|raw| self.read(Event::parse(raw).payload));
            }
            Copy::Whole(body) if body.len() < whole::MAX_RESPONSE_BYTES => body.extend(bytes),
            _ => self.copy = Copy::Dropped,
        }
    }

    fn read(&mut self, payload: Payload) {
        match payload {
            Payload::Chunk(chunk) => {
                self.prompt_tokens =
                    chunk.usage.map(|usage| usage.prompt_tokens).or(self.prompt_tokens);
                for delta in &chunk.deltas {
                    self.finished |= delta.finish.is_some();
                    let (_, found) = self.lookout.read(delta);
                    self.ledger.heard(0, delta, found.is_some());
                    if let Some(found) = found {
                        self.ledger.backend_looped(&self.lease, &found);
                    }
                }
            }
            Payload::Error { is_clients: true } => self.ledger.conclude(Outcome::Refused, None),
            Payload::Error { is_clients: false } => self.fail(Cause::Error),
            Payload::Done => self.ledger.conclude(Outcome::Complete, self.prompt_tokens),
            Payload::Comment | Payload::Unreadable => {}
        }
    }

    fn end(&mut self) {
        match std::mem::replace(&mut self.copy, Copy::Dropped) {
            Copy::Whole(body) => self.read(Payload::parse(&body)),
            Copy::Stream(_) if !self.finished => self.fail(Cause::Cut),
            _ => {}
        }
        self.ledger.conclude(Outcome::Complete, self.prompt_tokens);
    }

    fn fail(&mut self, cause: Cause) {
        self.ledger.backend_failed(&self.lease, cause);
        self.ledger.conclude(Outcome::Failed, None);
    }
}

impl Body for Tap {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) => self.see(frame.data_ref().map_or(&[], |data| data)),
            Some(Err(_)) => self.fail(Cause::Cut),
            None => self.end(),
        }
        // A body of known length isn't polled past its last byte.
        if self.body.is_end_stream() {
            self.end();
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
