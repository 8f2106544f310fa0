//! A request body that is relayed as it arrives, and given up if its client falls silent.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use parking_lot::Mutex;
use plumbline_net::body::{self, Body};
use plumbline_net::idle_timeout::IdleTimeout;
use tower::BoxError;

/// What became of the body of a request that got no response.
#[derive(Default)]
pub enum Progress {
    #[default]
    Begun,
    /// Nothing was read of it, so another backend can have it.
    Untouched(Body),
    Stalled,
}

pub struct Watch(Arc<Mutex<Progress>>);

impl Watch {
    pub fn finish(self) -> Progress {
        std::mem::take(&mut self.0.lock())
    }
}

pub fn watch(body: Body, limit: Duration) -> (Body, Watch) {
    let progress = Arc::<Mutex<Progress>>::default();
    let watch = Watch(Arc::clone(&progress));
    let upload = Upload { body, silence: IdleTimeout::new(limit), has_begun: false, progress };
    (body::boxed(upload), watch)
}

struct Upload {
    body: Body,
    silence: IdleTimeout,
    has_begun: bool,
    progress: Arc<Mutex<Progress>>,
}

impl Drop for Upload {
    fn drop(&mut self) {
        if !self.has_begun {
            let body = std::mem::replace(&mut self.body, body::full(Bytes::new()));
            *self.progress.lock() = Progress::Untouched(body);
        }
    }
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.has_begun = true;
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        self.silence.watch(cx, frame).map(|frame| {
            frame.unwrap_or_else(|| {
                *self.progress.lock() = Progress::Stalled;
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
