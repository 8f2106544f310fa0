//! The test itself: bets on which group each outcome comes from.
//!
//! A coin with a known bias `p` sends each request to the canary (`z = 1`) or not. For an outcome
//! `y` of 0 or 1, and any `centre` that is fixed beforehand,
//!
//! ```text
//! (y − centre − offset · z) · (z − p) / (p · (1 − p))
//! ```
//!
//! has the mean "canary's rate − stable rate − offset", whatever this request's own chance of going
//! wrong is. So the coin alone makes a bet on it fair, and neither drift nor a high base rate can
//! tilt it. By Ville's inequality, a fair bettor's wealth ever grows `n`-fold with chance `1 / n`.

use super::{Counts, Group};

/// The part of its wealth that each bettor loses on the worst outcome. Large bets find a gross
/// difference soon, and small ones find a slight difference at all.
const BET_FRACTIONS: [f64; 8] = [0.9, 0.6, 0.3, 0.15, 0.07, 0.03, 0.01, 0.003];
/// The canary is rolled back for being worse by this part of the margin. With none, enough traffic
/// would prove a difference that nobody minds.
const ROLLBACK_OFFSET: f64 = 0.25;

/// What a bettor wins by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The canary being worse by less than the margin.
    Promotion,
    /// Its being worse.
    Rollback,
}

/// All that the bets on a request depend on. It is fixed before the coin is tossed.
#[derive(Clone, Copy)]
pub(super) struct BetParameters {
    pub share: f64,
    pub margin: f64,
    /// A guess at the base rate. A good one removes noise, and a bad one only costs time.
    pub centre: f64,
}

impl BetParameters {
    /// The winnings on a good and on a bad outcome in `group`, for a stake of 1.
    fn payoffs(self, direction: Direction, group: Group) -> [f64; 2] {
        let (sign, offset) = match direction {
            Direction::Promotion => (-1.0, self.margin),
            Direction::Rollback => (1.0, self.margin * ROLLBACK_OFFSET),
        };
        [0.0, 1.0].map(|outcome| match group {
            Group::Canary => sign * (outcome - self.centre - offset) / self.share,
            Group::Stable => sign * (self.centre - outcome) / (1.0 - self.share),
        })
    }
}

/// The logarithm of each bettor's wealth. They share a capital of 1.
#[derive(Clone, Copy)]
pub(super) struct Wealth([f64; BET_FRACTIONS.len()]);

impl Wealth {
    pub const NONE: Self = Self([f64::NEG_INFINITY; BET_FRACTIONS.len()]);

    /// Hands out a part of the capital.
    pub fn invest(&mut self, part: f64) {
        let each = (part / BET_FRACTIONS.len() as f64).ln();
        for wealth in &mut self.0 {
            *wealth = log_sum(*wealth, each);
        }
    }

    /// Plays these requests. One that is still open counts as its worst outcome: answers don't end
    /// in the order of their coins, and the faster group must gain nothing by that.
    pub fn play(&mut self, direction: Direction, parameters: BetParameters, counts: &[Counts; 2]) {
        let payoffs = Group::ALL.map(|group| parameters.payoffs(direction, group));
        let worst_loss = -payoffs.as_flattened().iter().copied().fold(0.0, f64::min);
        for (&[if_good, if_bad], counts) in payoffs.iter().zip(counts) {
            let if_open = if_good.min(if_bad).min(0.0);
            let plays = [(counts.good, if_good), (counts.bad, if_bad), (counts.open, if_open)];
            for (times, payoff) in plays.into_iter().filter(|&(times, _)| times > 0) {
                for (wealth, fraction) in self.0.iter_mut().zip(BET_FRACTIONS) {
                    *wealth += times as f64 * (fraction * payoff / worst_loss).ln_1p();
                }
            }
        }
    }

    /// The logarithm of what they have together.
    pub fn total(&self) -> f64 {
        self.0.iter().copied().fold(f64::NEG_INFINITY, log_sum)
    }
}

/// `ln(eᵃ + eᵇ)`, without overflow.
fn log_sum(a: f64, b: f64) -> f64 {
    let (low, high) = (a.min(b), a.max(b));
    if low == f64::NEG_INFINITY { high } else { high + (low - high).exp().ln_1p() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean wealth after one request, over the coin and the outcome.
    fn mean_wealth(
        direction: Direction,
        parameters: BetParameters,
        canary: f64,
        stable: f64,
    ) -> f64 {
        let groups = [(parameters.share, canary), (1.0 - parameters.share, stable)];
        let mut mean = 0.0;
        for (group, (share, rate)) in groups.into_iter().enumerate() {
            for (bad, chance) in [(0, 1.0 - rate), (1, rate)] {
                let mut counts = [Counts::default(); 2];
                counts[group] = Counts { good: 1 - bad, bad, open: 0 };
                let mut wealth = Wealth::NONE;
                wealth.invest(1.0);
                wealth.play(direction, parameters, &counts);
                mean += share * chance * wealth.total().exp();
            }
        }
        mean
    }

    #[test]
    fn every_bet_is_exactly_fair_at_its_boundary() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (share, margin) = (0.001 + 0.9 * random.f64(), 0.001 + 0.5 * random.f64());
            let parameters = BetParameters { share, margin, centre: random.f64() };
            let stable = random.f64() * (1.0 - margin);
            for (direction, offset) in
                [(Direction::Promotion, margin), (Direction::Rollback, margin * ROLLBACK_OFFSET)]
            {
                let mean = mean_wealth(direction, parameters, stable + offset, stable);
                assert!((mean - 1.0).abs() < 1e-9, "{direction:?} {mean}");
            }
            assert!(mean_wealth(Direction::Rollback, parameters, stable, stable) < 1.0);
        }
    }
}
