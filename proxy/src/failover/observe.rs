//! One attempt, every byte passed on as it arrives, and the guard looking on. This is for
//! `mode = "observe"`, and for answers that their backend keeps a record of.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::ledger::{Ledger, Outcome};
use super::lookout::Lookout;
use super::open::{self, Opened};
use super::{Cause, whole};
use crate::api::{Event, Frame as Framing, Payload, Reader};
use crate::backend::{Lease, Received};
use crate::body::{self, Response};
use crate::exchange::Exchange;
use crate::headers;
use crate::sse::Splitter;

pub async fn answer(exchange: Arc<Exchange>) -> Response {
    let (ledger, Opened { lease, mut response, sent, .. }) =
        match open::open_once(Arc::clone(&exchange)).await {
            Ok(found) => found,
            Err(response) => return response,
        };
    let reader = exchange.reader(&lease, &sent);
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
            reader,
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
    reader: Box<dyn Reader>,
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
            Copy::Stream(splitter)
                if !splitter.overflows(self.ledger.exchange.shared.config.limits.event_size) =>
            {
                splitter.push(bytes);
                let events: Vec<Bytes> = std::iter::from_fn(|| splitter.next_event()).collect();
                for raw in events {
                    let event = Event::read(raw, &mut *self.reader);
                    self.read(event.payload);
                }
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
                if chunk.frame == Framing::Last {
                    self.ledger.conclude(Outcome::Complete, self.prompt_tokens);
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
            Copy::Whole(body) => {
                let payload = self.reader.whole(&body);
                self.read(payload);
            }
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
