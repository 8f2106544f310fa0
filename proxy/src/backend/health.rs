//! A backend's state, and whether it is up. Who is admitted or ejected is for `crate::court` to say.
//!
//! ```text
//!          ┌── passes its exam ──▶ healthy ◀── passes an exam ──┐
//! probing ─┤                          │ confirmed conviction    │
//!    ▲     └── fails it ──────────────┴───────────────────▶ ejected
//!    │
//!    └── passes a check ── down ◀── any state: refuses a connection, or fails two checks
//! ```

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use plumbline_config::Mode;

use super::{Backend, SendError, Sender, profile};
use crate::shared::Current;
use crate::{court, deferred};

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const INTERVAL_WHILE_UP: Duration = Duration::from_secs(2);
const INTERVAL_WHILE_DOWN: Duration = Duration::from_millis(250);
/// The wait before probing again a backend whose probes went unanswered.
const REPROBE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Not yet looked at, or just up and being examined.
    Probing,
    Healthy,
    Down,
    /// Up, but its answers are wrong.
    Ejected,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Probing, Self::Healthy, Self::Down, Self::Ejected];

    pub fn name(self) -> &'static str {
        match self {
            Self::Probing => "probing",
            Self::Healthy => "healthy",
            Self::Down => "down",
            Self::Ejected => "ejected",
        }
    }
}

impl Backend {
    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    /// False, and no change, if it has left `from` meanwhile.
    pub fn move_state(&self, from: State, to: State) -> bool {
        self.state.send_if_modified(|state| *state == from && std::mem::replace(state, to) != to)
    }

    /// Waits until its state is one that `accept` likes.
    pub async fn reaches(&self, accept: impl Fn(State) -> bool) {
        let _ = self.state.subscribe().wait_for(|&state| accept(state)).await;
    }

    /// Whether it refuses connections right now, as after a crash.
    pub async fn is_gone(&self) -> bool {
        self.state() == State::Down || {
            let reply = self.call(Sender::Probe, "/health", None, Duration::from_secs(1)).await;
            matches!(
                reply.inspect_err(|error| self.mark_refused(error)),
                Err(SendError::Refused(_))
            )
        }
    }

    pub(super) fn mark_refused(&self, error: &SendError) {
        if matches!(error, SendError::Refused(_)) {
            self.mark_down(error);
        }
    }

    fn mark_down(&self, why: &dyn Display) {
        if self.state.send_replace(State::Down) != State::Down {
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
    let mut failed_last_time = false;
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
            reprobe_at = Some(tokio::time::Instant::now());
        }
        let result = backend.check().await;
        let was_up = matches!(backend.state(), State::Healthy | State::Ejected);
        match &result {
            // One slow or failed check of a busy server is not an outage.
            Err(SendError::Cut(_) | SendError::TimedOut) if was_up && !failed_last_time => {}
            Err(error) => backend.mark_down(error),
            Ok(()) if was_up && reprobe_at.is_none_or(|at| tokio::time::Instant::now() < at) => {}
            Ok(()) if !was_up && deferred::supersedes(&current, &shared, &backend).await => {
                continue;
            }
            Ok(()) => {
                if !was_up {
                    backend.state.send_replace(State::Probing);
                    backend.tally().logged.clear();
                }
                let is_complete = profile::learn(&shared, &backend).await;
                reprobe_at = (!is_complete).then(|| tokio::time::Instant::now() + REPROBE_INTERVAL);
                if !was_up {
                    court::admit(&shared, &backend).await;
                }
            }
        }
        failed_last_time = result.is_err();
        let is_down = backend.state() == State::Down;
        let interval = if is_down { INTERVAL_WHILE_DOWN } else { INTERVAL_WHILE_UP };
        let _ = tokio::time::timeout(interval, backend.recheck.notified()).await;
    }
}
