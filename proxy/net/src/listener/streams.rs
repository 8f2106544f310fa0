//! Runs each HTTP/2 stream as a task, and resets one whose client has stopped reading it.
//!
//! Such a client keeps the stream's window shut while its socket stays healthy, so the socket's
//! own timeout never sees it. hyper shows it only by not asking the body for more.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use hyper::rt::Executor;

use super::intake::ConnectionState;
use super::limit;
use crate::idle_timeout::IdleTimeout;
use crate::wake_filter::WakeFilter;

tokio::task_local! {
    /// Whether the body gave a frame when it was last polled, if it was polled since this was taken.
    static GAVE_FRAME: Cell<Option<bool>>;
}

pub fn note_poll(gave_frame: bool) {
    let _ = GAVE_FRAME.try_with(|noted| noted.set(Some(gave_frame)));
}

#[derive(Clone)]
pub struct Streams(pub Arc<ConnectionState>);

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Streams {
    fn execute(&self, stream: F) {
        tokio::spawn(GAVE_FRAME.scope(Cell::new(None), run(Box::pin(stream), Arc::clone(&self.0))));
    }
}

async fn run(stream: impl Future<Output = ()>, state: Arc<ConnectionState>) {
    let mut stream = pin!(stream);
    let mut idle = IdleTimeout::new(state.limits.send_timeout);
    let mut awaits_client = false;
    let watched = poll_fn(|cx| {
        if stream.as_mut().poll(cx).is_ready() {
            return Poll::Ready(());
        }
        if let Some(gave_frame) = GAVE_FRAME.with(Cell::take) {
            awaits_client = gave_frame;
            idle.renew();
        }
        if !awaits_client {
            return Poll::Pending;
        }
        idle.poll_spent(cx).map(|()| state.context.count(limit::SEND_TIMEOUT))
    });
    WakeFilter::new().run(watched).await;
}
