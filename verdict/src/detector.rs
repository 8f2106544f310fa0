//! Adds up one backend's scores until they prove a fault.

/// One cumulative sum: a score of 1 adds 1, and a score of 0 takes off `drift`.
struct Cusum {
    drift: f64,
    threshold: f64,
}

/// The first catches a backend that is always wrong, in four samples out of five. The second
/// catches one that is wrong one time in ten, and the third one time in twenty.
const CUSUMS: [Cusum; 3] = [
    Cusum { drift: 0.35, threshold: 3.6 },
    Cusum { drift: 0.045, threshold: 5.3 },
    Cusum { drift: 0.025, threshold: 8.05 },
];

/// The mean test raises a false alarm at most once in `exp` of this many samples.
const MEAN_THRESHOLD: f64 = 16.5;
/// The share of its stake that it bets on each sample, so that a sound one undoes only so much.
const BET: f64 = 0.6;
/// The most that one sample adds to it.
const SAMPLE_CAP: f64 = 2.0;
/// What every sample takes away. It pays for one in a hundred that we misjudge wholly.
const SAMPLE_DISCOUNT: f64 = 0.065;

/// What one sample shows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Observation {
    /// From 0 to 1: how surely it is wrong by itself.
    pub score: f64,
    /// Its evidence, in nats, for a fault too small for that.
    pub mild: f64,
}

impl Observation {
    /// What the mean test multiplies its stake by. For a healthy backend its mean is at most 1.
    pub fn payoff(&self) -> f64 {
        (1.0 - BET + BET * self.mild.exp()).min(SAMPLE_CAP.exp()) / SAMPLE_DISCOUNT.exp()
    }
}

/// Page's CUSUM test on scores, and on the evidence for a mild fault, which is the *mean test*.
///
/// The sums never go below zero, so a healthy month earns no credit. While the mean score is at
/// most 0.012 and the mean payoff at most 1, fewer than one sample in a million raises a false alarm.
#[derive(Clone, Copy, Debug, Default)]
pub struct Detector {
    sums: [f64; CUSUMS.len()],
    log_stake: f64,
}

impl Detector {
    /// True if the backend is now convicted, and the count then starts afresh.
    pub fn observe(&mut self, observation: Observation) -> bool {
        let score = observation.score;
        for (sum, cusum) in self.sums.iter_mut().zip(&CUSUMS) {
            *sum = (*sum + score - cusum.drift * (1.0 - score)).max(0.0);
        }
        self.log_stake = (self.log_stake + observation.payoff().ln()).max(0.0);
        let is_convicted = self.suspicion() >= 1.0;
        if is_convicted {
            *self = Self::default();
        }
        is_convicted
    }

    /// How near a conviction is, from 0 to 1.
    pub fn suspicion(&self) -> f64 {
        self.sums
            .iter()
            .zip(&CUSUMS)
            .map(|(sum, cusum)| sum / cusum.threshold)
            .fold(self.log_stake / MEAN_THRESHOLD, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A healthy backend's own scores, and room for one request in a hundred that we misjudge wholly.
    const HEALTHY_MEAN: f64 = 0.012;

    fn samples_to_convict(
        detector: &mut Detector,
        scores: impl IntoIterator<Item = f64>,
    ) -> Option<usize> {
        scores
            .into_iter()
            .position(|score| detector.observe(Observation { score, mild: 0.0 }))
            .map(|at| at + 1)
    }

    /// Alarms per sample for scores that are 1 with chance `mean` and else 0, which is the
    /// most erratic way to have that mean. Exact, by following the distribution of the sum.
    fn false_alarm_rate(cusum: &Cusum, mean: f64) -> f64 {
        let steps = |amount: f64| (amount / 0.005).round() as usize;
        let mut chances = vec![0.0; steps(cusum.threshold)];
        chances[0] = 1.0;
        let mut alarms = 0.0;
        for _ in 0..6000 {
            let mut next = vec![0.0; chances.len()];
            alarms = 0.0;
            for (sum, chance) in chances.iter().enumerate() {
                next[sum.saturating_sub(steps(cusum.drift))] += chance * (1.0 - mean);
                *next.get_mut(sum + steps(1.0)).unwrap_or(&mut alarms) += chance * mean;
            }
            next[0] += alarms;
            chances = next;
        }
        alarms
    }

    #[test]
    fn false_alarms_are_under_one_in_a_million() {
        let rates = CUSUMS.map(|cusum| false_alarm_rate(&cusum, HEALTHY_MEAN));
        assert!(rates.iter().sum::<f64>() + (-MEAN_THRESHOLD).exp() < 1e-6, "{rates:?}");
    }

    #[test]
    fn a_healthy_month_does_not_slow_it() {
        let mut detector = Detector::default();
        assert_eq!(samples_to_convict(&mut detector, [1.0, 1.0, 0.0, 1.0, 1.0]), Some(5));
        assert_eq!(samples_to_convict(&mut detector, std::iter::repeat_n(0.0, 1_000_000)), None);
        assert_eq!(samples_to_convict(&mut detector, [1.0; 9]), Some(4));
    }

    #[test]
    fn a_fault_in_some_requests_is_found() {
        let mut random = fastrand::Rng::with_seed(1);
        for (one_in, median) in [(10, 100), (20, 300)] {
            let mut run = || {
                let scores = std::iter::repeat_with(|| f64::from(random.u8(..one_in) == 0));
                samples_to_convict(&mut Detector::default(), scores)
            };
            let mut lengths: Vec<_> = (0..501).map(|_| run()).collect();
            lengths.sort();
            assert!(lengths[250] < Some(median), "{:?}", lengths[250]);
        }
    }

    #[test]
    fn the_mean_test_is_patient_and_allows_for_our_own_mistakes() {
        let of = |mild| Observation { score: 0.0, mild };
        let samples = |mild| {
            let mut detector = Detector::default();
            (1..1000).find(|_| detector.observe(of(mild)))
        };
        assert_eq!([0.0, 0.5, 1e9].map(samples), [None, Some(63), Some(9)]);
        assert!(0.99 * of(0.0).payoff() + 0.01 * of(1e9).payoff() <= 1.0);
    }
}
