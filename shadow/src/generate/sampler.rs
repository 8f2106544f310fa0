//! Picks tokens in vLLM's order: penalties, temperature, min-p, top-k, top-p.

use std::collections::HashMap;

use plumbline_verdict::protocol::TokenScore;

use super::Logprobs;
use crate::scoring::MIN_TEMPERATURE;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    pub temperature: f32,
    pub top_p: f32,
    /// 0 is no limit.
    pub top_k: usize,
    pub min_p: f32,
    /// Scales the logits of tokens in the prompt or the answer.
    pub repetition_penalty: f32,
    /// These two count the answer only.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub seed: u64,
}

pub struct Sampler {
    settings: Sampling,
    rng: fastrand::Rng,
    /// Every token so far, with how often it has been picked: 0 if only the prompt has it.
    seen: HashMap<u32, u32>,
}

/// A token, with its logit or its weight.
type Candidate = (u32, f32);

impl Sampler {
    pub fn new(settings: Sampling, prompt: &[u32]) -> Self {
        let seen = prompt.iter().map(|&id| (id, 0)).collect();
        Self { settings, rng: fastrand::Rng::with_seed(settings.seed), seen }
    }

    pub fn pick(&mut self, logits: &[f32]) -> Result<u32> {
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::NotFinite);
        }
        let logits = self.penalized(logits);
        let (mut id, max) = best(&logits);
        if self.settings.temperature >= MIN_TEMPERATURE {
            let candidates = self.candidates(&logits, max);
            let mut left = self.rng.f64() * total(&candidates);
            let drawn = candidates.iter().find(|(_, weight)| {
                left -= f64::from(*weight);
                left < 0.0
            });
            id = drawn.map_or(id, |drawn| drawn.0);
        }
        *self.seen.entry(id).or_default() += 1;
        Ok(id)
    }

    fn penalized(&self, logits: &[f32]) -> Vec<f32> {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.settings;
        let mut logits = logits.to_vec();
        for (&id, &picked) in &self.seen {
            let logit = &mut logits[id as usize];
            *logit = if *logit > 0.0 {
                *logit / repetition_penalty
            } else {
                *logit * repetition_penalty
            };
            *logit -= frequency_penalty * picked as f32 + presence_penalty * picked.min(1) as f32;
        }
        logits
    }

    /// The tokens that may be drawn, weighted so that the best has 1.
    fn candidates(&self, logits: &[f32], max: f32) -> Vec<Candidate> {
        let Sampling { temperature, top_p, top_k, min_p, .. } = self.settings;
        let weights = logits.iter().map(|logit| ((logit - max) / temperature).exp());
        let mut candidates: Vec<_> =
            (0..).zip(weights).filter(|(_, weight)| *weight >= min_p).collect();
        if top_k > 0 {
            keep_largest(&mut candidates, top_k);
        }
        if top_p < 1.0 {
            let total = total(&candidates);
            // Tokens this light can't add up to the tail that is cut, so they needn't be sorted.
            let negligible = total * f64::from(1.0 - top_p) / candidates.len() as f64;
            candidates.retain(|(_, weight)| f64::from(*weight) >= negligible);
            keep_largest(&mut candidates, usize::MAX);
            let mut left = total * f64::from(top_p);
            candidates.retain(|(_, weight)| {
                let needed = left > 0.0;
                left -= f64::from(*weight);
                needed
            });
        }
        candidates
    }
}

pub fn logprobs(logits: &[f32], id: u32, top: usize) -> Logprobs {
    let (_, max) = best(logits);
    let log_total =
        logits.iter().map(|logit| f64::from((logit - max).exp())).sum::<f64>().ln() as f32;
    let score = |(id, logit): Candidate| TokenScore { id, logprob: logit - max - log_total };
    let mut ranked: Vec<_> = (0..).zip(logits.iter().copied()).collect();
    keep_largest(&mut ranked, top);
    Logprobs {
        token: score((id, logits[id as usize])),
        top: ranked.into_iter().map(score).collect(),
    }
}

fn best(logits: &[f32]) -> Candidate {
    let better = |best: Candidate, next: Candidate| if next.1 > best.1 { next } else { best };
    (0..).zip(logits.iter().copied()).fold((0, f32::NEG_INFINITY), better)
}

/// Leaves the `count` largest in descending order; of equals, the lower id first.
fn keep_largest(candidates: &mut Vec<Candidate>, count: usize) {
    let order = |a: &Candidate, b: &Candidate| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, order);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(order);
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|(_, weight)| f64::from(*weight)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampling = Sampling {
        temperature: 1.0,
        top_p: 1.0,
        top_k: 0,
        min_p: 0.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        seed: 7,
    };

    /// Draws from probabilities of 0.1, 0.4, 0.2 and 0.3, and compares with relative `weights`.
    #[track_caller]
    fn assert_draws(settings: Sampling, weights: [f64; 4]) {
        let mut sampler = Sampler::new(settings, &[]);
        let mut shares = [0.0; 4];
        for _ in 0..10_000 {
            shares[sampler.pick(&[0.1, 0.4, 0.2, 0.3].map(f32::ln)).unwrap() as usize] += 1e-4;
        }
        for (share, weight) in shares.into_iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f64>();
            assert!((share - expected).abs() <= 0.04 * expected.sqrt(), "{shares:?}");
        }
    }

    #[test]
    fn draws_follow_the_settings() {
        assert_draws(PLAIN, [1.0, 4.0, 2.0, 3.0]);
        assert_draws(Sampling { temperature: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
        assert_draws(Sampling { temperature: 0.5, ..PLAIN }, [1.0, 16.0, 4.0, 9.0]);
        assert_draws(Sampling { top_k: 2, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        assert_draws(Sampling { top_p: 0.75, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]);
        assert_draws(Sampling { top_p: 1e-9, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
        assert_draws(Sampling { min_p: 0.6, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        // Top-p sees what top-k left: 0.7 of 0.9 is over 0.75.
        assert_draws(Sampling { top_k: 3, top_p: 0.75, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
    }

    #[test]
    fn only_the_repetition_penalty_counts_the_prompt() {
        let settings = Sampling {
            repetition_penalty: 2.0,
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            ..PLAIN
        };
        let mut sampler = Sampler::new(settings, &[0, 1, 1]);
        for _ in 0..2 {
            assert_eq!(sampler.pick(&[0.0, 0.0, 900.0, 0.0]).unwrap(), 2);
        }
        assert_eq!(sampler.penalized(&[4.0, -4.0, 4.0, 4.0]), [2.0, -8.0, 1.0, 4.0]);
    }
}
