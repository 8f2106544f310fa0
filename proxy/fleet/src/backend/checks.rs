//! Checks whether a backend is up, and puts all events through its state machine.

use std::sync::atomic::Ordering;
use std::time::Duration;

use plumbline_net::client::SendError;

use super::{Backend, BackendState, Credentials};
use crate::health::{Condition, Event, Health, State};

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const INTERVAL_WHILE_UP: Duration = Duration::from_secs(2);
const INTERVAL_WHILE_DOWN: Duration = Duration::from_millis(250);

impl BackendState {
    pub fn health(&self) -> Health {
        Health::unpack(self.health.load(Ordering::Acquire))
    }

    /// The one way in which its health changes. True if the event changed its condition.
    pub fn apply(&self, event: Event) -> bool {
        let step = |byte| Some(Health::unpack(byte).after(event).pack());
        let (Ok(before) | Err(before)) =
            self.health.fetch_update(Ordering::AcqRel, Ordering::Acquire, step);
        self.down.set(self.health().condition == Condition::Down);
        self.changed.notify_waiters();
        let before = Health::unpack(before);
        before.condition != before.after(event).condition
    }
}

impl Backend {
    pub fn state(&self) -> State {
        self.health().state(self.exams_count)
    }

    /// Waits until its state is one that `accept` likes.
    pub async fn reaches(&self, accept: impl Fn(State) -> bool) {
        while !accept(self.state()) {
            let changed = self.changed.notified();
            if !accept(self.state()) {
                changed.await;
            }
        }
    }

    /// Whether it refuses connections right now, or says that its engine is dead.
    pub async fn is_gone(&self) -> bool {
        self.state() == State::Down || {
            let reply =
                self.call(Credentials::Probe, "/health", None, Duration::from_secs(1)).await;
            match reply.inspect_err(|error| self.mark_refused(error)) {
                Ok(reply) => reply.status.is_server_error(),
                Err(error) => matches!(error, SendError::Refused(_)),
            }
        }
    }

    pub(super) fn mark_refused(&self, error: &SendError) {
        if matches!(error, SendError::Refused(_)) {
            self.note_failure(error);
        }
    }

    pub fn note_failure(&self, why: &SendError) {
        let event = match why {
            SendError::Refused(_) => Event::Refused,
            SendError::Cut(_) | SendError::TimedOut => Event::CheckFailed,
            SendError::Exhausted(_) => return,
        };
        if self.apply(event) {
            tracing::warn!(backend = self.name(), %why, "backend is down");
            self.recheck.notify_one();
        }
    }

    /// Returns when its next check is due.
    pub async fn until_next_check(&self) {
        let interval = if self.down.is_set() { INTERVAL_WHILE_DOWN } else { INTERVAL_WHILE_UP };
        let _ = tokio::time::timeout(interval, self.recheck.notified()).await;
    }

    /// Any answer but a server error will do: a server without `/health` says 404.
    pub async fn check(&self) -> Result<(), SendError> {
        match self.call(Credentials::Probe, "/health", None, CHECK_TIMEOUT).await?.status {
            status if status.is_server_error() => {
                Err(SendError::Cut(format!("/health says {status}")))
            }
            _ => Ok(()),
        }
    }
}
