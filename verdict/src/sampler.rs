//! A server's sampler, replayed on the reference's logits.

use std::collections::HashMap;

use crate::protocol::PositionScores;

/// Below it every server decodes greedily, or as good as.
const COLDEST: f64 = 0.01;

/// The settings that turn logits into a choice of token.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampler {
    /// 0 is greedy.
    pub temperature: f64,
    /// 0 is no limit.
    pub top_k: usize,
    /// 1 is no limit.
    pub top_p: f64,
    /// 0 is no limit.
    pub min_p: f64,
    /// Divides the positive logits of tokens seen, and multiplies the negative ones.
    pub repetition_penalty: f64,
    /// Taken off the logit of each token seen.
    pub presence_penalty: f64,
    /// Taken off once for each time it was seen.
    pub frequency_penalty: f64,
    /// Which tokens the repetition penalty counts as seen.
    pub repetition_scope: PenaltyScope,
    /// Which tokens the other two do.
    pub count_scope: PenaltyScope,
    /// Whether top-p and min-p apply before the temperature, as in llama.cpp.
    pub truncates_first: bool,
    /// A client that picks the seed can pick an unlikely answer, so bad luck then proves nothing.
    pub is_seeded: bool,
}

/// The tokens that a penalty looks back on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PenaltyScope {
    /// Those that this request generated.
    Answer,
    /// The prompt's too.
    All,
    /// So many of the last, prompt or not.
    Last(usize),
}

impl Default for Sampler {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_scope: PenaltyScope::All,
            count_scope: PenaltyScope::Answer,
            truncates_first: false,
            is_seeded: false,
        }
    }
}

/// The tokens that one penalty has seen so far.
pub(crate) struct Seen {
    scope: PenaltyScope,
    order: Vec<u32>,
    counts: HashMap<u32, u32>,
}

impl Seen {
    pub(crate) fn new(scope: PenaltyScope, prompt: &[u32]) -> Self {
        let mut seen = Self { scope, order: Vec::new(), counts: HashMap::new() };
        if scope != PenaltyScope::Answer {
            prompt.iter().for_each(|&id| seen.push(id));
        }
        seen
    }

    pub(crate) fn push(&mut self, id: u32) {
        *self.counts.entry(id).or_default() += 1;
        if let PenaltyScope::Last(window) = self.scope {
            self.order.push(id);
            let leaving = self.order.iter().rev().nth(window);
            if let Some(count) = leaving.and_then(|id| self.counts.get_mut(id)) {
                *count -= 1;
            }
        }
    }

    fn count(&self, id: u32) -> f64 {
        self.counts.get(&id).copied().unwrap_or(0).into()
    }
}

/// What the sampler had to choose from at one position. Logits are penalised, and the best is 0.
pub(crate) struct Choice {
    /// The reference's likeliest tokens, best first.
    pub listed: Vec<(u32, f64)>,
    /// The logit of the answer's token.
    pub token: f64,
    /// The lowest logit that truncation lets through, with the benefit of the doubt.
    pub floor: f64,
    /// The tempered weight of all tokens that aren't listed.
    pub unlisted: f64,
}

impl Sampler {
    /// Whether it always takes the likeliest token.
    pub fn is_greedy(&self) -> bool {
        self.temperature < COLDEST || self.top_k == 1
    }

    /// Whether tokens that it has seen change its choice.
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
    }

    /// How far below the best token lie those that it takes with any regularity, in nats.
    pub(crate) fn reach(&self) -> f32 {
        if self.has_penalties() { f32::INFINITY } else { (5.0 * self.temperature as f32).max(3.0) }
    }

    /// The logits may be off by `error`.
    pub(crate) fn choice(
        &self,
        position: &PositionScores,
        repeated: &Seen,
        counted: &Seen,
        error: f64,
    ) -> Choice {
        let offset = f64::from(position.log_sum_exp);
        let penalised = |id: u32, logprob: f32| {
            let mut logit = f64::from(logprob) + offset;
            if repeated.count(id) > 0.0 {
                logit = if logit > 0.0 {
                    logit / self.repetition_penalty
                } else {
                    logit * self.repetition_penalty
                };
            }
            let count = counted.count(id);
            logit - self.frequency_penalty * count - self.presence_penalty * count.min(1.0)
        };
        let mut listed: Vec<(u32, f64)> =
            position.top.iter().map(|top| (top.id, penalised(top.id, top.logprob))).collect();
        listed.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let token = penalised(position.token.id, position.token.logprob);
        let best = listed.first().map_or(token, |&(_, logit)| logit.max(token));
        listed.iter_mut().for_each(|(_, logit)| *logit -= best);
        if self.is_greedy() {
            return Choice { listed, token: token - best, floor: 0.0, unlisted: 0.0 };
        }

        let unlisted_at = |temperature: f64, log_total: f64| {
            let weight = |logprob: f32| ((f64::from(logprob) + offset - best) / temperature).exp();
            let listed: f64 = position.top.iter().map(|top| weight(top.logprob)).sum();
            ((log_total - best / temperature).exp() - listed).max(0.0)
        };
        let unlisted = unlisted_at(self.temperature, position.tempered_log_sum_exp.into());
        let floor = if self.truncates_first {
            self.floor(&listed, unlisted_at(1.0, offset), 1.0, error)
        } else {
            self.floor(&listed, unlisted, self.temperature, error)
        };
        Choice { listed, token: token - best, floor, unlisted }
    }

    fn floor(&self, listed: &[(u32, f64)], unlisted: f64, temperature: f64, error: f64) -> f64 {
        let (kept, unlisted, by_rank) =
            match self.top_k.checked_sub(1).and_then(|last| listed.get(last)) {
                Some(&(_, logit)) => (&listed[..self.top_k], 0.0, logit),
                None => (listed, unlisted, f64::NEG_INFINITY),
            };
        let by_ratio = temperature * self.min_p.max(0.0).ln();

        // Noise too small to reorder tokens can still move the edge of the nucleus past one that
        // lies far below the rest, so the edge is put where noise could carry it.
        let weight = |logit: f64| (logit / temperature).exp();
        let total = unlisted + kept.iter().map(|&(_, logit)| weight(logit)).sum::<f64>();
        let dropped = (1.0 - self.top_p) * total * weight(-error);
        let mut below = unlisted;
        let edge = kept.iter().rev().find(|&&(_, logit)| {
            below += weight(logit);
            below > dropped
        });
        let by_mass = edge
            .filter(|_| self.top_p < 1.0 && unlisted < dropped)
            .map_or(f64::NEG_INFINITY, |&(_, logit)| logit);
        by_rank.max(by_ratio).max(by_mass)
    }
}
