//! Hyper-connections: several residual streams, mixed anew around every branch.

use super::{Linear, require};
use crate::Result;

/// Computes `linear(norm(streams)) * scales + base` from all of a token's streams, end to end.
///
/// The first value for each stream gives `sigmoid(value) + eps`, its weight in their sum.
#[derive(Clone, Debug)]
pub struct StreamWeights {
    /// `[values, streams * hidden]`, without a bias.
    pub linear: Linear,
    /// Of the RMSNorm, which has no weight.
    pub norm_eps: f32,
    /// One for each value.
    pub scales: Vec<f32>,
    /// One for each value.
    pub base: Vec<f32>,
    /// `hc_eps`.
    pub eps: f32,
}

/// The branch reads the streams' weighted sum. Stream `j` then becomes
/// `2 * sigmoid(post[j]) * branch + Σ mix[i][j] * stream[i]`.
///
/// `mix` starts as `softmax + eps` along each row. Its columns, and from then on its rows and its
/// columns in turn, are divided by their sum plus `eps`.
#[derive(Clone, Debug)]
pub struct HyperConnection {
    /// Gives the weights in the sum, then `post`, then the logits of `mix`.
    pub weights: StreamWeights,
    /// How often the columns are divided.
    pub sinkhorn_iterations: usize,
}

impl StreamWeights {
    pub(super) fn validate_join(&self, hidden: usize) -> Result<()> {
        self.validate(self.linear.outputs(), self.linear.outputs().saturating_mul(hidden))
    }

    fn validate(&self, values: usize, inputs: usize) -> Result<()> {
        self.linear.validate("hc_fn", values, inputs)?;
        require(
            [self.scales.len(), self.base.len()] == [values; 2] && self.linear.bias.is_none(),
            "a hyper-connection lacks a scale or a base",
        )
    }
}

impl HyperConnection {
    pub(super) fn validate(&self, streams: usize, hidden: usize) -> Result<()> {
        self.weights.validate((2 + streams) * streams, streams * hidden)
    }
}
