//! Which backends an answer may still try, and whether that can be afforded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use plumbline_fleet::backend::Backend;
use plumbline_request::fault::{Cause, Fault};
use tokio::time::Instant;

use super::AnswerLog;
use crate::retry_budget::RetryBudget;

/// No answer tries more often than this for one choice, however many backends there are.
const MAX_ATTEMPTS_PER_CHOICE: usize = 6;

/// A response may stay frozen for ever, so a backend that failed to take it over is asked again.
const OFFER_INTERVAL: Duration = Duration::from_secs(30);

/// The request itself may be what freezes a backend, so it isn't offered after every restart.
const MAX_OFFERS_AFTER_OUTAGE: usize = 3;

pub struct Attempts {
    budget: Arc<RetryBudget>,
    /// Backends that failed this request, and how they last did.
    failed: BTreeMap<usize, Cause>,
    /// Backends that could not take over from a frozen response: how often, and when last.
    offered: BTreeMap<usize, (usize, Instant)>,
    made: usize,
    /// Attempts that the budget pays for unless they save the answer.
    unpaid: u64,
}

impl Attempts {
    pub fn new(budget: Arc<RetryBudget>) -> Self {
        budget.earn();
        Self { budget, failed: BTreeMap::new(), offered: BTreeMap::new(), made: 0, unpaid: 0 }
    }

    /// False if it had failed already.
    pub fn rule_out(&mut self, backend: &Backend, cause: Cause) -> bool {
        self.failed.insert(backend.id, cause).is_none()
    }
}

impl AnswerLog {
    /// Whether `backend` may be asked because of `fault`.
    pub fn may_try(&self, backend: &Backend, fault: Fault) -> bool {
        if matches!(fault, Fault::Broken(defect) if self.is_systematic(backend, defect.kind)) {
            return false;
        }
        let offered = self.attempts.offered.get(&backend.id).filter(|_| fault == Fault::Frozen);
        match self.attempts.failed.get(&backend.id) {
            None => offered.is_none_or(|(_, at)| at.elapsed() >= OFFER_INTERVAL),
            // It was only down, and may be back.
            Some(Cause::Down) => {
                !backend.down.is_set()
                    && offered.is_none_or(|&(times, _)| times < MAX_OFFERS_AFTER_OUTAGE)
            }
            Some(_) => false,
        }
    }

    pub fn note_offered(&mut self, backend: &Backend) {
        let times = self.attempts.offered.get(&backend.id).map_or(0, |&(times, _)| times);
        self.attempts.offered.insert(backend.id, (times + 1, Instant::now()));
    }

    /// Counts one attempt to take over from `current`. False if it may not be made.
    pub async fn begin_attempt(&mut self, current: &Backend, fault: Fault) -> bool {
        let (attempts, choices) = (&mut self.attempts, self.exchange.request.info.choices);
        // The first response may win each of these, and must leave enough attempts for a real break.
        if fault == Fault::Frozen {
            return true;
        }
        // The same goes for a loop that isn't proven, but it is paid for.
        attempts.made += usize::from(!matches!(fault, Fault::Loop(alarm) if !alarm.is_proven()));
        if attempts.made > MAX_ATTEMPTS_PER_CHOICE * choices {
            self.missed("attempts");
            return false;
        }
        // A backend that is down or hung works on none of its requests, so moving them doubles nothing.
        let is_idle =
            fault == Fault::Unreachable || (fault == Fault::Stall && attempts.made <= choices);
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

    /// Whether the budget would pay for an attempt now.
    pub fn can_afford_attempt(&self) -> bool {
        self.attempts.budget.allows_attempt()
    }

    /// For an attempt that reached no server, and so cost nothing.
    pub fn waive_attempt(&mut self) {
        self.attempts.unpaid = self.attempts.unpaid.saturating_sub(1);
    }

    pub fn unpaid_attempts(&self) -> u64 {
        self.attempts.unpaid
    }

    /// Has the budget pay for attempts that have not saved the answer: all but the `earlier` ones.
    pub fn pay_for_attempts(&mut self, earlier: u64) {
        let failed = self.attempts.unpaid.saturating_sub(earlier);
        self.attempts.unpaid -= failed;
        self.attempts.budget.pay(failed);
    }

    /// Records a rescue that wasn't made or didn't work.
    pub fn missed(&mut self, reason: &'static str) {
        self.notes.iter_mut().for_each(|notes| notes.miss = Some(reason));
        self.exchange.metrics().failed_rescues.count([reason]);
        let (request_id, trace_id) = (&self.exchange.id, self.exchange.trace_id());
        tracing::debug!(request_id, trace_id, reason, "a rescue was not possible");
    }
}
