//! A request body that is relayed as it arrives, and given up if its client falls silent.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use plumbline_net::body::{self, Body};
use plumbline_net::idle_timeout::IdleTimeout;
use tower::BoxError;

/// Tells afterwards whether a request failed because of its client's silence.
#[derive(Default)]
pub struct Stall(Option<Arc<AtomicBool>>);

impl Stall {
    pub fn watch(&mut self, body: Body, limit: Duration) -> Body {
        if body.is_end_stream() {
            // Unlike a stream that has ended, this can be sent again.
            return body::full(Bytes::new());
        }
        if let Body::Whole(_) = body {
            return body;
        }
        let stalled = Arc::clone(self.0.insert(Arc::default()));
        body::boxed(Upload { body, patience: IdleTimeout::new(limit), stalled })
    }

    pub fn happened(&self) -> bool {
        self.0.as_ref().is_some_and(|stalled| stalled.load(Ordering::Acquire))
    }
}

struct Upload {
    body: Body,
    patience: IdleTimeout,
    stalled: Arc<AtomicBool>,
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        self.patience.watch(cx, frame).map(|frame| {
            frame.unwrap_or_else(|| {
                self.stalled.store(true, Ordering::Release);
                Some(Err("the client stopped sending".into()))
            })
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
