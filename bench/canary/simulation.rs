//! Made-up traffic, put through the code that decides real rollouts.

use std::collections::VecDeque;

use fastrand::Rng;
use plumbline_verdict::canary::{
    Decision, Enrolment, Group, Latency, Measure, SLOW_SHARE_MARGIN, Trial,
};

/// The chance of each of `Measure::ALL`. The timed ones are drawn as times.
pub type Rates = [f64; 8];

pub const HEALTHY: Rates = [0.005, 0.002, 0.05, 0.0, 0.005, 0.005, 0.0, 0.0];
/// The defaults of `[rollout]`.
pub const STEPS: [f64; 3] = [0.01, 0.1, 0.5];
pub const MARGINS: Rates = [0.02, 0.02, 0.1, 0.02, 0.1, 0.02, SLOW_SHARE_MARGIN, SLOW_SHARE_MARGIN];
const TIME_MARGIN: f64 = 0.25;
/// The share of requests whose first token can be compared.
const FIRST_TURNS: f64 = 0.2;
/// The default of `shadow.sample`.
const SCORED: f64 = 0.01;

#[derive(Clone, Copy)]
pub struct Scenario {
    pub steps: &'static [f64],
    pub stable: Rates,
    /// What the canary adds to each rate.
    pub excess: Rates,
    /// How many times as long the canary takes for the first token, and for the others.
    pub slowdown: [f64; 2],
    /// The canary's requests before either begins.
    pub onset: u64,
    /// The canary's requests that a step's least time amounts to.
    pub min_step: u64,
    /// Whether the stable rates swing between a fifth and three times their value.
    pub drifts: bool,
    /// The reviews that an answer takes: a good one, a bad one at the canary, and a bad stable one.
    pub durations: [usize; 3],
    /// The canary's requests between two reviews.
    pub pace: f64,
    /// The canary's requests after which a rollout is left undecided.
    pub limit: u64,
}

pub const EQUAL: Scenario = Scenario {
    steps: &STEPS,
    stable: HEALTHY,
    excess: [0.0; 8],
    slowdown: [1.0; 2],
    onset: 0,
    min_step: 0,
    drifts: false,
    durations: [0; 3],
    pace: 2.0,
    limit: 30_000,
};

pub fn with(mut rates: Rates, measure: Measure, rate: f64) -> Rates {
    rates[measure as usize] = rate;
    rates
}

struct Run {
    decision: Option<Decision>,
    /// The canary's requests in each step.
    requests: Vec<u64>,
}

pub struct Summary {
    pub promoted: f64,
    pub rolled_back: f64,
    /// The median of the canary's requests, from the onset to the end.
    pub requests: u64,
    /// The median for each step, among the rollouts that passed it.
    pub per_step: Vec<u64>,
}

impl Scenario {
    pub fn worse(self, measure: Measure, by: f64) -> Self {
        Self { excess: with(self.excess, measure, by), ..self }
    }

    pub fn simulate(&self, rollouts: u64) -> Summary {
        let runs: Vec<Run> = (0..rollouts).map(|seed| self.run(Rng::with_seed(seed))).collect();
        let share = |is_counted: fn(&&Run) -> bool| {
            runs.iter().filter(is_counted).count() as f64 / rollouts as f64
        };
        let in_step = |step: usize| {
            let passed = |run: &&Run| {
                run.requests.len() > step + 1 || run.decision == Some(Decision::Promote)
            };
            median(runs.iter().filter(passed).map(|run| run.requests[step]))
        };
        let since_onset = |run: &Run| run.requests.iter().sum::<u64>().saturating_sub(self.onset);
        Summary {
            promoted: share(|run| run.decision == Some(Decision::Promote)),
            rolled_back: share(|run| matches!(run.decision, Some(Decision::RollBack(_)))),
            requests: median(runs.iter().map(since_onset)),
            per_step: (0..self.steps.len()).map(in_step).collect(),
        }
    }

    fn run(&self, mut random: Rng) -> Run {
        let mut trial = Trial::new(self.steps, 0, |measure| MARGINS[measure as usize]);
        let longest = self.durations.into_iter().max().unwrap_or(0);
        let mut due: VecDeque<Vec<(Enrolment, [Option<bool>; 8])>> =
            vec![vec![]; longest + 1].into();
        let (mut requests, mut total, mut swing) = (vec![0], 0, 1.0);
        let mut latencies = [0.05, 0.002].map(|slack| Latency::new(TIME_MARGIN, slack));
        while total < self.limit {
            if self.drifts && random.f64() < 0.02 {
                swing = if swing < 1.0 { 3.0 } else { 0.2 };
            }
            for _ in 0..(self.pace / trial.share()).ceil() as u64 {
                let is_canary = random.f64() < trial.share();
                let group = if is_canary { Group::Canary } else { Group::Stable };
                let enrolment = trial.enrol(group);
                total += u64::from(is_canary);
                requests[trial.step()] += u64::from(is_canary);
                let excess = if is_canary && total > self.onset { self.excess } else { [0.0; 8] };
                let mut outcomes: [_; 8] = std::array::from_fn(|at| {
                    Some(random.f64() < self.stable[at] * swing + excess[at])
                });
                outcomes[Measure::Scores as usize].take_if(|_| random.f64() >= SCORED);
                let kind = match outcomes.contains(&Some(true)) {
                    false => 0,
                    true if is_canary => 1,
                    true => 2,
                };
                // The median in seconds, the factor by which times spread each way, and the share that is timed.
                let kinds = [
                    (Measure::FirstToken, 1.0, 5f64, FIRST_TURNS),
                    (Measure::BetweenTokens, 0.03, 1.5, 1.0),
                ];
                for (at, (measure, median, spread, share)) in kinds.into_iter().enumerate() {
                    let (seconds, is_timed) =
                        (median * spread.powf(2.0 * random.f64() - 1.0), random.f64() < share);
                    let factor =
                        if is_canary && total > self.onset { self.slowdown[at] } else { 1.0 };
                    let limit = latencies[at].limit(group).filter(|_| is_timed);
                    outcomes[measure as usize] = limit.map(|limit| seconds * factor > limit);
                    if is_timed && !is_canary && (limit.is_none() || random.f64() < trial.share()) {
                        latencies[at].learn(seconds);
                    }
                }
                due[self.durations[kind]].push((enrolment, outcomes));
            }
            for (enrolment, outcomes) in due[0].drain(..) {
                for (measure, is_bad) in Measure::ALL.into_iter().zip(outcomes) {
                    trial.record(enrolment, measure, is_bad);
                }
            }
            due.rotate_left(1);
            match trial.review(requests[trial.step()] >= self.min_step, |_| true) {
                None => {}
                Some(Decision::Advance) => requests.push(0),
                decision => return Run { decision, requests },
            }
        }
        Run { decision: None, requests }
    }
}

fn median(values: impl Iterator<Item = u64>) -> u64 {
    let mut values: Vec<u64> = values.collect();
    values.sort_unstable();
    values.get(values.len() / 2).copied().unwrap_or(0)
}
