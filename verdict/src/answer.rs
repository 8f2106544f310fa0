//! Weighs a whole answer: could the reference, sampled as the request asked, have written it?
//!
//! Each token adds evidence, in nats, for "these logits are off" against "they are the
//! reference's, give or take the tolerance". Sound tokens take evidence away, down to zero, so
//! a fault late in a long answer counts as much as an early one.

use crate::Tolerance;
use crate::protocol::PositionScores;
use crate::sampler::{Choice, Sampler, Seen};

/// The most that one token adds. It is below [`allowance`], so one odd token never counts.
const TOKEN_CAP: f64 = 5.0;
/// What every token takes away, so that rare rounding accidents don't add up over a long answer.
const TOKEN_DISCOUNT: f64 = 0.02;
/// Evidence from a score of 0 to a score of 1.
const RAMP: f64 = 3.0;
/// Wrong logits look like sampling from a flatter distribution: the right one to this power.
const FLATTENING: f64 = 0.65;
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
}

impl AnswerEvidence {
    /// `positions` follow `prompt`. Those beyond `certainties` are left out.
    pub fn weigh(
        prompt: &[u32],
        positions: &[PositionScores],
        certainties: &[TokenCertainty],
        sampler: &Sampler,
        tolerance: Tolerance,
    ) -> Self {
        let mut repeated = Seen::new(sampler.repetition_scope, prompt);
        let mut counted = Seen::new(sampler.count_scope, prompt);
        let mut whole = Self::default();
        let (mut evidence, mut stretch_start) = (0.0f64, 0);
        for (at, (position, certainty)) in positions.iter().zip(certainties).enumerate() {
            let choice = sampler.choice(position, &repeated, &counted, tolerance);
            repeated.push(position.token.id);
            counted.push(position.token.id);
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
            let excess = shortfall - tolerance.get();
            let added = if excess > 0.0 {
                TOKEN_CAP * (excess / tolerance.get()).min(1.0)
            } else if sampler.is_greedy() || sampler.is_seeded {
                0.0
            } else {
                log_likelihood_ratio(&choice, logit, sampler.temperature, tolerance).min(TOKEN_CAP)
            };
            let is_unheard_of = !sampler.is_greedy()
                && (-logit - tolerance.get()) / sampler.temperature > IMPOSSIBLE_SURPRISE;
            if excess > IMPOSSIBLE_EXCESS + tolerance.get()
                || (is_unheard_of && -logit > IMPOSSIBLE_EXCESS + 2.0 * tolerance.get())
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

/// The evidence that chance alone reaches in about one healthy answer of 200. A longer answer
/// has more stretches in which to be unlucky.
fn allowance(tokens: usize) -> f64 {
    TOKEN_CAP + (1.0 + tokens as f64 / 50.0).ln()
}

/// ln(flattened / healthy) for a token with this logit. Its exponential has a mean of at most 1
/// for a healthy backend, which is what bounds the chance of high evidence.
fn log_likelihood_ratio(
    choice: &Choice,
    logit: f64,
    temperature: f64,
    tolerance: Tolerance,
) -> f64 {
    // Healthy noise flattens a little too, and a lot where the temperature is lower than it is.
    let noise = tolerance.get() / 3.0 / temperature;
    let healthy = 1.0 / (1.0 + noise * noise * std::f64::consts::FRAC_PI_8).sqrt();
    let faulty = healthy * FLATTENING;

    let lowest = choice.floor - tolerance.get();
    let last_listed = choice.listed.last().map_or(0.0, |&(_, logit)| logit);
    let own = logit / temperature;
    // Unlisted tokens share one bucket.
    let unlisted = (last_listed >= lowest || logit < last_listed).then(|| {
        let bucket = choice.unlisted.ln();
        if logit < last_listed { bucket.max(own) } else { bucket }
    });
    let own = unlisted.filter(|_| logit < last_listed).unwrap_or(own);
    let log_total = |power: f64| {
        let possible = choice.listed.iter().filter(|&&(_, logit)| logit >= lowest);
        let weights = possible.map(|&(_, logit)| logit / temperature).chain(unlisted);
        weights.map(|weight| (power * weight).exp()).sum::<f64>().ln()
    };
    let ratio = (faulty - healthy) * own - log_total(faulty) + log_total(healthy);
    if ratio.is_finite() { ratio } else { 0.0 }
}
