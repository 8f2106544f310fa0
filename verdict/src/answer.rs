//! Weighs a whole answer: could the reference, sampled as the request asked, have written it?
//!
//! Each token adds evidence, in nats, for "these logits are off" against "they are the
//! reference's, give or take its noise". Sound tokens take evidence away, down to zero, so
//! a fault late in a long answer counts as much as an early one.

use std::collections::HashSet;

use crate::Noise;
use crate::likelihood::log_ratios;
use crate::protocol::PositionScores;
use crate::sampler::{Sampler, Seen};

/// The most that one token adds. It is below [`allowance`], so one odd token never counts.
const TOKEN_CAP: f64 = 5.0;
/// What every token takes away, so that rare rounding accidents don't add up over a long answer.
const TOKEN_DISCOUNT: f64 = 0.02;
/// Evidence from a score of 0 to a score of 1.
const RAMP: f64 = 1.5;
/// How far below the sampler's cut-off no rounding can put a token.
const IMPOSSIBLE_EXCESS: f64 = 12.0;
/// All of a vocabulary's tokens below this tempered logit come up once in a billion draws.
const IMPOSSIBLE_SURPRISE: f64 = 33.0;

/// How sure we are of the token at one position.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenCertainty {
    /// It is the one that was scored.
    Exact,
    /// It is that one or one of these: the text allows them all.
    Or(Vec<u32>),
    /// We can't know, so it counts neither way.
    Unknown,
}

/// What one token shows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TokenEvidence {
    /// The token that the sampler's logits favoured.
    pub expected: u32,
    /// How far below that the chosen token lies, in nats.
    pub gap: f64,
    /// How far it lies below anything that the sampler could choose, before the tolerance.
    pub shortfall: f64,
    /// What it added to the evidence.
    pub added: f64,
}

/// What a whole answer shows.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct AnswerEvidence {
    /// One for each position.
    pub tokens: Vec<TokenEvidence>,
    /// The most evidence that any stretch of the answer gave.
    pub peak: f64,
    /// Where that stretch begins.
    pub onset: usize,
    /// The first token that no healthy backend could have chosen.
    pub impossible: Option<usize>,
    /// From 0 to 1. Healthy answers almost always score 0.
    pub score: f64,
    /// All tokens' evidence, in nats, for logits that are only a little too noisy.
    pub mild: f64,
    /// How many tokens were weighed, being known.
    pub weighed: usize,
}

impl AnswerEvidence {
    /// `positions` follow `prompt`. Those beyond `certainties` are left out.
    pub fn weigh(
        prompt: &[u32],
        positions: &[PositionScores],
        certainties: &[TokenCertainty],
        sampler: &Sampler,
        noise: Noise,
    ) -> Self {
        let tolerance = noise.tolerance;
        let mut repeated = Seen::new(sampler.repetition_scope, prompt);
        let mut counted = Seen::new(sampler.count_scope, prompt);
        let mut whole = Self::default();
        let (mut evidence, mut stretch_start) = (0.0f64, 0);
        let (mut pairs, mut previous) = (HashSet::new(), None);
        for (at, (position, certainty)) in positions.iter().zip(certainties).enumerate() {
            let choice = sampler.choice(position, &repeated, &counted, noise.high);
            repeated.push(position.token.id);
            counted.push(position.token.id);
            // In a passage that repeats, rounding tips the same ties in the same way each time.
            let is_new = pairs.insert((previous.replace(position.token.id), position.token.id));
            let cap = if is_new { TOKEN_CAP } else { 0.0 };
            let expected = choice.listed.first().map_or(position.token.id, |&(id, _)| id);
            let others = match certainty {
                TokenCertainty::Exact => &[][..],
                TokenCertainty::Or(others) => others,
                TokenCertainty::Unknown => {
                    whole.tokens.push(TokenEvidence { expected, ..TokenEvidence::default() });
                    continue;
                }
            };
            let allowed = choice.listed.iter().filter(|(id, _)| others.contains(id));
            let logit = allowed.map(|&(_, logit)| logit).fold(choice.token, f64::max);

            let shortfall = (choice.floor - logit).max(0.0);
            let excess = shortfall - tolerance;
            let added = if sampler.is_seeded && !sampler.is_greedy() {
                cap * (excess / tolerance).clamp(0.0, 1.0)
            } else {
                let temperature = if sampler.is_greedy() { 0.0 } else { sampler.temperature };
                let ratios = log_ratios(&choice, logit, temperature, noise);
                whole.mild += ratios.mild.min(cap);
                // A near tie adds little, however seldom it should fall this way.
                ratios.gross.min(cap * (-logit / (2.0 * tolerance)).min(1.0))
            };
            whole.weighed += 1;
            let is_unheard_of = !sampler.is_greedy()
                && (-logit - tolerance) / sampler.temperature > IMPOSSIBLE_SURPRISE;
            if excess > IMPOSSIBLE_EXCESS.max(tolerance)
                || (is_unheard_of && -logit > IMPOSSIBLE_EXCESS + 2.0 * tolerance)
            {
                whole.impossible.get_or_insert(at);
            }

            if evidence == 0.0 {
                stretch_start = at;
            }
            evidence = (evidence + added - TOKEN_DISCOUNT).max(0.0);
            if evidence > whole.peak {
                (whole.peak, whole.onset) = (evidence, stretch_start);
            }
            whole.tokens.push(TokenEvidence { expected, gap: -logit, shortfall, added });
        }
        whole.score = ((whole.peak - allowance(whole.tokens.len())) / RAMP).clamp(0.0, 1.0);
        whole
    }
}

/// The evidence that chance alone reaches in under one healthy answer of 200. A longer answer
/// has more stretches in which to be unlucky.
fn allowance(tokens: usize) -> f64 {
    TOKEN_CAP + (1.0 + tokens as f64 / 50.0).ln()
}
