//! How far a backend's first-token distribution is from the reference's.

use crate::Noise;
use crate::likelihood::first_token_log_ratio;
use crate::noise::COMPARED_TOKENS;

/// A tail this thin is rounding error in the listed probabilities, so its ratio means nothing.
const TAIL_FLOOR: f64 = 1e-4;
/// Servers write minus infinity as -9999 or -3.4e38. No finite mistake is worse than this.
const LOGPROB_FLOOR: f64 = -100.0;
/// Noise whose worst case is the tolerance gives a KL divergence below its square over this.
const KL_DIVISOR: f64 = 10.0;

/// One of a backend's likeliest first tokens, with both logprobs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// What the backend reported. NaN stands for a `null`.
    pub backend: f64,
    /// What the reference computed for the same token.
    pub reference: f64,
}

/// The distance between two first-token distributions. Both figures are infinite for NaN logits.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Divergence {
    /// KL(reference ‖ backend) in nats, over the candidates and one bucket for all other tokens.
    ///
    /// Merging tokens can only lower it, so it never overstates the true divergence.
    pub kl: f64,
    /// The largest difference in logprob among the backend's first five candidates.
    pub largest_gap: f64,
}

impl Divergence {
    /// What NaN logits give.
    pub const NAN_LOGITS: Self = Self { kl: f64::INFINITY, largest_gap: f64::INFINITY };

    /// The smallest tolerance that allows it.
    pub fn noise(&self) -> f64 {
        self.largest_gap.max((self.kl * KL_DIVISOR).sqrt())
    }

    /// 0 within the tolerance, rising to 1 at twice that.
    pub fn score(&self, noise: Noise) -> f64 {
        (self.noise() / noise.tolerance - 1.0).clamp(0.0, 1.0)
    }

    /// Its evidence, in nats, for logits that are only a little too noisy.
    pub fn mild(&self, noise: Noise) -> f64 {
        first_token_log_ratio(self.largest_gap, noise)
    }

    /// Compares the backend's distinct candidates, best first.
    pub fn of(candidates: &[Candidate]) -> Self {
        if candidates.iter().any(|candidate| candidate.backend.is_nan()) {
            return Self::NAN_LOGITS;
        }
        let pairs = || {
            let bounded = |logprob: f64| logprob.clamp(LOGPROB_FLOOR, 0.0);
            candidates.iter().map(move |token| (bounded(token.reference), bounded(token.backend)))
        };
        let tail = |listed: f64| (1.0 - listed).max(TAIL_FLOOR);
        let reference_tail = tail(pairs().map(|(reference, _)| reference.exp()).sum());
        let backend_tail = tail(pairs().map(|(_, backend)| backend.exp()).sum());
        let listed: f64 =
            pairs().map(|(reference, backend)| reference.exp() * (reference - backend)).sum();
        let gaps = pairs().map(|(reference, backend)| (reference - backend).abs());
        Self {
            kl: (listed + reference_tail * (reference_tail / backend_tail).ln()).max(0.0),
            largest_gap: gaps.take(COMPARED_TOKENS).fold(0.0, f64::max),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compare(probabilities: &[(f64, f64)]) -> Divergence {
        let candidate = |&(backend, reference): &(f64, f64)| Candidate {
            backend: backend.ln(),
            reference: reference.ln(),
        };
        Divergence::of(&probabilities.iter().map(candidate).collect::<Vec<_>>())
    }

    #[test]
    fn unlisted_tokens_share_one_bucket() {
        // 0.2 ln(0.2 / 0.5) + 0.1 ln(0.1 / 0.3) + 0.7 ln(0.7 / 0.2)
        let divergence = compare(&[(0.5, 0.2), (0.3, 0.1)]);
        assert!((divergence.kl - 0.583_815).abs() < 1e-6, "{divergence:?}");
        assert!((divergence.largest_gap - 3f64.ln()).abs() < 1e-12);
    }

    #[test]
    fn a_near_tie_that_falls_the_other_way_is_tiny() {
        assert!(compare(&[(0.46, 0.44), (0.44, 0.46)]).kl < 1e-3);
    }

    #[test]
    fn rounding_in_a_certain_token_is_not_a_divergence() {
        assert!(compare(&[(1.0, 0.9995), (0.0, 1e-9)]).kl < 1e-3);
    }

    #[test]
    fn nan_is_infinitely_far() {
        assert_eq!(compare(&[(f64::NAN, 0.5)]), Divergence::NAN_LOGITS);
    }
}
