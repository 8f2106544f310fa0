//! Which backends an answer may still try, and whether that can be afforded.

use std::sync::Arc;

use plumbline_fleet::backend::Backend;
use plumbline_request::fault::Fault;

use super::AnswerLog;
use crate::retry_budget::RetryBudget;

/// No answer tries more often than this for one choice, however many backends there are.
const MAX_ATTEMPTS_PER_CHOICE: usize = 6;

pub struct Attempts {
    budget: Arc<RetryBudget>,
    /// Backends that broke this request, and aren't asked again.
    failed: Vec<usize>,
    /// Backends that have been offered a frozen response's work. That fault keeps coming.
    offered: Vec<usize>,
    made: usize,
    /// Attempts that the budget pays for unless they save the answer.
    unpaid: u64,
}

impl Attempts {
    pub fn new(budget: Arc<RetryBudget>) -> Self {
        budget.earn();
        Self { budget, failed: Vec::new(), offered: Vec::new(), made: 0, unpaid: 0 }
    }

    /// False if it had failed already.
    pub fn rule_out(&mut self, backend: &Backend) -> bool {
        let is_new = !self.failed.contains(&backend.id);
        self.failed.extend(is_new.then_some(backend.id));
        is_new
    }
}

impl AnswerLog {
    /// Whether `backend` may be asked because of `fault`.
    pub fn may_try(&self, backend: &Backend, fault: Fault) -> bool {
        let Attempts { failed, offered, .. } = &self.attempts;
        !(failed.contains(&backend.id) || (fault == Fault::Frozen && offered.contains(&backend.id)))
    }

    pub fn note_offered(&mut self, backend: &Backend) {
        self.attempts.offered.push(backend.id);
    }

    /// Counts one attempt to take over from `current`. False if it may not be made.
    pub async fn begin_attempt(&mut self, current: &Backend, fault: Fault) -> bool {
        let (attempts, choices) = (&mut self.attempts, self.exchange.request.info.choices);
        attempts.made += 1;
        if attempts.made > MAX_ATTEMPTS_PER_CHOICE * choices {
            self.missed("attempts");
            return false;
        }
        // A backend that is down or hung works on none of its requests, so moving them doubles nothing.
        let is_idle = matches!(fault, Fault::Unreachable | Fault::Frozen)
            || (fault == Fault::Stall && attempts.made <= choices);
        // A canary is expected to fail, and must not use up the others' rescues.
        if is_idle || self.exchange.generation.fleet.is_on_trial(current) {
            return true;
        }
        if attempts.budget.allows_attempt() {
            attempts.unpaid += 1;
            return true;
        }
        let has_crashed =
            matches!(fault, Fault::Cut | Fault::Error | Fault::Aborted) && current.is_gone().await;
        if !has_crashed {
            self.missed("budget");
        }
        has_crashed
    }

    /// For an attempt that reached no server, and so cost nothing.
    pub fn waive_attempt(&mut self) {
        self.attempts.unpaid = self.attempts.unpaid.saturating_sub(1);
    }

    /// Has the budget pay for the attempts so far, which have not saved the answer.
    pub fn pay_for_attempts(&mut self) {
        self.attempts.budget.pay(std::mem::take(&mut self.attempts.unpaid));
    }

    /// Records a rescue that wasn't made or didn't work.
    pub fn missed(&self, reason: &'static str) {
        self.exchange.metrics().failed_rescues.count([reason]);
        let (request_id, trace_id) = (&self.exchange.id, self.exchange.trace_id());
        tracing::debug!(request_id, trace_id, reason, "a rescue was not possible");
    }
}
