//! Says when a connection has to end: it is idle, its request's head is late, or the proxy stops.
//!
//! It looks now and then at what the connection is doing, so that requests read no clock and move
//! no timer. A timeout is never early, and at most a quarter late.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::GRACE;
use super::intake::ConnectionState;
use crate::lifecycle::Phase;

pub enum Action {
    /// Finish what is open, and take no more.
    Close,
    /// Answer 408.
    HeadIsLate,
    Cut,
}

#[derive(Clone, Copy, PartialEq)]
enum Doing {
    Answering,
    ReadingHead,
    Nothing,
}

pub struct Watchdog<'a> {
    state: &'a ConnectionState,
    phase: watch::Receiver<Phase>,
    is_http2: bool,
    is_closing: bool,
    /// What it was last seen doing, after how many requests, and since when.
    seen: (Doing, usize),
    since: Instant,
}

impl<'a> Watchdog<'a> {
    pub fn new(state: &'a ConnectionState, phase: watch::Receiver<Phase>, is_http2: bool) -> Self {
        let seen = (if is_http2 { Doing::Nothing } else { Doing::ReadingHead }, 0);
        Self { state, phase, is_http2, is_closing: false, seen, since: Instant::now() }
    }

    pub async fn next_action(&mut self) -> Action {
        loop {
            let (phase, now) = (*self.phase.borrow_and_update(), Instant::now());
            let is_ending = phase >= self.state.context.closes_at();
            self.look(now, is_ending);
            if phase >= Phase::Leaving && !self.state.context.is_admin {
                // Closing an idle HTTP/1.1 connection would race with its next request.
                self.state.is_leaving.store(true, Relaxed);
            }
            // HTTP/2 can say so safely, but a client that has just connected must get its turn.
            let can_leave = self.is_http2 && self.seen.1 > 0 && self.state.is_leaving.load(Relaxed);
            if !self.is_closing && (is_ending || can_leave) {
                return self.close(now);
            }

            let limits = &self.state.limits;
            let shortest = limits.header_timeout.min(limits.idle_timeout);
            let mut wake = now + if is_ending && self.is_http2 { GRACE } else { shortest } / 4;
            if let Some((allowed, action)) = self.allowance(is_ending) {
                match action {
                    _ if now < self.since + allowed => wake = wake.min(self.since + allowed),
                    Action::Close => return self.close(now),
                    action => return action,
                }
            }
            if let Ok(Err(_closed)) = timeout_at(wake, self.phase.changed()).await {
                return Action::Cut;
            }
        }
    }

    fn look(&mut self, now: Instant, is_ending: bool) {
        let doing = match self.state.open.load(Relaxed) {
            0 if !self.is_http2 && self.state.has_read.load(Relaxed) => Doing::ReadingHead,
            0 => Doing::Nothing,
            _ => Doing::Answering,
        };
        let seen = (doing, self.state.begun.load(Relaxed));
        let is_flushing = self.state.has_written.swap(false, Relaxed) && is_ending;
        if std::mem::replace(&mut self.seen, seen) != seen || is_flushing {
            self.since = now;
        }
    }

    /// How long it may go on as it is, and what follows.
    fn allowance(&self, is_ending: bool) -> Option<(Duration, Action)> {
        let limits = &self.state.limits;
        Some(match self.seen.0 {
            Doing::Answering => return None,
            Doing::ReadingHead => (limits.header_timeout, Action::HeadIsLate),
            Doing::Nothing if !self.is_closing => (limits.idle_timeout, Action::Close),
            // A client with no request open may not be reading, and so never confirm the GOAWAY.
            Doing::Nothing if self.is_http2 && is_ending => (GRACE, Action::Cut),
            // The end of a response may still be on its way out.
            Doing::Nothing => (limits.send_timeout, Action::Cut),
        })
    }

    fn close(&mut self, now: Instant) -> Action {
        (self.is_closing, self.since) = (true, now);
        Action::Close
    }
}
