//! One request's part in the comparison: the draw that routes it, and what became of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use plumbline_config::{Mode, Role};
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::State;
use plumbline_fleet::phase::Phase;
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::{FirstAttempt, Outcome, Report};
use plumbline_verdict::canary::{Enrolment, Group, Measure, Trial};

use super::Rollout;
use super::timing::{Limits, Timing};

/// Each check that a request waits for holds a copy.
#[derive(Clone, Default)]
pub struct Assignment {
    is_for_canary: bool,
    /// `None` if it could not have gone to either group, and so compares nothing.
    participant: Option<Arc<Participant>>,
}

struct Participant {
    trial: Arc<Mutex<Trial>>,
    enrolment: Enrolment,
    timing: Arc<Mutex<Timing>>,
    limits: Limits,
    canary_id: usize,
    is_recorded: [AtomicBool; Measure::ALL.len()],
}

impl Assignment {
    pub fn draw(rollout: &Rollout, exchange: &Exchange) -> Self {
        let Exchange { generation, plan, .. } = exchange;
        let is_open = |canary: &&Arc<Backend>| {
            canary.phase.get() == Phase::Running
                && canary.state() == State::Healthy
                && generation.config.mode == Mode::Guard
                && plan.mode == Mode::Guard
                && plan.allows(canary.name())
        };
        let Some(canary) = generation.fleet.canary().filter(is_open) else {
            return Self::default();
        };
        let Some((trial, timing)) = rollout.trial_of(canary) else { return Self::default() };
        let mut stable = generation.fleet.serving().filter(|it| plan.allows(it.name())).peekable();
        let is_pinned = stable.peek().is_none();
        if !stable.any(|backend| backend.state() == State::Healthy) {
            return Self { is_for_canary: is_pinned, participant: None };
        }
        let mut locked = trial.lock();
        let is_for_canary = fastrand::f64() < locked.share();
        let group = if is_for_canary { Group::Canary } else { Group::Stable };
        let enrolment = locked.enrol(group);
        drop(locked);
        let limits = timing.lock().enrol(&exchange.request.info, group);
        let (canary_id, is_recorded) = (canary.id, Default::default());
        Self {
            is_for_canary,
            participant: Some(Arc::new(Participant {
                trial,
                enrolment,
                timing,
                limits,
                canary_id,
                is_recorded,
            })),
        }
    }

    pub fn is_for_canary(&self) -> bool {
        self.is_for_canary
    }

    pub fn concluded(&self, report: &Report<'_>) {
        let Some(participant) = &self.participant else { return };
        // A failure with no backend's attempt behind it is the proxy's own.
        let is_own_failure = report.outcome == Outcome::Failed && report.first_attempt.is_none();
        if is_own_failure
            || report.was_busy
            || !self.is_of_its_group(participant, report.first_tried)
        {
            participant.first_attempt(None);
        } else if report.first_attempt.is_some() {
            participant.first_attempt(report.first_attempt);
            let (limits, times) = (participant.limits, report.times);
            let is_slow = |seconds: Option<f64>, limit: Option<f64>| Some(seconds? > limit?);
            participant.record(Measure::FirstToken, is_slow(times.first_token, limits.first_token));
            participant.record(
                Measure::BetweenTokens,
                is_slow(times.between_tokens, limits.between_tokens),
            );
            if !self.is_for_canary {
                participant.timing.lock().learn(limits, times.first_token, times.between_tokens);
            }
        }
        participant.record(Measure::FirstToken, None);
        participant.record(Measure::BetweenTokens, None);
    }

    pub fn prompt_checked(&self, backend: &Backend, agrees: bool) {
        self.checked(backend, Measure::Prompts, !agrees);
    }

    /// Only for a sample that chance picked.
    pub fn scored(&self, backend: &Backend, is_wrong: bool) {
        self.checked(backend, Measure::Scores, is_wrong);
    }

    fn checked(&self, backend: &Backend, measure: Measure, is_bad: bool) {
        let Some(participant) = &self.participant else { return };
        participant.record(measure, self.is_of_its_group(participant, backend).then_some(is_bad));
    }

    /// What a fallback or the other group did in a backend's place counts for neither group.
    fn is_of_its_group(&self, participant: &Participant, backend: &Backend) -> bool {
        match self.is_for_canary {
            true => backend.id == participant.canary_id,
            false => backend.config.role == Role::Serve,
        }
    }
}

impl Participant {
    /// `None` leaves the request out of the comparison.
    fn first_attempt(&self, attempt: Option<FirstAttempt>) {
        self.record(Measure::Loops, attempt.map(|it| it.looped));
        self.record(Measure::Errors, attempt.map(|it| it.failed));
        self.record(Measure::Length, attempt.map(|it| it.hit_length));
        self.record(Measure::Broken, attempt.map(|it| it.is_broken));
    }

    fn record(&self, measure: Measure, is_bad: Option<bool>) {
        if !self.is_recorded[measure as usize].swap(true, Ordering::Relaxed) {
            self.trial.lock().record(self.enrolment, measure, is_bad);
        }
    }
}

impl Drop for Participant {
    /// A request that got no answer at all is an error. Clients cause those in both groups alike,
    /// and a canary that refuses or ignores requests must not pass on the few that it answers.
    fn drop(&mut self) {
        self.first_attempt(Some(FirstAttempt { failed: true, ..FirstAttempt::default() }));
        Measure::ALL.into_iter().for_each(|measure| self.record(measure, None));
    }
}
