//! Takes one request off a connection, and keeps count of it until its response has ended.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, StatusCode, Version};
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;
use plumbline_config::Limits;
use tokio::time::{Sleep, sleep};
use tower::{BoxError, ServiceExt};

use super::connection_limit::Permit;
use super::{Limit, ListenerContext, Routes, streams};
use crate::body::Body;
use crate::headers;

/// A body's error makes hyper drop what it has yet to write, so the error waits this long.
const FLUSH_TIME: Duration = Duration::from_millis(20);

/// What a connection's socket, requests and watchdog know of each other.
pub(super) struct ConnectionState {
    pub context: Arc<ListenerContext>,
    /// As they were when it was accepted.
    pub limits: Limits,
    pub is_admitted: bool,
    pub begun: AtomicUsize,
    pub open: AtomicUsize,
    /// Bytes have arrived since the last response ended.
    pub has_read: AtomicBool,
    /// Bytes have gone out since the watchdog last looked.
    pub has_written: AtomicBool,
    /// Responses ask the client to connect anew.
    pub is_leaving: AtomicBool,
    /// The last response was an error, so its request may not have been read.
    pub has_failed: AtomicBool,
}

impl ConnectionState {
    pub fn new(
        context: Arc<ListenerContext>,
        limits: Limits,
        is_admitted: bool,
        is_leaving: bool,
    ) -> Self {
        Self {
            context,
            limits,
            is_admitted,
            begun: 0.into(),
            open: 0.into(),
            has_read: false.into(),
            has_written: false.into(),
            is_leaving: (is_leaving || !is_admitted).into(),
            has_failed: false.into(),
        }
    }
}

/// One request, from its head to the end of its response.
struct Open {
    state: Arc<ConnectionState>,
    /// An HTTP/2 stream's. An HTTP/1.1 request uses its connection's.
    permit: Option<Permit>,
}

impl Open {
    fn new(state: Arc<ConnectionState>, is_http2: bool) -> Self {
        state.begun.fetch_add(1, Relaxed);
        state.open.fetch_add(1, Relaxed);
        let context = &state.context;
        let mut permit = None;
        if is_http2 && state.is_admitted {
            permit = context.connections.for_stream(context.capacity());
            if permit.is_none() {
                context.count(Limit::Connections.name());
            }
        }
        Self { state, permit }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.state.has_read.store(false, Relaxed);
        self.state.open.fetch_sub(1, Relaxed);
    }
}

pub(super) fn answer<R: Routes>(
    state: Arc<ConnectionState>,
    routes: R,
    mut request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Outgoing>, Infallible>> + Send + use<R> {
    let is_http2 = request.version() == Version::HTTP_2;
    if is_http2 {
        headers::spell_as_http1(&mut request);
    }
    let open = Open::new(state, is_http2);
    let is_let_in = if is_http2 { open.permit.is_some() } else { open.state.is_admitted };
    let answering = is_let_in.then(|| routes.oneshot(request));
    async move {
        let state = &open.state;
        let mut response = match answering {
            Some(answering) => answering.await?,
            None => Limit::Connections.response(&state.limits),
        };
        let status = response.status();
        state.has_failed.store(status >= StatusCode::BAD_REQUEST, Relaxed);
        if state.is_leaving.load(Relaxed) && !is_http2 && status != StatusCode::SWITCHING_PROTOCOLS
        {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }

        Ok(response.map(|body| Outgoing { body, is_http2, breaking: None, _open: open }))
    }
}

pub struct Outgoing {
    body: Body,
    is_http2: bool,
    breaking: Option<(Pin<Box<Sleep>>, BoxError)>,
    _open: Open,
}

impl Outgoing {
    fn next_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let (flushed, _) = match &mut self.breaking {
            Some(breaking) => breaking,
            unbroken => match ready!(http_body::Body::poll_frame(Pin::new(&mut self.body), cx)) {
                Some(Err(error)) => unbroken.insert((Box::pin(sleep(FLUSH_TIME)), error)),
                frame => return Poll::Ready(frame),
            },
        };
        ready!(flushed.as_mut().poll(cx));
        Poll::Ready(self.breaking.take().map(|(_, error)| Err(error)))
    }
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = self.next_frame(cx);
        if self.is_http2 {
            streams::note_poll(frame.is_ready());
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.breaking.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
