//! The rollout as `/status` and `/metrics` show it.

use plumbline_fleet::phase::Phase;
use plumbline_verdict::canary::{Direction, Group, Measure, Trial};
use serde_json::{Map, Value, json};

use super::{Rollout, Run, gates};
use crate::context::Audit;

const DIRECTIONS: [(Direction, &str); 2] =
    [(Direction::Promotion, "promotion"), (Direction::Rollback, "rollback")];

impl Run {
    fn pause(&self, audit: &Audit) -> Option<&str> {
        self.unread.as_deref().or_else(|| gates::pause(audit, &self.canary))
    }

    fn share(&self, audit: &Audit, trial: &Trial) -> f64 {
        match self.progress.state {
            Phase::Running if self.pause(audit).is_none() => trial.share(),
            Phase::Running | Phase::RolledBack => 0.0,
            Phase::Promoted => 1.0,
        }
    }

    /// The setting and the measures that keep the step from passing.
    fn awaited(&self, trial: &Trial, waived: &[bool]) -> Vec<&'static str> {
        let is_cleared = |it: Measure| trial.is_cleared(it, waived[it as usize]);
        let measures = Measure::ALL.into_iter().filter(|&it| !is_cleared(it)).map(Measure::name);
        let time = (self.lasted < self.settings.min_step).then_some("min_step");
        time.into_iter().chain(measures).collect()
    }
}

impl Rollout {
    /// The share of the requests that is drawn for a canary on trial.
    pub fn drawn_share(&self, audit: &Audit) -> f64 {
        let slot = self.run.lock();
        let running = slot.as_ref().filter(|run| run.progress.state == Phase::Running);
        running.map_or(0.0, |run| run.share(audit, &run.trial.lock()))
    }

    /// Null without a canary.
    pub fn status(&self, audit: &Audit) -> Value {
        let slot = self.run.lock();
        let Some(run) = slot.as_ref() else { return Value::Null };
        let waived = gates::waived(audit, &run.canary);
        let (trial, progress) = (run.trial.lock(), &run.progress);
        let is_running = progress.state == Phase::Running;
        let describe = |measure: Measure| {
            let mut entry = json!({});
            for group in Group::ALL {
                let (samples, rate) = (trial.samples(measure, group), trial.rate(measure, group));
                entry[group.name()] = json!({"samples": samples, "rate": rate});
            }
            for (direction, name) in DIRECTIONS {
                entry["evidence"][name] = trial.evidence(measure, direction).into();
            }
            (measure.name().to_owned(), entry)
        };
        json!({
            "state": progress.state,
            "canary": progress.canary.name,
            "revision": progress.canary.revision,
            "reason": progress.reason,
            "since": progress.since,
            "step": progress.step,
            "steps": run.settings.steps.len(),
            "share": run.share(audit, &trial),
            "paused": run.pause(audit).filter(|_| is_running),
            "waiting_for": if is_running { run.awaited(&trial, &waived) } else { Vec::new() },
            "saved": self.file.is_saved() && run.unread.is_none(),
            "measures": Map::from_iter(Measure::ALL.map(describe)),
        })
    }

    /// Sets the rollout's gauges, for a scrape.
    pub fn publish(&self, audit: &Audit) {
        let (slot, metrics) = (self.run.lock(), &audit.metrics);
        metrics.rollout_state.clear();
        metrics.rollout_share.clear();
        metrics.rollout_step.clear();
        metrics.rollout_samples.clear();
        metrics.rollout_rate.clear();
        metrics.rollout_evidence.clear();
        let Some(run) = slot.as_ref() else { return };
        let trial = run.trial.lock();
        for phase in Phase::ALL {
            metrics.rollout_state.set([phase.name()], phase == run.progress.state);
        }
        metrics.rollout_share.set([], run.share(audit, &trial));
        metrics.rollout_step.set([], run.progress.step as f64);
        for group in Group::ALL {
            metrics
                .rollout_samples
                .set([group.name()], trial.samples(Measure::Loops, group) as f64);
        }
        for measure in Measure::ALL {
            for group in Group::ALL {
                if let Some(rate) = trial.rate(measure, group) {
                    metrics.rollout_rate.set([measure.name(), group.name()], rate);
                }
            }
            for (direction, name) in DIRECTIONS {
                metrics
                    .rollout_evidence
                    .set([measure.name(), name], trial.evidence(measure, direction));
            }
        }
    }
}
