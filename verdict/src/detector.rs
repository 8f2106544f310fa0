//! Adds up one backend's scores until they prove a fault.

/// One cumulative sum: a score of 1 adds 1, and a score of 0 takes off `drift`.
struct Cusum {
    drift: f64,
    threshold: f64,
}

/// The first catches a backend that is always wrong, in four samples out of five. The second
/// catches one that is wrong now and then.
const CUSUMS: [Cusum; 2] =
    [Cusum { drift: 0.35, threshold: 3.6 }, Cusum { drift: 0.045, threshold: 4.9 }];

/// Page's CUSUM test on scores from 0 to 1.
///
/// The sums never go below zero, so a healthy month earns no credit. While the mean score is at
/// most 0.012, fewer than one sample in a million raises a false alarm.
#[derive(Clone, Copy, Debug, Default)]
pub struct Detector {
    sums: [f64; 2],
}

impl Detector {
    /// Takes one score. True if the backend is now convicted, and the count then starts afresh.
    pub fn observe(&mut self, score: f64) -> bool {
        for (sum, cusum) in self.sums.iter_mut().zip(&CUSUMS) {
            *sum = (*sum + score - cusum.drift * (1.0 - score)).max(0.0);
        }
        let is_convicted = self.suspicion() >= 1.0;
        if is_convicted {
            *self = Self::default();
        }
        is_convicted
    }

    /// How near a conviction is, from 0 to 1.
    pub fn suspicion(&self) -> f64 {
        self.sums.iter().zip(&CUSUMS).map(|(sum, cusum)| sum / cusum.threshold).fold(0.0, f64::max)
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
        scores.into_iter().position(|score| detector.observe(score)).map(|at| at + 1)
    }

    /// Alarms per sample for scores that are 1 with chance `mean` and else 0, which is the
    /// most erratic way to have that mean. Exact, by following the distribution of the sum.
    fn false_alarm_rate(cusum: &Cusum, mean: f64) -> f64 {
        let steps = |amount: f64| (amount / 0.005).round() as usize;
        let mut chances = vec![0.0; steps(cusum.threshold)];
        chances[0] = 1.0;
        let mut alarms = 0.0;
        for _ in 0..2000 {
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
        assert!(rates.iter().sum::<f64>() < 1e-6, "{rates:?}");
    }

    #[test]
    fn a_healthy_month_does_not_slow_it() {
        let mut detector = Detector::default();
        assert_eq!(samples_to_convict(&mut detector, [1.0, 1.0, 0.0, 1.0, 1.0]), Some(5));
        assert_eq!(samples_to_convict(&mut detector, std::iter::repeat_n(0.0, 1_000_000)), None);
        assert_eq!(samples_to_convict(&mut detector, [1.0; 9]), Some(4));
    }

    #[test]
    fn one_bad_request_in_ten_is_found_in_a_median_of_a_hundred() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut run = || {
            let scores = std::iter::repeat_with(|| f64::from(random.u8(..10) == 0));
            samples_to_convict(&mut Detector::default(), scores)
        };
        let mut lengths: Vec<_> = (0..501).map(|_| run()).collect();
        lengths.sort();
        assert!(lengths[250] < Some(100), "{:?}", lengths[250]);
    }
}
