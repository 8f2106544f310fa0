//! Queries, keys and values: a projection, and what is then done to each head.

use std::sync::Arc;

use super::{Linear, RmsNorm, expect, require};
use crate::{LayerNorm, Result};

/// A projection whose outputs are heads.
#[derive(Clone, Debug)]
pub struct Heads {
    /// `[count * dim, inputs]`.
    pub proj: Linear,
    /// The width of a head.
    pub dim: usize,
    /// Applied in order.
    pub steps: Vec<HeadStep>,
}

/// Something that is done to heads between their projection and their use.
#[derive(Clone, Debug)]
pub enum HeadStep {
    /// Over each head, or over all together if its weight is that long.
    Norm(RmsNorm),
    /// Over each head.
    LayerNorm(LayerNorm),
    /// A rotation by position.
    Rope(Rope),
    /// Multiplies by `1 + beta * ln(1 + floor(position / period))`.
    ScaleByPosition {
        /// `llama_4_scaling_beta`.
        beta: f32,
        /// The context that the model was first trained on.
        period: usize,
    },
}

/// Rotary position embedding.
///
/// Pair `i` of a head turns by the angle `position * inv_freq[i]`, rounded to fp32 as transformers
/// does. Elements that are in no pair stay.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position, with any scaling applied.
    pub inv_freq: Arc<[f32]>,
    /// Under LongRoPE, a length, and the frequencies for all of a sequence that is longer.
    pub long: Option<(usize, Arc<[f32]>)>,
    /// Multiplies both cosine and sine.
    pub attention_factor: f32,
    /// Which elements turn together.
    pub pairing: Pairing,
    /// How many elements of a head come before those that turn.
    pub offset: usize,
}

/// Which two elements make up pair `i` of `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `i` and `i + n`, as in transformers' `rotate_half`.
    Halves,
    /// `2i` and `2i + 1`.
    Interleaved,
}

impl Heads {
    /// How many heads there are.
    pub fn count(&self) -> usize {
        self.proj.outputs().checked_div(self.dim).unwrap_or(0)
    }

    pub(super) fn validate(&self, name: &str, inputs: usize) -> Result<()> {
        self.proj.validate(name, self.count() * self.dim, inputs)?;
        self.steps.iter().try_for_each(|step| step.validate(name, self.dim, self.count()))
    }

    pub(super) fn validate_single(&self, name: &str, inputs: usize) -> Result<()> {
        self.proj.validate(name, self.dim, inputs)?;
        self.validate(name, inputs)
    }
}

impl HeadStep {
    pub(super) fn validate(&self, name: &str, dim: usize, count: usize) -> Result<()> {
        let norm = format!("{name}'s norm");
        match self {
            Self::Norm(RmsNorm { weight, .. }) if weight.shape() == [count * dim] => Ok(()),
            Self::Norm(RmsNorm { weight, .. }) => expect(&norm, weight, &[dim]),
            Self::LayerNorm(LayerNorm { weight, bias, .. }) => {
                [weight, bias].iter().try_for_each(|tensor| expect(&norm, tensor, &[dim]))
            }
            Self::Rope(Rope { inv_freq, long, offset, .. }) => require(
                offset.saturating_add(2 * inv_freq.len()) <= dim
                    && long.iter().all(|(_, long)| long.len() == inv_freq.len()),
                format_args!("RoPE is wider than a head of {dim}"),
            ),
            Self::ScaleByPosition { period, .. } => require(*period > 0, "a period is empty"),
        }
    }
}

impl Rope {
    /// Turns the start of each head, in halves, and scales nothing.
    pub fn new(inv_freq: impl IntoIterator<Item = f32>) -> Self {
        let inv_freq = inv_freq.into_iter().collect();
        Self { inv_freq, long: None, attention_factor: 1.0, pairing: Pairing::Halves, offset: 0 }
    }

    /// The frequencies for a sequence of this length.
    pub(crate) fn frequencies(&self, length: usize) -> &[f32] {
        match &self.long {
            Some((limit, long)) if length > *limit => long,
            _ => &self.inv_freq,
        }
    }
}
