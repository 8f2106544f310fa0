//! Gives a canary a growing share of the requests, and promotes it or rolls it back.
//!
//! ```text
//! running ── passes every step, or the operator says so ──────────▶ promoted
//!    │                                                                ▲ │ the operator
//!    └── is worse, is ejected, or the operator says so ──▶ rolled_back ◀┘
//! ```
//!
//! Requests only draw an `Assignment` and report to it. All else happens on a tick.
//!
//! Locks are taken in the order run, a backend's evidence, trial.

mod assignment;
mod gates;
mod progress;
mod report;
mod timing;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use plumbline_config::{Config, Mode};
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::State;
use plumbline_fleet::phase::Phase;
use plumbline_fleet::state_file::{StateFile, Synced};
use plumbline_verdict::canary::{Decision, Group, Measure, SLOW_SHARE_MARGIN, Trial};

pub(crate) use assignment::Assignment;

use crate::context::{Audit, LatestAudit};
use crate::ejection;
use progress::{Progress, Saved, View, now};
use timing::Timing;

const TICK: Duration = Duration::from_millis(100);
const BY_OPERATOR: &str = "the operator said so";

type Shared<T> = Arc<Mutex<T>>;

/// The rollout's state, which outlives reloads.
pub struct Rollout {
    /// `None` without a canary.
    run: Mutex<Option<Run>>,
    /// That of a canary that has left the configuration, and may come back.
    shelved: Mutex<Option<Progress>>,
    file: StateFile,
}

/// One canary's rollout.
struct Run {
    canary: Arc<Backend>,
    settings: plumbline_config::Rollout,
    progress: Progress,
    /// What the file was last known to say of it.
    seen: Option<Progress>,
    /// Open requests keep the trial that they were drawn for.
    trial: Shared<Trial>,
    timing: Shared<Timing>,
    /// How long this step has been comparing requests.
    lasted: Duration,
    /// What is wrong with the state file. It may hold a rollback, so the canary gets no share.
    unread: Option<String>,
}

impl Rollout {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            run: Mutex::default(),
            shelved: Mutex::default(),
            file: StateFile::new::<Saved>(config),
        }
    }

    /// Moves the rollout along, for ever.
    pub(crate) async fn run(&self, mut latest: LatestAudit) {
        let ticking = async {
            while latest.wait_for(|audit| audit.fleet().canary().is_some()).await.is_ok() {
                let start = tokio::time::Instant::now();
                tokio::time::sleep(TICK).await;
                let audit = Arc::clone(&latest.borrow());
                self.if_running(&audit, |run| self.act_on_ejection(&audit, run));
                self.if_running(&audit, |run| self.review(&audit, run, start.elapsed()));
            }
        };
        let view = || {
            let slot = self.run.lock();
            let run = slot.as_ref().filter(|run| run.unread.is_none())?;
            Some(View { own: run.progress.clone(), seen: run.seen.clone() })
        };
        tokio::join!(ticking, self.file.run(view, |synced| self.take_in(synced)));
    }

    /// Follows another replica's decision. Steps aren't shared: each replica tests its own requests.
    fn take_in(&self, Synced { snapshot: View { own, .. }, merged, is_saved }: Synced<View>) {
        let mut slot = self.run.lock();
        let Some(run) = slot.as_mut().filter(|run| run.progress.canary == own.canary) else {
            return;
        };
        let Some(merged) = merged.as_ref().and_then(|saved| saved.of(&own.canary)) else { return };
        let is_news = merged.state != Phase::Running && *merged != own;
        if is_news && run.progress == own {
            (run.progress, run.seen) = (merged.clone(), Some(merged.clone()));
            run.canary.phase.set(merged.state);
            let (backend, state, reason) = (run.canary.name(), merged.state.name(), &merged.reason);
            tracing::warn!(backend, state, reason, "another replica has decided the rollout");
        } else if is_saved {
            run.seen = Some(own);
        }
    }

    /// Takes in a configuration, before any request sees it.
    pub fn adopt(&self, audit: &Audit) {
        let (mut slot, settings) = (self.run.lock(), &audit.config().rollout);
        let before = slot.take();
        let Some(canary) = audit.fleet().canary() else {
            let mut shelved = self.shelved.lock();
            *shelved = before
                .filter(|run| run.unread.is_none())
                .map(|run| run.progress)
                .or(shelved.take());
            return;
        };
        let run = match before {
            Some(old) if old.canary.id != canary.id => {
                if old.progress.state == Phase::Promoted {
                    tracing::info!(
                        backend = old.canary.name(),
                        "the promoted canary is replaced, so the backends with role \"serve\" serve"
                    );
                }
                self.begin(canary, settings)
            }
            Some(old) if old.unread.is_none() => {
                let is_same_test = (&old.settings.steps, old.settings.margins)
                    == (&settings.steps, settings.margins);
                let new = Run { seen: old.seen, ..Run::new(canary, settings, old.progress) };
                match is_same_test {
                    true => Run { trial: old.trial, timing: old.timing, lasted: old.lasted, ..new },
                    false => new,
                }
            }
            _ => self.begin(canary, settings),
        };
        canary.phase.set(run.progress.state);
        *slot = Some(run);
    }

    /// Goes on from what is remembered of this canary, if anything is.
    fn begin(&self, canary: &Arc<Backend>, settings: &plumbline_config::Rollout) -> Run {
        let (backend, identity, recalled) =
            (canary.name(), canary.identity(), self.file.recall::<Saved>());
        let seen = recalled.iter().flatten().find_map(|saved| saved.of(&identity)).cloned();
        let shelved = self.shelved.lock().take().filter(|progress| progress.canary == identity);
        let view = View { own: shelved.unwrap_or_else(|| Progress::new(identity)), seen: None };
        let progress = seen.as_ref().map_or(&view.own, |theirs| view.prevailing(theirs)).clone();
        let run = Run { seen, ..Run::new(canary, settings, progress) };
        if let Err(error) = recalled {
            let unread =
                format!("{error}. Promote it, roll it back, or remove the file and reload");
            tracing::error!(backend, "the canary gets no share, because {unread}");
            return Run { unread: Some(unread), ..run };
        }
        let (state, step) = (run.progress.state.name(), run.progress.step);
        tracing::info!(backend, state, step, "rollout");
        if !self.file.has_folder() {
            tracing::warn!("without a state_dir, a restart begins the rollout again");
        }
        self.file.note_change();
        run
    }

    fn trial_of(&self, canary: &Backend) -> Option<(Shared<Trial>, Shared<Timing>)> {
        let slot = self.run.lock();
        let run = slot.as_ref().filter(|run| run.canary.id == canary.id && run.unread.is_none())?;
        Some((Arc::clone(&run.trial), Arc::clone(&run.timing)))
    }

    /// Carries out the operator's decision. The error says why it can't be.
    pub async fn order(&self, phase: Phase) -> Result<(), String> {
        self.give_order(phase)?;
        self.file.flush().await;
        match self.run.lock().as_ref().filter(|run| run.progress.state != phase) {
            Some(run) => Err(format!(
                "another replica has just decided otherwise: {}",
                run.progress.reason.as_deref().unwrap_or_default()
            )),
            None => Ok(()),
        }
    }

    fn give_order(&self, phase: Phase) -> Result<(), String> {
        let mut slot = self.run.lock();
        let run = slot.as_mut().ok_or("no backend has role = \"canary\"")?;
        if run.progress.state == phase {
            return Ok(());
        }
        let (name, state) = (run.canary.name(), run.canary.state());
        if phase == Phase::Promoted && state != State::Healthy {
            return Err(format!(
                "`{name}` is {}, and must be healthy to be promoted",
                state.name()
            ));
        }
        self.decide(run, phase, BY_OPERATOR.to_owned());
        Ok(())
    }

    /// Acts on an ejection that no tick has seen yet, and lets decisions reach the disk. So a
    /// decision that has been reported isn't lost in a crash.
    pub async fn catch_up(&self, audit: &Audit) {
        self.if_running(audit, |run| self.act_on_ejection(audit, run));
        self.file.flush().await;
    }

    fn if_running(&self, audit: &Audit, act: impl FnOnce(&mut Run)) {
        let canary = audit.fleet().canary().filter(|_| audit.config().mode == Mode::Guard);
        if let Some(run) = self.run.lock().as_mut()
            && canary.is_some_and(|canary| canary.id == run.canary.id)
            && run.progress.state == Phase::Running
            && run.unread.is_none()
        {
            act(run);
        }
    }

    fn act_on_ejection(&self, audit: &Audit, run: &mut Run) {
        if let Some(reason) = gates::ejection(audit, &run.canary) {
            self.decide(run, Phase::RolledBack, format!("it was ejected: {reason}"));
        }
    }

    fn review(&self, audit: &Audit, run: &mut Run, elapsed: Duration) {
        let is_comparing = gates::pause(audit, &run.canary).is_none();
        run.lasted += if is_comparing { elapsed } else { Duration::ZERO };
        let has_lasted = is_comparing && run.lasted >= run.settings.min_step;
        let waived = gates::waived(audit, &run.canary);
        let trial = Arc::clone(&run.trial);
        let mut trial = trial.lock();
        match trial.review(has_lasted, |measure| waived[measure as usize]) {
            Some(Decision::RollBack(measure)) => {
                let [canary, stable] =
                    Group::ALL.map(|group| 100.0 * trial.rate(measure, group).unwrap_or(0.0));
                let (name, samples) = (measure.name(), trial.samples(measure, Group::Canary));
                let what = if measure.is_timed() { " were slow" } else { "" };
                let reason =
                    format!("{name}: {canary:.1}% of {samples}{what}, against {stable:.1}%");
                self.decide(run, Phase::RolledBack, reason);
            }
            Some(Decision::Promote) => {
                self.decide(run, Phase::Promoted, "it passed every step".to_owned());
            }
            Some(Decision::Advance) => {
                let (step, share) = (trial.step() + 1, trial.share());
                (run.progress.step, run.progress.since) = (step, now());
                run.lasted = Duration::ZERO;
                self.file.note_change();
                tracing::info!(
                    backend = run.canary.name(),
                    step,
                    share,
                    "the canary passed a step"
                );
            }
            None => {
                let is_cleared = |it: Measure| trial.is_cleared(it, waived[it as usize]);
                let mut awaited = Measure::ALL.into_iter().filter(|&it| !is_cleared(it));
                let awaits_scores = awaited.next() == Some(Measure::Scores);
                drop(trial);
                if awaits_scores {
                    ejection::request_exam(audit, &run.canary);
                }
            }
        }
    }

    fn decide(&self, run: &mut Run, phase: Phase, reason: String) {
        run.canary.phase.set(phase);
        let backend = run.canary.name();
        match phase {
            Phase::RolledBack => tracing::warn!(backend, reason, "the canary is rolled back"),
            _ => tracing::info!(backend, reason, "the canary is promoted"),
        }
        let progress = &mut run.progress;
        (progress.state, progress.reason, progress.since) = (phase, Some(reason), now());
        run.unread = None;
        self.file.note_change();
    }
}

impl Run {
    fn new(
        canary: &Arc<Backend>,
        settings: &plumbline_config::Rollout,
        mut progress: Progress,
    ) -> Self {
        let shares: Vec<f64> = settings.steps.iter().map(|share| share.get()).collect();
        let margins = settings.margins;
        let trial = Trial::new(&shares, progress.step.saturating_sub(1), |measure| match measure {
            Measure::Loops => margins.loops.get(),
            Measure::Errors => margins.errors.get(),
            Measure::Length => margins.length.get(),
            Measure::Prompts => margins.prompts.get(),
            Measure::Scores => margins.scores.get(),
            Measure::Broken => margins.broken.get(),
            Measure::FirstToken | Measure::BetweenTokens => SLOW_SHARE_MARGIN,
        });
        progress.step = trial.step() + 1;
        Self {
            canary: Arc::clone(canary),
            settings: settings.clone(),
            progress,
            seen: None,
            trial: Arc::new(Mutex::new(trial)),
            timing: Arc::new(Mutex::new(Timing::new(margins))),
            lasted: Duration::ZERO,
            unread: None,
        }
    }
}
