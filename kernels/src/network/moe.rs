//! A mixture of experts.

use super::{Linear, RmsNorm, expect, validate_mlp};
use crate::{Error, Result};

/// `Σ weight · expert(x)` over the `top_k` experts to which `softmax(router(x))` gives most weight.
///
/// Routing is done in fp32 at every precision: a flipped choice is a large error, not a small one.
#[derive(Clone, Debug)]
pub struct Moe {
    /// `post_attention_layernorm`.
    pub norm: RmsNorm,
    /// `[experts, hidden]`.
    pub router: Linear,
    /// At least `top_k`.
    pub experts: Vec<Expert>,
    /// How many experts a token goes through. Of equals, the first is chosen.
    pub top_k: usize,
    /// Whether the chosen weights are scaled to add up to 1.
    pub norm_topk_prob: bool,
    /// An expert that every token goes through as well.
    pub shared_expert: Option<Expert>,
    /// `[1, hidden]`. Its sigmoid is the shared expert's weight, which is otherwise 1.
    pub shared_expert_gate: Option<Linear>,
}

/// `down_proj(silu(gate_proj(x)) * up_proj(x))`.
#[derive(Clone, Debug)]
pub struct Expert {
    /// `[intermediate, hidden]`.
    pub gate_proj: Linear,
    /// `[intermediate, hidden]`.
    pub up_proj: Linear,
    /// `[hidden, intermediate]`.
    pub down_proj: Linear,
}

impl Moe {
    pub(super) fn validate(&self, hidden: usize) -> Result<()> {
        let (top_k, experts) = (self.top_k, self.experts.len());
        if !(1..=experts).contains(&top_k) {
            return Err(Error::Invalid(format!(
                "a token can't choose {top_k} of {experts} experts"
            )));
        }
        expect("post_attention_layernorm", &self.norm.weight, &[hidden])?;
        self.router.validate("the router", experts, hidden)?;
        if let Some(gate) = &self.shared_expert_gate {
            gate.validate("shared_expert_gate", 1, hidden)?;
        }
        self.experts.iter().chain(&self.shared_expert).try_for_each(|expert| {
            validate_mlp([&expert.gate_proj, &expert.up_proj, &expert.down_proj], hidden)
        })
    }
}
