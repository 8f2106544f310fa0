//! One request's part in the comparison: the coin that routes it, and what became of it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use plumbline_config::{Mode, Plan};
use plumbline_verdict::canary::{Entry, Group, Measure, Trial};

use super::{Phase, lock};
use crate::backend::{Backend, State};
use crate::shared::Shared;

/// What one backend made of a request, before any rescue.
#[derive(Clone, Copy, Default)]
pub struct FirstAttempt {
    pub looped: bool,
    pub failed: bool,
    pub hit_length: bool,
}

impl FirstAttempt {
    /// The worst that happened.
    pub fn name(self) -> &'static str {
        match self {
            Self { looped: true, .. } => "loop",
            Self { failed: true, .. } => "error",
            Self { hit_length: true, .. } => "length",
            _ => "ok",
        }
    }
}

#[derive(Default)]
pub struct Ticket {
    is_for_canary: bool,
    /// `None` if it could not have gone to either group, and so compares nothing.
    enrolment: Option<Enrolment>,
}

struct Enrolment {
    trial: Arc<Mutex<Trial>>,
    entry: Entry,
    canary_id: usize,
    is_recorded: [AtomicBool; Measure::ALL.len()],
}

impl Ticket {
    pub fn draw(shared: &Shared, plan: &Plan) -> Self {
        let is_open = |canary: &&Arc<Backend>| {
            canary.phase.get() == Phase::Running
                && canary.state() == State::Healthy
                && shared.config.mode == Mode::Guard
                && plan.allows(canary.name())
        };
        let Some(canary) = shared.fleet.canary().filter(is_open) else { return Self::default() };
        let Some(trial) = shared.rollout.trial_of(canary) else { return Self::default() };
        let mut stable = shared.fleet.serving().filter(|it| plan.allows(it.name())).peekable();
        let is_pinned = stable.peek().is_none();
        if !stable.any(|backend| backend.state() == State::Healthy) {
            return Self { is_for_canary: is_pinned, enrolment: None };
        }
        let mut locked = lock(&trial);
        let is_for_canary = fastrand::f64() < locked.share();
        let entry = locked.enrol(if is_for_canary { Group::Canary } else { Group::Stable });
        drop(locked);
        let (canary_id, is_recorded) = (canary.id, Default::default());
        Self { is_for_canary, enrolment: Some(Enrolment { trial, entry, canary_id, is_recorded }) }
    }

    pub fn is_for_canary(&self) -> bool {
        self.is_for_canary
    }

    pub fn first_attempt(&self, attempt: FirstAttempt) {
        self.record(Measure::Loops, Some(attempt.looped));
        self.record(Measure::Errors, Some(attempt.failed));
        self.record(Measure::Length, Some(attempt.hit_length));
    }

    pub fn prompt_checked(&self, backend: &Backend, agrees: bool) {
        self.checked(backend, Measure::Prompts, !agrees);
    }

    /// Only for a sample that chance picked.
    pub fn scored(&self, backend: &Backend, is_wrong: bool) {
        self.checked(backend, Measure::Scores, is_wrong);
    }

    /// What a stable backend did in the canary's place is held against neither group.
    fn checked(&self, backend: &Backend, measure: Measure, is_bad: bool) {
        let Some(enrolment) = &self.enrolment else { return };
        let is_of_its_group = (backend.id == enrolment.canary_id) == self.is_for_canary;
        self.record(measure, is_of_its_group.then_some(is_bad));
    }

    fn record(&self, measure: Measure, is_bad: Option<bool>) {
        if let Some(Enrolment { trial, entry, is_recorded, .. }) = &self.enrolment
            && !is_recorded[measure as usize].swap(true, Ordering::Relaxed)
        {
            lock(trial).record(*entry, measure, is_bad);
        }
    }
}

impl Drop for Ticket {
    /// A request that got no answer at all is an error. Clients cause those in both groups alike,
    /// and a canary that refuses or ignores requests must not pass on the few that it answers.
    fn drop(&mut self) {
        self.first_attempt(FirstAttempt { failed: true, ..FirstAttempt::default() });
        self.record(Measure::Prompts, None);
        self.record(Measure::Scores, None);
    }
}
