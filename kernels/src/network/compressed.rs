//! Attention to a window of tokens and to summaries of all that came before.

use super::attention::validate_softmax;
use super::{HeadStep, Heads, Indexer, Linear, expect, require};
use crate::{Result, Tensor};

/// Attention in which all heads share one vector for each entry, which is both key and value.
///
/// A query sees the tokens in its window, and the summaries that are complete with its own token.
#[derive(Clone, Debug)]
pub struct CompressedAttention {
    /// One head, from which the queries are projected.
    pub q_latent: Heads,
    /// As wide as `kv`.
    pub q: Heads,
    /// One head.
    pub kv: Heads,
    /// How many tokens a query sees, its own included.
    pub sliding_window: usize,
    /// Makes the summaries. Without one there is only the window.
    pub compressor: Option<Compressor>,
    /// Chooses among the summaries, by keys that are made at the same rate.
    pub indexer: Option<Indexer<Compressor>>,
    /// Multiplies `q · k` before the softmax.
    pub scale: f32,
    /// `[heads]`, as in [`Attention`](super::Attention).
    pub sinks: Tensor,
    /// Applied to each head's output, to turn back the RoPE that the values came with.
    pub output_steps: Vec<HeadStep>,
    /// Each projects an equal share of the heads.
    pub o_a_proj: Vec<Linear>,
    /// From all their outputs to the hidden width.
    pub o_b_proj: Linear,
}

/// Sums up each run of `rate` tokens: every element is a mean of `kv_proj(x)` over the run, weighted
/// by `softmax(gate_proj(x) + position_bias)`.
///
/// If the projections are twice `dim` wide, runs overlap. A summary is then taken over the first
/// halves of the run before, together with the second halves of its own.
#[derive(Clone, Debug)]
pub struct Compressor {
    /// `[width, hidden]`.
    pub kv_proj: Linear,
    /// `[width, hidden]`.
    pub gate_proj: Linear,
    /// `[rate, width]`.
    pub position_bias: Tensor,
    /// The width of a summary.
    pub dim: usize,
    /// Applied to a summary, at the position of its run's first token.
    pub steps: Vec<HeadStep>,
}

impl CompressedAttention {
    pub(super) fn validate(&self, hidden: usize) -> Result<()> {
        self.q_latent.validate_single("wq_a", hidden)?;
        self.q.validate("wq_b", self.q_latent.dim)?;
        self.kv.validate_single("wkv", hidden)?;
        let (heads, dim, groups) = (self.q.count(), self.q.dim, self.o_a_proj.len());
        let mut dims = self.compressor.iter().map(|it| it.dim).chain([self.kv.dim]);
        require(dims.all(|it| it == dim), "keys and queries differ in width")?;
        require(self.sliding_window > 0, "the sliding window is empty")?;
        validate_softmax(self.scale, Some(&self.sinks), heads)?;
        self.compressor.iter().try_for_each(|compressor| compressor.validate(hidden))?;
        if let Some(indexer) = &self.indexer {
            indexer.k.validate(hidden)?;
            indexer.validate(hidden, self.q_latent.dim, indexer.k.dim)?;
            let rate = self.compressor.as_ref().map(Compressor::rate);
            require(rate == Some(indexer.k.rate()), "the indexer has no summaries to choose from")?;
        }
        self.output_steps.iter().try_for_each(|step| step.validate("the output", dim, heads))?;
        require(
            heads.is_multiple_of(groups),
            format_args!("{heads} heads make no {groups} groups"),
        )?;
        let rank = self.o_a_proj[0].outputs();
        self.o_a_proj.iter().try_for_each(|it| it.validate("wo_a", rank, heads / groups * dim))?;
        self.o_b_proj.validate("wo_b", hidden, groups * rank)
    }
}

impl Compressor {
    /// Tokens in a run.
    pub(crate) fn rate(&self) -> usize {
        self.position_bias.shape().first().copied().unwrap_or(0)
    }

    pub(crate) fn overlaps(&self) -> bool {
        self.kv_proj.outputs() > self.dim
    }

    fn validate(&self, hidden: usize) -> Result<()> {
        let width = self.dim.saturating_mul(1 + usize::from(self.overlaps()));
        self.kv_proj.validate("the compressor's wkv", width, hidden)?;
        self.gate_proj.validate("the compressor's wgate", width, hidden)?;
        expect("ape", &self.position_bias, &[self.rate(), width])?;
        self.steps.iter().try_for_each(|step| step.validate("a summary", self.dim, 1))
    }
}
