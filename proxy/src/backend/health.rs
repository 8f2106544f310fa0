//! Checks whether a backend is up, and puts all events through its state machine.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use plumbline_config::Mode;
use tokio::time::Instant;

use super::{Backend, Condition, Event, Health, Life, SendError, Sender, State, profile};
use crate::shared::Current;
use crate::{court, deferred};

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const INTERVAL_WHILE_UP: Duration = Duration::from_secs(2);
const INTERVAL_WHILE_DOWN: Duration = Duration::from_millis(250);
/// The wait before probing again a backend whose probes went unanswered.
const REPROBE_INTERVAL: Duration = Duration::from_secs(30);

impl Life {
    pub fn health(&self) -> Health {
        Health::unpack(self.health.load(Ordering::Acquire))
    }

    /// The one way in which its health changes. True if the event changed its condition.
    pub fn apply(&self, event: Event) -> bool {
        let step = |byte| Some(Health::unpack(byte).after(event).pack());
        let (Ok(before) | Err(before)) =
            self.health.fetch_update(Ordering::AcqRel, Ordering::Acquire, step);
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
            let reply = self.call(Sender::Probe, "/health", None, Duration::from_secs(1)).await;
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

    fn note_failure(&self, why: &SendError) {
        let is_refusal = matches!(why, SendError::Refused(_));
        if self.apply(if is_refusal { Event::Refused } else { Event::CheckFailed }) {
            tracing::warn!(backend = self.name(), %why, "backend is down");
            self.recheck.notify_one();
        }
    }

    /// Any answer but a server error will do: a server without `/health` says 404.
    pub async fn check(&self) -> Result<(), SendError> {
        match self.call(Sender::Probe, "/health", None, CHECK_TIMEOUT).await?.status {
            status if status.is_server_error() => {
                Err(SendError::Cut(format!("/health says {status}")))
            }
            _ => Ok(()),
        }
    }
}

/// Keeps one backend's state and profile current, until a reload removes it.
pub async fn monitor(current: Current, id: usize) {
    let mut reprobe_at = None;
    let mut probed_with = None;
    while let Some((shared, backend)) = current.backend(id) {
        // What the probes find depends on these, which a reload can change.
        let model = shared.model.as_ref().map(|model| Arc::as_ptr(model).addr());
        let (entry, is_bypassed) = (&backend.config, shared.config.mode == Mode::Bypass);
        let keys = (entry.probe_key.clone(), entry.api_key.clone());
        let setting = Some((model, is_bypassed, entry.dialect, entry.model.clone(), keys));
        if probed_with != setting {
            probed_with = setting;
            reprobe_at = Some(Instant::now());
        }
        match backend.check().await {
            Err(error) => backend.note_failure(&error),
            Ok(())
                if !backend.health().is_up()
                    && deferred::supersedes(&current, &shared, &backend).await =>
            {
                continue;
            }
            Ok(()) => {
                backend.apply(Event::CheckPassed);
                let is_new = backend.health().condition == Condition::Probing;
                if is_new {
                    backend.tally().logged.clear();
                }
                if is_new || reprobe_at.is_some_and(|at| Instant::now() >= at) {
                    let is_complete = profile::learn(&shared, &backend).await;
                    reprobe_at = (!is_complete).then(|| Instant::now() + REPROBE_INTERVAL);
                }
                if is_new {
                    court::admit(&shared, &backend).await;
                }
            }
        }
        let is_down = backend.state() == State::Down;
        let interval = if is_down { INTERVAL_WHILE_DOWN } else { INTERVAL_WHILE_UP };
        let _ = tokio::time::timeout(interval, backend.recheck.notified()).await;
    }
}
