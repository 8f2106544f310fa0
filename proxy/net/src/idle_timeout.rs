//! A limit on one wait, whose timer exists only while something is waited for.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Sleep;

pub struct IdleTimeout {
    limit: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl IdleTimeout {
    pub fn new(limit: Duration) -> Self {
        Self { limit, timer: None }
    }

    /// Passes `poll` on, or gives `None` once polls have been pending for too long in a row.
    pub fn watch<T>(&mut self, cx: &mut Context<'_>, poll: Poll<T>) -> Poll<Option<T>> {
        if poll.is_ready() {
            self.renew();
            return poll.map(Some);
        }
        self.poll_spent(cx).map(|()| None)
    }

    pub(crate) fn renew(&mut self) {
        self.timer = None;
    }

    pub fn poll_spent(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let limit = self.limit;
        self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(limit))).as_mut().poll(cx)
    }
}
