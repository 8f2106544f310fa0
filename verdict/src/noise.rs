//! How far a healthy backend's logprobs lie from the reference's.
//!
//! The *error* at one position is the largest difference among the backend's five likeliest tokens.
//! Errors are about log-normal, and a router's ties add a longer tail. So they are described by
//! quantiles, which no single tie can move.

/// Below the first few candidates, bf16 rounding dominates a difference of logprobs.
pub(crate) const COMPARED_TOKENS: usize = 5;
/// Smaller errors count as this, since even fp32 servers sum in another order than we do.
const SMALLEST_ERROR: f64 = 0.01;
/// The standard deviation of an error's logarithm, rounded up.
const SPREAD: f64 = 0.8;
/// No two servers round alike, so measured noise is taken to be this much larger.
const MARGIN: f64 = 1.2;

/// The distribution of a healthy backend's errors, in nats.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Noise {
    /// Half of them are smaller.
    pub typical: f64,
    /// Nine in ten are.
    pub high: f64,
    /// 99 in 100 are.
    pub tolerance: f64,
}

impl Noise {
    /// For bf16, fp16 and fp32, where nothing is known of the model.
    pub const BITS_16: Self = Self::within(0.5);
    /// For 8 bits, likewise.
    pub const BITS_8: Self = Self::within(1.2);
    /// For 4 bits, likewise.
    pub const BITS_4: Self = Self::within(6.0);

    /// What goes with a tolerance that an operator has set.
    pub const fn within(tolerance: f64) -> Self {
        let tolerance = tolerance.max(0.05);
        Self { typical: 0.3 * tolerance, high: 0.6 * tolerance, tolerance }
    }

    /// The least tolerance for which [`Self::within`] allows all of this.
    pub fn covering_tolerance(self) -> f64 {
        let unit = Self::within(1.0);
        (self.typical / unit.typical).max(self.high / unit.high).max(self.tolerance)
    }

    /// What allows both.
    pub fn max(self, other: Self) -> Self {
        Self {
            typical: self.typical.max(other.typical),
            high: self.high.max(other.high),
            tolerance: self.tolerance.max(other.tolerance),
        }
    }

    /// With every error so many times as large.
    pub fn times(self, factor: f64) -> Self {
        let [typical, high, tolerance] =
            [self.typical, self.high, self.tolerance].map(|nats| nats * factor);
        Self { typical, high, tolerance }
    }
}

/// The error at one position. Both lists are best first, and a token that the reference doesn't
/// list is given the benefit of the doubt.
pub fn position_error<T: PartialEq>(backend: &[(T, f64)], reference: &[(T, f64)]) -> Option<f64> {
    let last = reference.last()?.1;
    let error = |(token, logprob): &(T, f64)| match reference.iter().find(|it| it.0 == *token) {
        // Servers write minus infinity as a huge number.
        Some((_, expected)) => (logprob.max(-100.0) - expected.max(-100.0)).abs(),
        None => (logprob - last).max(0.0),
    };
    backend.iter().take(COMPARED_TOKENS).map(error).reduce(f64::max)
}

const BINS_PER_OCTAVE: f64 = 16.0;
const BINS: usize = 14 * BINS_PER_OCTAVE as usize;
/// At this many errors, all weigh half as much, so that the counts follow the traffic.
const MEMORY: f64 = 100_000.0;
/// A quantile is read no nearer to the end than this many errors.
const OUTLIERS: f64 = 3.0;

/// Errors that have been seen, in constant memory.
#[derive(Clone, Debug)]
pub struct ErrorCounts([f64; BINS]);

impl Default for ErrorCounts {
    fn default() -> Self {
        Self([0.0; BINS])
    }
}

impl Extend<f64> for ErrorCounts {
    fn extend<I: IntoIterator<Item = f64>>(&mut self, errors: I) {
        for error in errors {
            let bin = ((error / SMALLEST_ERROR).log2() * BINS_PER_OCTAVE).ceil() as usize;
            self.0[bin.min(BINS - 1)] += 1.0;
        }
        if self.count() > MEMORY {
            self.0.iter_mut().for_each(|count| *count /= 2.0);
        }
    }
}

impl FromIterator<f64> for ErrorCounts {
    fn from_iter<I: IntoIterator<Item = f64>>(errors: I) -> Self {
        let mut counts = Self::default();
        counts.extend(errors);
        counts
    }
}

impl ErrorCounts {
    /// How many there are.
    pub fn count(&self) -> f64 {
        self.0.iter().sum()
    }

    /// The noise to allow for them, with room for other servers and for how few they are.
    pub fn noise(&self) -> Option<Noise> {
        Some(self.quantiles()?.times(MARGIN * (SPREAD / self.count().sqrt()).exp()))
    }

    /// The same without any room.
    pub fn quantiles(&self) -> Option<Noise> {
        let count = self.count();
        let typical = self.exceeded_by(count / 2.0)?;
        let at = |share: f64| self.exceeded_by((share * count).max(OUTLIERS)).unwrap_or(0.0);
        // A few errors don't reach the tail, which is never thinner than this.
        let high = at(0.1).max(2.0 * typical);
        Some(Noise { typical, high, tolerance: at(0.01).max(1.7 * high) })
    }

    fn exceeded_by(&self, mut count: f64) -> Option<f64> {
        let bin = self.0.iter().rposition(|&in_bin| {
            count -= in_bin;
            count < 0.0
        });
        bin.map(|bin| SMALLEST_ERROR * (bin as f64 / BINS_PER_OCTAVE).exp2())
    }
}

/// The geometric mean of errors.
pub fn typical_error(errors: &[f64]) -> Option<f64> {
    let sum: f64 = errors.iter().map(|error| error.max(SMALLEST_ERROR).ln()).sum();
    (!errors.is_empty()).then(|| (sum / errors.len() as f64).exp())
}

/// From 0 to 1: how surely a backend's errors are larger than a healthy one's, which are `typical`.
pub fn excess_score(errors: &[f64], typical: f64) -> f64 {
    /// The factor from a score of 0 to a score of 1.
    const RAMP: f64 = 1.4;
    typical_error(errors).map_or(0.0, |theirs| {
        let chance = 2.0 * SPREAD / (errors.len() as f64).sqrt();
        (((theirs / typical / MARGIN).ln() - chance) / RAMP.ln()).clamp(0.0, 1.0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_normal(count: usize, median: f64, random: &mut fastrand::Rng) -> Vec<f64> {
        let mut normal = || (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
        (0..count).map(|_| median * (0.65 * normal()).exp()).collect()
    }

    #[test]
    fn one_tie_in_an_answer_does_not_move_the_tolerance() {
        let errors = log_normal(48, 0.2, &mut fastrand::Rng::with_seed(1));
        let tolerance = |last| {
            errors.iter().copied().chain([last]).collect::<ErrorCounts>().noise().unwrap().tolerance
        };
        assert!(tolerance(9.0) < 1.5 * tolerance(0.2));
    }

    #[test]
    fn a_long_tail_is_learned() {
        let random = &mut fastrand::Rng::with_seed(2);
        let errors = [log_normal(9700, 0.1, random), log_normal(300, 3.0, random)].concat();
        let noise = errors.iter().copied().collect::<ErrorCounts>().noise().unwrap();
        let beyond = errors.iter().filter(|&&error| error > noise.tolerance).count();
        assert!((40..=100).contains(&beyond) && noise.typical < 0.14, "{beyond} {noise:?}");
    }

    #[test]
    fn twice_the_noise_is_told_from_the_same() {
        let random = &mut fastrand::Rng::with_seed(3);
        let mut mean = |median, count| {
            (0..200).map(|_| excess_score(&log_normal(count, median, random), 0.3)).sum::<f64>()
                / 200.0
        };
        assert!(mean(0.3, 1) < 0.01 && mean(0.3, 8) < 0.01 && mean(0.3, 48) == 0.0);
        assert!(mean(0.6, 48) > 0.7);
    }

    #[test]
    fn an_unlisted_token_is_at_best_as_likely_as_the_last() {
        let reference = [('a', -0.5), ('b', -3.0)];
        assert_eq!(position_error(&[('c', -1.0), ('a', -1.5)], &reference), Some(2.0));
        assert_eq!(position_error(&[('a', -0.5), ('c', -9.0)], &reference), Some(0.0));
    }
}
