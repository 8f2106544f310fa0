//! Where a rescue may go, and whether it can be afforded.

use std::sync::Arc;

use super::Ledger;
use crate::backend::{Backend, State};
use crate::failover::{Cause, Remedy};

/// No answer tries more often than this for one choice, however many backends there are.
const MAX_ATTEMPTS_PER_CHOICE: usize = 6;

impl Ledger {
    /// Where a rescue from `current` may go, best first.
    pub fn candidates(&self, current: &Backend, remedy: Remedy) -> Vec<Arc<Backend>> {
        let mut backends = match &self.exchange.asked.pinned_to {
            Some(backend) => vec![Arc::clone(backend)],
            None => self.exchange.shared.fleet.for_rescue(&self.exchange.plan),
        };
        backends.retain(|backend| {
            let is_usable = if backend.id == current.id {
                remedy == Remedy::Nudge
            } else {
                backend.state() != State::Ejected
            };
            is_usable && !self.failed.contains(&backend.id)
        });
        // The origin may be the one at fault.
        backends
            .sort_by_key(|backend| (backend.state() == State::Down, backend.id == self.origin.id));
        backends
    }

    /// Pays for one attempt to take over from `current`. False if it may not be made.
    pub async fn pay(&mut self, current: &Backend, cause: Cause) -> bool {
        self.attempts += 1;
        let shared = &self.exchange.shared;
        if self.attempts > MAX_ATTEMPTS_PER_CHOICE * self.exchange.asked.choices {
            self.missed("attempts");
            return false;
        }
        // A hung backend stalls all of its streams at once, and works on none of them.
        let is_hung = cause == Cause::Stall && self.attempts <= self.exchange.asked.choices;
        // A canary is expected to fail, and must not use up the others' rescues.
        if cause == Cause::Down || is_hung || shared.fleet.is_on_trial(current) {
            return true;
        }
        if shared.budget.spend() {
            self.paid = true;
            return true;
        }
        // A backend that has crashed does no work, so finishing its answers doubles nothing.
        let is_free = matches!(cause, Cause::Cut | Cause::Error) && current.is_gone().await;
        if !is_free {
            self.missed("budget");
        }
        is_free
    }

    /// Records a rescue that wasn't made or didn't work.
    pub fn missed(&self, reason: &'static str) {
        self.exchange.shared.metrics.failed_rescues.count([reason]);
        tracing::debug!(
            request_id = self.exchange.id,
            trace_id = self.exchange.trace_id(),
            reason,
            "a rescue was not possible"
        );
    }
}
