//! Checks whether a backend is up, and puts all events through its state machine.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use plumbline_net::client::SendError;
use plumbline_protocol::chat;
use plumbline_protocol::dialect::DialectTable;
use plumbline_protocol::json::RequestJson;
use serde_json::json;
use tokio::time::Instant;

use super::{Backend, BackendState, Credentials};
use crate::health::{Condition, Event, Health, State};

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
/// For a `/health` that waits for the scheduler. SGLang's gives up by itself after 20 s.
const SLOW_CHECK_TIMEOUT: Duration = Duration::from_secs(30);
/// For a question that a client waits for. A dead server answers at once.
const QUICK_TIMEOUT: Duration = Duration::from_secs(1);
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
            let reply = self.call(Credentials::Probe, "/health", None, QUICK_TIMEOUT).await;
            match reply.inspect_err(|error| self.mark_refused(error)) {
                Ok(reply) => reply.status.is_server_error(),
                Err(error) => matches!(error, SendError::Refused(_)),
            }
        }
    }

    /// Whether a refusal that has just come is its own failure. `model` is its name for the model.
    /// Refusals that come together share one question.
    pub async fn is_dead(&self, model: &str) -> bool {
        if self.dialect().has_slow_health() {
            return false;
        }
        let (now, mut last) = (Instant::now(), self.last_seen_dead.lock().await);
        if let Some((_, is_dead)) = last.filter(|&(asked_at, _)| asked_at >= now) {
            return is_dead;
        }
        let asked_at = Instant::now();
        let is_dead = self.is_gone().await || self.refuses_everything(model).await;
        *last = Some((asked_at, is_dead));
        is_dead
    }

    /// Whether it now refuses a request of the kind that it answered when it was probed.
    async fn refuses_everything(&self, model: &str) -> bool {
        if !(self.dialect().refuses_when_dead() && self.profile().answers_probes) {
            return false;
        }
        let messages = json!([{"role": "user", "content": "Hello"}]);
        let request = json!({"model": model, "messages": messages, "max_tokens": 1});
        let request = RequestJson::from_value(&request);
        let reply = self.call(Credentials::Probe, chat::PATH, Some(&request), QUICK_TIMEOUT).await;
        reply.is_ok_and(|reply| reply.status == 400 || reply.status.is_server_error())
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
        let start = Instant::now();
        let mut asking = pin!(self.call(Credentials::Probe, "/health", None, SLOW_CHECK_TIMEOUT));
        let reply = match tokio::time::timeout(CHECK_TIMEOUT, &mut asking).await {
            Ok(reply) => reply,
            Err(_) if self.was_short_since(start) || self.is_only_busy().await => asking.await,
            Err(_) => Err(SendError::TimedOut),
        };
        match reply?.status {
            status if status.is_server_error() => {
                Err(SendError::Cut(format!("/health says {status}")))
            }
            _ => Ok(()),
        }
    }

    /// Whether its `/health` is one that waits for the scheduler, and the rest of it answers.
    async fn is_only_busy(&self) -> bool {
        let dialect = self.profile().dialect;
        dialect.is_none_or(DialectTable::has_slow_health) && {
            let reply = self.call(Credentials::Probe, "/v1/models", None, QUICK_TIMEOUT).await;
            reply.is_ok_and(|reply| dialect.is_some() || reply.mentions("\"sglang\""))
        }
    }
}
