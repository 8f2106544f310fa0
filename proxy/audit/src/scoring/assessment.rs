//! What the reference makes of one answer.

use plumbline_verdict::protocol::PositionScores;
use plumbline_verdict::{
    AnswerEvidence, Candidate, Divergence, ErrorCounts, Noise, Observation, Sampler,
    TokenCertainty, excess_score,
};

use crate::reference::Skip;

/// From this score on, an answer counts as wrong.
pub const WRONG_SCORE: f64 = 0.5;

pub struct Assessment {
    /// What it was allowed.
    pub noise: Noise,
    pub first_token: Option<Comparison>,
    pub answer: Result<ScoredAnswer, Skip>,
    pub logprobs: LogprobErrors,
}

pub struct Comparison {
    /// The backend's likeliest tokens, best first.
    pub candidates: Vec<(u32, Candidate)>,
    pub divergence: Divergence,
}

pub struct ScoredAnswer {
    pub evidence: AnswerEvidence,
    pub are_ids_exact: bool,
    pub ignored_stop: Option<usize>,
    pub positions: Vec<PositionScores>,
    pub context: Vec<u32>,
    pub(super) certainties: Vec<TokenCertainty>,
    pub sampler: Sampler,
    /// What its choices were allowed.
    pub noise: Noise,
}

/// At each position of an answer, as far as the backend listed logprobs. Only our own questions ask.
#[derive(Default)]
pub struct LogprobErrors {
    pub backend: Vec<f64>,
    /// What a healthy server's typically are there.
    pub allowed: f64,
}

/// What no noise explains, so that one is enough.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    NanLogprobs,
    ImpossibleToken,
    IgnoredStop,
}

impl Assessment {
    /// Whether the whole answer was scored, and nothing was found.
    pub fn is_clean(&self) -> bool {
        self.answer.is_ok() && self.score() == 0.0 && self.flaw(true).is_none()
    }

    /// From 0 to 1.
    pub fn score(&self) -> f64 {
        self.logprob_score().max(self.answer.as_ref().map_or(0.0, |answer| answer.evidence.score))
    }

    /// The part of that which doesn't depend on the backend's sampler.
    pub fn logprob_score(&self) -> f64 {
        let later = excess_score(&self.logprobs.backend, self.logprobs.allowed);
        self.first_token
            .as_ref()
            .map_or(later, |first| first.divergence.score(self.noise).max(later))
    }

    pub fn observation(&self) -> Observation {
        let first = self.first_token.as_ref().map(|first| first.divergence.mild(self.noise));
        let mild = match (first, self.answer.as_ref().ok().map(|answer| answer.evidence.mild)) {
            // A noisy prompt raises both, so they are averaged and not multiplied.
            (Some(a), Some(b)) => {
                a.max(b) + (-(a - b).abs()).exp().ln_1p() - std::f64::consts::LN_2
            }
            (a, b) => a.or(b).unwrap_or(0.0),
        };
        Observation { score: self.score(), mild }
    }

    /// How many of the answer's tokens had a part in it.
    pub fn weighed(&self) -> usize {
        self.answer.as_ref().map_or(0, |answer| answer.evidence.weighed)
    }

    /// Text that we tokenized can mislead, so there an impossible token also needs the guard's alarm.
    pub fn flaw(&self, looped: bool) -> Option<Flaw> {
        if self.first_token.as_ref().is_some_and(|first| first.divergence == Divergence::NAN_LOGITS)
        {
            return Some(Flaw::NanLogprobs);
        }
        let answer = self.answer.as_ref().ok()?;
        let is_impossible =
            answer.evidence.impossible.is_some() && (answer.are_ids_exact || looped);
        (answer.ignored_stop.map(|_| Flaw::IgnoredStop))
            .or(is_impossible.then_some(Flaw::ImpossibleToken))
    }

    /// Weighs it again, allowing this much.
    pub(super) fn allow(&mut self, noise: Noise) {
        self.noise = noise;
        if let Ok(answer) = &mut self.answer {
            answer.noise = noise;
            answer.evidence = answer.with(&answer.sampler);
        }
    }

    /// Logprobs that are closer to the reference's than they need be leave the sampler no excuse.
    pub(super) fn hold_choices_to_logprobs(&mut self) {
        let errors = &self.logprobs.backend;
        let shown = errors.iter().copied().collect::<ErrorCounts>().noise();
        if let Ok(answer) = &mut self.answer
            && let Some(shown) = shown.map(|it| it.max(Noise::BITS_16))
            && errors.len() == answer.positions.len()
            && 2.0 * shown.tolerance < answer.noise.tolerance
        {
            answer.noise = shown;
            answer.evidence = answer.with(&answer.sampler);
        }
    }
}

impl ScoredAnswer {
    /// The evidence if the backend had sampled in another way.
    pub fn with(&self, sampler: &Sampler) -> AnswerEvidence {
        AnswerEvidence::weigh(
            &self.context,
            &self.positions,
            &self.certainties,
            sampler,
            self.noise,
        )
    }
}
