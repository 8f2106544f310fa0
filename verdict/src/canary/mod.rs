//! Compares a canary with the stable backends, by tests that stay valid however often they are read.
//!
//! The caller tosses a coin for each request, with [`Trial::share`] as the canary's chance, and
//! enrols it. Outcomes are recorded as they come in, and [`Trial::review`] decides.
//!
//! ```
//! use plumbline_verdict::canary::{Decision, Group, Measure, Trial};
//!
//! let mut trial = Trial::new(&[0.1, 0.5], 0, |_| 0.02);
//! for request in 0..100 {
//!     let group = if request % 10 == 0 { Group::Canary } else { Group::Stable };
//!     let enrolment = trial.enrol(group);
//!     for measure in Measure::ALL {
//!         trial.record(enrolment, measure, Some(measure == Measure::Loops && group == Group::Canary));
//!     }
//! }
//! assert_eq!(trial.review(true, |_| false), Some(Decision::RollBack(Measure::Loops)));
//! ```

mod bets;
mod cohorts;
mod latency;

pub use bets::Direction;
pub use cohorts::Enrolment;
pub use latency::{Latency, SLOW_SHARE_MARGIN};

use bets::BetParameters;
use cohorts::{Cohorts, LogWealth};

const MEASURES: usize = Measure::ALL.len();
/// The chance that a canary which is no worse is ever rolled back, on any measure.
const FALSE_ROLLBACKS: f64 = 0.01;
/// The chance that one which is worse by a margin passes a step.
const FALSE_PASSES: f64 = 0.05;
/// A comparison needs both groups.
const LARGEST_SHARE: f64 = 0.9;
/// With so many of the canary's times in one step, a timed measure needs proof.
const ENOUGH_TIMES: u64 = 30;
/// Keeps every payoff finite.
const SMALLEST_FRACTION: f64 = 1e-6;

/// Something that can go wrong with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    /// The first attempt looped.
    Loops,
    /// It failed.
    Errors,
    /// It hit the length limit.
    Length,
    /// Its prompt was not the canonical one.
    Prompts,
    /// The reference found it wrong.
    Scores,
    /// Its answer was broken, as by a bad tool call.
    Broken,
    /// Its first token was slow, by [`Latency`].
    FirstToken,
    /// Its later tokens were.
    BetweenTokens,
}

impl Measure {
    /// In the order of their discriminants.
    pub const ALL: [Self; 8] = [
        Self::Loops,
        Self::Errors,
        Self::Length,
        Self::Prompts,
        Self::Scores,
        Self::Broken,
        Self::FirstToken,
        Self::BetweenTokens,
    ];

    /// What settings, metrics and logs call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Loops => "loops",
            Self::Errors => "errors",
            Self::Length => "length",
            Self::Prompts => "prompts",
            Self::Scores => "scores",
            Self::Broken => "broken",
            Self::FirstToken => "first_token",
            Self::BetweenTokens => "between_tokens",
        }
    }

    /// Whether only some requests are checked for it.
    pub fn is_sampled(self) -> bool {
        matches!(self, Self::Prompts | Self::Scores) || self.is_timed()
    }

    /// Whether it is about speed.
    pub fn is_timed(self) -> bool {
        matches!(self, Self::FirstToken | Self::BetweenTokens)
    }
}

/// Where the coin sent a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    /// To the backend on trial.
    Canary,
    /// To the others.
    Stable,
}

impl Group {
    /// In the order of their discriminants.
    pub const ALL: [Self; 2] = [Self::Canary, Self::Stable];

    /// What metrics call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Canary => "canary",
            Self::Stable => "stable",
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Counts {
    good: u64,
    bad: u64,
    /// Not known yet.
    open: u64,
}

impl Counts {
    fn add(&mut self, is_bad: Option<bool>) {
        self.good += u64::from(is_bad == Some(false));
        self.bad += u64::from(is_bad == Some(true));
    }
}

/// What a review found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// The step is passed, and the next has begun.
    Advance,
    /// The last step is passed.
    Promote,
    /// The canary is worse on this measure.
    RollBack(Measure),
}

/// One canary's way through its steps.
pub struct Trial {
    shares: Vec<f64>,
    step: usize,
    margins: [f64; MEASURES],
    cohorts: Cohorts,
    /// This step's outcomes.
    counts: [[Counts; 2]; MEASURES],
    /// The stable group's latest known rates.
    centres: [f64; MEASURES],
    log_wealth: LogWealth,
}

impl Trial {
    /// Begins at `step`, counted from 0. A share above 0.9 is taken as 0.9.
    pub fn new(shares: &[f64], step: usize, margin: impl Fn(Measure) -> f64) -> Self {
        let step = step.min(shares.len().saturating_sub(1));
        Self {
            shares: shares.to_vec(),
            step,
            margins: Measure::ALL.map(|measure| margin(measure).clamp(SMALLEST_FRACTION, 1.0)),
            cohorts: Cohorts::new(step),
            counts: Default::default(),
            centres: [0.0; MEASURES],
            log_wealth: Default::default(),
        }
    }

    /// The step that it is in, counted from 0.
    pub fn step(&self) -> usize {
        self.step
    }

    /// The chance with which the next request must go to the canary.
    pub fn share(&self) -> f64 {
        self.shares.get(self.step).unwrap_or(&0.0).clamp(SMALLEST_FRACTION, LARGEST_SHARE)
    }

    /// Enters a request as it begins. Each measure is then to be recorded for it, once.
    pub fn enrol(&mut self, group: Group) -> Enrolment {
        let share = self.share();
        self.cohorts.enrol(group, || {
            std::array::from_fn(|at| BetParameters {
                share,
                margin: self.margins[at],
                centre: self.centres[at],
            })
        })
    }

    /// Takes one outcome. `None` says that the request was not checked for it.
    pub fn record(&mut self, enrolment: Enrolment, measure: Measure, is_bad: Option<bool>) {
        self.cohorts.record(enrolment, measure, is_bad);
        if enrolment.step == self.step {
            self.counts[measure as usize][enrolment.group as usize].add(is_bad);
        }
    }

    /// Weighs what is known. It is meant to be called a few times a second.
    ///
    /// `has_lasted` says that the step's least time is over, and `is_vouched` is as for
    /// [`Self::is_cleared`].
    pub fn review(
        &mut self,
        has_lasted: bool,
        is_vouched: impl Fn(Measure) -> bool,
    ) -> Option<Decision> {
        self.log_wealth = self.cohorts.read();
        self.centres = Measure::ALL.map(|measure| {
            self.rate(measure, Group::Stable).unwrap_or(self.centres[measure as usize])
        });
        let is_worse = |&measure: &Measure| self.evidence(measure, Direction::Rollback) >= 1.0;
        if let Some(measure) = Measure::ALL.into_iter().find(is_worse) {
            return Some(Decision::RollBack(measure));
        }
        let is_cleared = |measure| self.is_cleared(measure, is_vouched(measure));
        if !has_lasted || !Measure::ALL.into_iter().all(is_cleared) {
            return None;
        }
        if self.step + 1 >= self.shares.len() {
            return Some(Decision::Promote);
        }
        self.step += 1;
        self.cohorts.begin_step(self.step);
        self.counts = Default::default();
        self.log_wealth = self.cohorts.read();
        Some(Decision::Advance)
    }

    /// Whether a measure lets the step pass.
    ///
    /// A sampled one may see too few requests to prove anything. Then it is enough that a probe
    /// vouches for the canary, and that such samples as there are don't look worse by the margin.
    pub fn is_cleared(&self, measure: Measure, is_vouched: bool) -> bool {
        let [canary, stable] = Group::ALL.map(|group| self.rate(measure, group));
        let excess = canary.unwrap_or(0.0) - stable.unwrap_or(0.0);
        let can_prove = measure.is_timed() && self.samples(measure, Group::Canary) >= ENOUGH_TIMES;
        let is_vouched = is_vouched && !can_prove;
        (canary.is_some() && self.evidence(measure, Direction::Promotion) >= 1.0)
            || (measure.is_sampled() && is_vouched && excess < self.margins[measure as usize])
    }

    /// How near the last review was to a decision, from 0 to 1.
    pub fn evidence(&self, measure: Measure, direction: Direction) -> f64 {
        // A step needs every measure, so their chances of error don't add up. Any one rolls back.
        let chance = match direction {
            Direction::Promotion => FALSE_PASSES,
            Direction::Rollback => FALSE_ROLLBACKS / MEASURES as f64,
        };
        (self.log_wealth[measure as usize][direction as usize].max(0.0) / -chance.ln()).min(1.0)
    }

    /// How many outcomes this step has.
    pub fn samples(&self, measure: Measure, group: Group) -> u64 {
        let counts = self.counts[measure as usize][group as usize];
        counts.good + counts.bad
    }

    /// The share of them that is bad.
    pub fn rate(&self, measure: Measure, group: Group) -> Option<f64> {
        let (bad, samples) =
            (self.counts[measure as usize][group as usize].bad, self.samples(measure, group));
        (samples > 0).then(|| bad as f64 / samples as f64)
    }
}
