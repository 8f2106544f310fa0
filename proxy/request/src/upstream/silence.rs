//! Turns a backend's silence into a fault.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use plumbline_net::flag::{Flag, FlagWatch};
use tokio::time::{Instant, Sleep};

use crate::fault::Fault;

/// How long a response may be silent while its backend is down. A server that has only stopped
/// taking connections goes on writing, and keeps its streams.
pub const FROZEN_AFTER: Duration = Duration::from_secs(1);

/// Each time that a response goes on after it froze, it may be silent twice as long, up to this.
const LONGEST_FROZEN_AFTER: Duration = Duration::from_secs(32);

pub struct SilenceWatch {
    /// How long we have waited since its last token. Time spent on a slow client or on a rescue is
    /// not the backend's.
    waited: Duration,
    /// How long the operator lets it be silent now, and after a token.
    timeout: Option<Duration>,
    stall_timeout: Option<Duration>,
    /// How long it may be silent while its backend is down: now, and after a token.
    frozen_after: Duration,
    next_frozen_after: Duration,
    frozen_at: Option<Instant>,
    down: FlagWatch,
    shutdown: FlagWatch,
    /// Most streams never need one.
    timer: Option<Pin<Box<Sleep>>>,
}

/// What ends a wait from outside.
#[derive(Clone, Copy)]
pub struct Flags<'a> {
    pub down: &'a Flag,
    pub shutdown: &'a Flag,
}

impl SilenceWatch {
    /// `frozen_after` holds until its first token.
    pub fn new(frozen_after: Duration) -> Self {
        Self {
            waited: Duration::ZERO,
            timeout: None,
            stall_timeout: None,
            frozen_after,
            next_frozen_after: FROZEN_AFTER,
            frozen_at: None,
            down: FlagWatch::default(),
            shutdown: FlagWatch::default(),
            timer: None,
        }
    }

    /// Sets the timeouts for the first token, of which `waited` has passed, and for later ones.
    pub fn limit(
        &mut self,
        (first, later): (Option<Duration>, Option<Duration>),
        waited: Duration,
    ) {
        (self.timeout, self.stall_timeout, self.waited) = (first, later, waited);
    }

    pub fn note_progress(&mut self) {
        (self.timeout, self.waited) = (self.stall_timeout, Duration::ZERO);
        (self.frozen_after, self.frozen_at) = (self.next_frozen_after, None);
    }

    /// Polls `work` until it is ready, or gives `None` at `wake`. [`Fault::Frozen`] comes again for
    /// as long as it holds.
    pub async fn wait<T>(
        &mut self,
        flags: Flags<'_>,
        wake: Option<Instant>,
        mut work: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Result<Option<T>, Fault> {
        // Only a timeout needs the clock, and most streams have none.
        let timed = self.timeout.map(|timeout| (Instant::now(), timeout));
        let stall_at = timed.map(|(start, timeout)| start + timeout.saturating_sub(self.waited));
        let waiting = poll_fn(|cx| {
            // Looked at first, since a fast stream never has to wait.
            if flags.shutdown.is_set() {
                return Poll::Ready(Err(Fault::Shutdown));
            }
            match work(cx) {
                Poll::Ready(value) => Poll::Ready(Ok(Some(value))),
                Poll::Pending if self.shutdown.poll_set(flags.shutdown, cx).is_ready() => {
                    Poll::Ready(Err(Fault::Shutdown))
                }
                Poll::Pending => {
                    self.poll_deadlines(flags.down, wake, stall_at, cx).map_ok(|()| None)
                }
            }
        });
        let result = waiting.await;
        self.waited += timed.map_or(Duration::ZERO, |(start, _)| start.elapsed());
        result
    }

    fn poll_deadlines(
        &mut self,
        down: &Flag,
        wake: Option<Instant>,
        stall_at: Option<Instant>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Fault>> {
        if self.frozen_at.is_none() && self.down.poll_set(down, cx).is_ready() {
            self.frozen_at = Some(Instant::now() + self.frozen_after);
        }
        let deadline = match (wake, stall_at, self.frozen_at) {
            (None, None, None) => None,
            _ => [wake, stall_at, self.frozen_at].into_iter().flatten().min(),
        };
        let Some(deadline) = deadline else {
            self.timer = None;
            return Poll::Pending;
        };
        let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)));
        if timer.deadline() != deadline {
            timer.as_mut().reset(deadline);
        }
        ready!(timer.as_mut().poll(cx));
        Poll::Ready(if stall_at == Some(deadline) {
            Err(Fault::Stall)
        } else if self.frozen_at.take_if(|at| *at == deadline).is_some() && down.is_set() {
            self.next_frozen_after = LONGEST_FROZEN_AFTER.min(self.frozen_after * 2);
            Err(Fault::Frozen)
        } else {
            Ok(())
        })
    }
}
