//! Keeps outcomes in the order of their requests, however late they come in.
//!
//! Requests that begin at about the same time form a cohort. The bets are read after each cohort in
//! turn, so one long answer delays nothing but its own outcome.

use std::collections::VecDeque;

use super::bets::{BetParameters, Direction, Wealth};
use super::{Counts, Group, MEASURES, Measure};

/// A cohort lasts this part of the oldest open request's age, which keeps their number below 300.
const COHORTS_PER_AGE: u64 = 32;
/// After so many readings, an outcome that is still open keeps its worst value for good.
const MAX_OPEN_READINGS: u64 = 1 << 15;

/// The logarithm of the wealth for each measure, toward promotion and toward rollback.
pub(super) type LogWealth = [[f64; 2]; MEASURES];
type WealthTable = [[Wealth; 2]; MEASURES];

/// One request's place in a trial.
#[derive(Clone, Copy, Debug)]
pub struct Enrolment {
    cohort: u64,
    pub(super) step: usize,
    pub(super) group: Group,
}

struct Cohort {
    number: u64,
    /// How many readings there had been when it began.
    began_at: u64,
    step: usize,
    parameters: [BetParameters; MEASURES],
    counts: [[Counts; 2]; MEASURES],
}

impl Cohort {
    fn has_open(&self) -> bool {
        self.counts.as_flattened().iter().any(|counts| counts.open > 0)
    }

    /// Promotion needs evidence from `step` alone. Evidence for rollback carries over, and each
    /// cohort brings it some fresh capital, so that a long good start doesn't hide a late fault.
    fn play(&self, wealths: &mut WealthTable, step: usize) {
        let reserve = |cohorts: u64| (1.0 + cohorts as f64).sqrt().recip();
        for (([promotion, rollback], parameters), counts) in
            wealths.iter_mut().zip(self.parameters).zip(&self.counts)
        {
            rollback.invest(reserve(self.number) - reserve(self.number + 1));
            rollback.play(Direction::Rollback, parameters, counts);
            if self.step == step {
                promotion.play(Direction::Promotion, parameters, counts);
            }
        }
    }
}

pub(super) struct Cohorts {
    /// The wealth after every cohort that is no longer in `open`.
    closed: WealthTable,
    open: VecDeque<Cohort>,
    /// Whether the last of `open` takes more requests.
    is_filling: bool,
    begun: u64,
    readings: u64,
    step: usize,
}

impl Cohorts {
    pub fn new(step: usize) -> Self {
        let closed = [[Wealth::NONE; 2]; MEASURES];
        let open = VecDeque::new();
        let mut cohorts = Self { closed, open, is_filling: false, begun: 0, readings: 0, step };
        cohorts.begin_step(step);
        cohorts
    }

    pub fn begin_step(&mut self, step: usize) {
        (self.step, self.is_filling) = (step, false);
        for [promotion, _] in &mut self.closed {
            *promotion = Wealth::NONE;
            promotion.invest(1.0);
        }
    }

    pub fn enrol(
        &mut self,
        group: Group,
        parameters: impl FnOnce() -> [BetParameters; MEASURES],
    ) -> Enrolment {
        if !std::mem::replace(&mut self.is_filling, true) {
            let (number, began_at, step) = (self.begun, self.readings, self.step);
            let counts = Default::default();
            self.open.push_back(Cohort {
                number,
                began_at,
                step,
                parameters: parameters(),
                counts,
            });
            self.begun += 1;
        }
        for counts in self.open.back_mut().into_iter().flat_map(|cohort| &mut cohort.counts) {
            counts[group as usize].open += 1;
        }
        Enrolment { cohort: self.begun - 1, step: self.step, group }
    }

    pub fn record(&mut self, enrolment: Enrolment, measure: Measure, is_bad: Option<bool>) {
        let place =
            self.open.front().and_then(|oldest| enrolment.cohort.checked_sub(oldest.number));
        if let Some(cohort) = place.and_then(|place| self.open.get_mut(place as usize)) {
            let counts = &mut cohort.counts[measure as usize][enrolment.group as usize];
            counts.open = counts.open.saturating_sub(1);
            counts.add(is_bad);
        }
    }

    /// The most wealth that there is at the end of any cohort, from the last closed one on.
    pub fn read(&mut self) -> LogWealth {
        self.readings += 1;
        if let (Some(oldest), Some(newest)) = (self.open.front(), self.open.back()) {
            let age = |cohort: &Cohort| self.readings - cohort.began_at;
            self.is_filling &= age(newest) * COHORTS_PER_AGE < age(oldest);
        }
        while let Some(oldest) = self.open.front()
            && (!oldest.has_open() || self.readings - oldest.began_at > MAX_OPEN_READINGS)
        {
            oldest.play(&mut self.closed, self.step);
            self.open.pop_front();
        }
        self.is_filling &= !self.open.is_empty();

        let mut wealths = self.closed;
        let mut best = wealths.map(|pair| pair.map(|wealth| wealth.total()));
        for cohort in &self.open {
            cohort.play(&mut wealths, self.step);
            for (best, wealth) in best.as_flattened_mut().iter_mut().zip(wealths.as_flattened()) {
                *best = best.max(wealth.total());
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_never_ends_costs_bounded_memory() {
        let parameters = || [BetParameters { share: 0.5, margin: 0.1, centre: 0.0 }; MEASURES];
        let mut cohorts = Cohorts::new(0);
        cohorts.enrol(Group::Stable, parameters);
        let mut most = 0;
        for reading in 0..2000 {
            let enrolment = cohorts.enrol(Group::Canary, parameters);
            Measure::ALL.into_iter().for_each(|measure| cohorts.record(enrolment, measure, None));
            // Reading is slow without optimization, so most of the wait is skipped.
            cohorts.readings += reading / 60;
            cohorts.read();
            most = most.max(cohorts.open.len());
        }
        assert!((100..300).contains(&most), "{most}");
        assert!(cohorts.readings > MAX_OPEN_READINGS && cohorts.open.is_empty());
    }
}
