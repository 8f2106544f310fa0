//! A request whose response has no head yet.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use plumbline_fleet::backend::{Backend, Lease};
use plumbline_net::client::{Received, SendError};
use tokio::time::Instant;

use super::attempt_span::AttemptSpan;
use super::silence::SilenceWatch;
use super::{Upstream, blame, flags, timeouts};
use crate::exchange::{Exchange, Outgoing, Overrides};
use crate::fault::Fault;
use crate::span::Span;

/// With the fault of the response, if its status doesn't tell it.
type Sent = Result<(http::Response<Received>, Outgoing, Option<Fault>), SendError>;

/// Dropping it aborts the request.
pub struct Sending {
    exchange: Arc<Exchange>,
    lease: Lease,
    sent_at: Instant,
    silence: SilenceWatch,
    response: MaybeDone<BoxFuture<'static, Sent>>,
    span: Option<Box<AttemptSpan>>,
}

/// How waiting for a head ended.
pub enum Head {
    /// With any status: see [`Upstream::status_fault`].
    Arrived(Box<Upstream>),
    Failed(Fault),
    /// The request is still open.
    Frozen(Box<Sending>),
}

impl Sending {
    /// Until its first token, it counts as frozen after `frozen_after` on a backend that is down.
    pub fn new(
        exchange: &Arc<Exchange>,
        backend: &Arc<Backend>,
        request: Outgoing,
        frozen_after: Duration,
    ) -> Self {
        let mut silence = SilenceWatch::new(frozen_after);
        // The head of a whole answer comes only when all of it has been generated.
        if request.overrides.as_stream || exchange.request.info.stream {
            silence.limit(timeouts(exchange), Duration::ZERO);
        }
        let span = AttemptSpan::new(exchange, backend);
        let parent = span.as_ref().map(|it| it.span.clone()).unwrap_or_default();
        Self {
            span,
            exchange: Arc::clone(exchange),
            lease: Lease::new(Arc::clone(backend)),
            sent_at: Instant::now(),
            silence,
            response: maybe_done(
                send(Arc::clone(exchange), Arc::clone(backend), request, parent).boxed(),
            ),
        }
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.lease
    }

    pub async fn head(mut self) -> Head {
        let sent = loop {
            let (flags, response) = (flags(&self.exchange, &self.lease), &mut self.response);
            let waited = self.silence.wait(flags, None, |cx| response.poll_unpin(cx)).await;
            // The time that the proxy waited for a file of its own is not the backend's.
            let held_until = self.lease.last_shortage().filter(|&at| at > self.sent_at);
            self.sent_at = held_until.unwrap_or(self.sent_at);
            match waited {
                Err(Fault::Stall) if held_until.is_some() => {
                    self.silence.limit(timeouts(&self.exchange), self.sent_at.elapsed());
                }
                Err(Fault::Frozen) => return Head::Frozen(Box::new(self)),
                Err(fault) => return self.failed(fault),
                Ok(_) => {}
            }
            if let Some(sent) = Pin::new(&mut self.response).take_output() {
                break sent;
            }
        };
        let (response, sent, true_fault) = match sent {
            Ok(sent) => sent,
            Err(SendError::Refused(_)) => return self.failed(Fault::Unreachable),
            Err(SendError::Cut(_)) => return self.failed(Fault::Cut),
            Err(SendError::TimedOut) => return self.failed(Fault::Stall),
            Err(SendError::Exhausted(shortage)) => return self.failed(Fault::Exhausted(shortage)),
        };
        let Self { exchange, lease, sent_at, silence, mut span, .. } = self;
        let upstream = Upstream::new(exchange, lease, sent_at, silence, response, &sent);
        let upstream = Upstream { true_fault, ..upstream };
        if let Some(attempt) = &mut span {
            attempt.span.set_status(upstream.head.status);
            attempt.fault = upstream.status_fault();
        }
        Head::Arrived(Box::new(Upstream { span, ..upstream }))
    }

    fn failed(self, fault: Fault) -> Head {
        self.span.into_iter().for_each(|mut span| span.fault = Some(fault));
        Head::Failed(fault)
    }

    /// Completes if the server answers after all. [`Sending::head`] then has that answer.
    pub async fn resumed(&mut self) {
        (&mut self.response).await;
        let sent = Pin::new(&mut self.response).output_mut();
        if !matches!(sent, Some(Ok((response, ..))) if response.status().is_success()) {
            std::future::pending().await
        }
    }
}

async fn send(
    exchange: Arc<Exchange>,
    backend: Arc<Backend>,
    mut request: Outgoing,
    span: Span,
) -> Sent {
    let mut taken_back = Vec::new();
    loop {
        let mut response = exchange.send(&backend, &request, &span).await?;
        let status = response.status();
        if status.is_success() {
            taken_back.into_iter().for_each(|it| exchange.note_refusal(&backend, it));
            return Ok((response, request, None));
        }
        // Boxed, since few requests come this way.
        let fault = Box::pin(blame::of_status(&exchange, &backend, &mut response)).await;
        let next = match status.as_u16() {
            400 | 422 if fault.is_none() => {
                taken_back.extend(request.changes());
                request.unchanged.take().map(|unchanged| *unchanged)
            }
            404 | 405 | 501 => Box::pin(by_chat(&exchange, &backend, &request)).await,
            _ => None,
        };
        match next {
            Some(next) => request = next,
            None => return Ok((response, request, fault)),
        }
    }
}

/// Another server than the client wrote for may lack the route, and is then asked by chat.
async fn by_chat(
    exchange: &Arc<Exchange>,
    backend: &Arc<Backend>,
    sent: &Outgoing,
) -> Option<Outgoing> {
    let first = exchange.generation.fleet.written_for();
    let is_other = backend.id != first.id;
    if !(is_other && exchange.has_chat_equivalent()) || sent.overrides.as_chat {
        return None;
    }
    exchange.restate(backend, Overrides { as_chat: true, ..sent.overrides }).await.ok()
}
