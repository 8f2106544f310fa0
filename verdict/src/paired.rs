//! Compares two servers on the same requests. Each bound that it gives is wrong about one time in a hundred.
//!
//! Requests differ far more than servers do, so each is only compared with itself.

use serde::Serialize;

const CHANCE: f64 = 0.01;
/// The standard deviations that go with that.
const DEVIATIONS: f64 = 2.326;
/// So few requests prove nothing, but a server that gets every one of them wrong isn't let through.
const FEWEST_ALL_WRONG: u64 = 3;

/// A figure with its uncertainty. With too few requests it has no bounds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// As measured.
    pub value: f64,
    /// The least that the truth is likely to be.
    pub low: Option<f64>,
    /// The most.
    pub high: Option<f64>,
}

impl Estimate {
    /// Of a share, by Wilson's interval.
    pub fn of_share(count: u64, total: u64) -> Self {
        let (total, square) = (total.max(1) as f64, DEVIATIONS * DEVIATIONS);
        let value = count as f64 / total;
        let centre = (count as f64 + square / 2.0) / (total + square);
        let radius =
            DEVIATIONS * (total * value * (1.0 - value) + square / 4.0).sqrt() / (total + square);
        Self {
            value,
            low: Some((centre - radius).clamp(0.0, value)),
            high: Some((centre + radius).clamp(value, 1.0)),
        }
    }

    /// Of a median, whatever the distribution. `None` without values.
    pub fn of_median(values: &[f64]) -> Option<Self> {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)?;
        let outside = coin_tails(sorted.len() as u64)
            .take_while(|&chance| chance <= CHANCE)
            .count()
            .checked_sub(1);
        Some(Self {
            value: sorted[last / 2].midpoint(sorted[last.div_ceil(2)]),
            low: outside.map(|count| sorted[count]),
            high: outside.map(|count| sorted[last - count]),
        })
    }
}

/// For each request, which of the two servers got it wrong.
#[derive(Clone, Copy, Default)]
pub struct Outcomes([[u64; 2]; 2]);

impl Outcomes {
    /// Takes one request.
    pub fn add(&mut self, first_is_wrong: bool, later_is_wrong: bool) {
        self.0[usize::from(first_is_wrong)][usize::from(later_is_wrong)] += 1;
    }

    /// How many there have been.
    pub fn total(&self) -> u64 {
        self.0.as_flattened().iter().sum()
    }

    /// How many each got wrong, the first server first.
    pub fn wrong(&self) -> [u64; 2] {
        let [[_, only_later], [only_first, both]] = self.0;
        [only_first + both, only_later + both]
    }

    /// By how much the later one's share exceeds the first's, by Agresti and Min's interval.
    pub fn difference(&self) -> Estimate {
        let [[_, only_later], [only_first, _]] = self.0.map(|row| row.map(|count| count as f64));
        let (lead, total) = (only_later - only_first, self.total() as f64 + 2.0);
        let radius =
            DEVIATIONS * (only_later + only_first + 1.0 - lead * lead / total).sqrt() / total;
        let value = lead / self.total().max(1) as f64;
        let bound = |sign: f64| (lead / total + sign * radius).clamp(-1.0, 1.0);
        Estimate { value, low: Some(bound(-1.0).min(value)), high: Some(bound(1.0).max(value)) }
    }

    /// By McNemar's exact test.
    pub fn is_later_worse(&self) -> bool {
        let [[_, only_later], [only_first, _]] = self.0;
        let by_chance = coin_tails(only_first + only_later).nth(only_first as usize);
        by_chance.is_some_and(|chance| chance <= CHANCE)
            || only_later >= self.total().max(FEWEST_ALL_WRONG)
    }
}

/// The chances that so many tosses of a coin give at most no head, at most one, and so on.
fn coin_tails(tosses: u64) -> impl Iterator<Item = f64> {
    let start = (-(tosses as f64) * std::f64::consts::LN_2, 0.0);
    (0..=tosses).scan(start, move |(log_chance, sum), heads| {
        *sum += log_chance.exp();
        *log_chance += ((tosses - heads) as f64 / (heads + 1) as f64).ln();
        Some(*sum)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_are_scipys() {
        let share = Estimate::of_share(3, 40);
        assert!(
            (share.low.unwrap() - 0.02157).abs() < 1e-4
                && (share.high.unwrap() - 0.22973).abs() < 1e-4,
            "{share:?}"
        );
        let median = Estimate::of_median(&Vec::from_iter((1..=100).map(f64::from))).unwrap();
        assert_eq!((median.low, median.value, median.high), (Some(38.0), 50.5, Some(63.0)));
        assert_eq!(Estimate::of_median(&[1.0; 6]).unwrap().low, None);
    }

    #[test]
    fn equal_servers_are_seldom_told_apart_and_a_worse_one_is() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut found_worse = |excess: f64| {
            let is_worse = |_: &usize| {
                let mut outcomes = Outcomes::default();
                for _ in 0..300 {
                    let difficulty = 0.2 * random.f64();
                    outcomes.add(random.f64() < difficulty, random.f64() < difficulty + excess);
                }
                outcomes.is_later_worse()
            };
            (0..2000).filter(is_worse).count()
        };
        assert!(found_worse(0.0) <= 30);
        assert!(found_worse(0.15) >= 1950);
    }
}
