//! Feed-forward networks.

use super::{Linear, RmsNorm, expect};
use crate::{Result, Tensor};

/// `down_proj(f(gate_proj(x)) * up_proj(x))`, or without a gate `down_proj(f(up_proj(x)))`.
#[derive(Clone, Debug)]
pub struct Mlp {
    /// `[intermediate, hidden]`.
    pub gate_proj: Option<Linear>,
    /// `[intermediate, hidden]`.
    pub up_proj: Linear,
    /// `[hidden, intermediate]`.
    pub down_proj: Linear,
    /// `f`, and how it meets the other factor.
    pub activation: Activation,
}

/// `function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`. Without a gate, only the
/// function is used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    /// Of the gate.
    pub function: Nonlinearity,
    /// Infinite if there is none.
    pub limit: f32,
    /// 1 in gpt-oss.
    pub up_offset: f32,
}

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Nonlinearity {
    /// `x * sigmoid(alpha * x)`, with this `alpha`. At 1 it is SiLU.
    Swish(f32),
    /// GELU, by its approximation with tanh.
    GeluTanh,
    /// `max(x, 0)²`.
    ReluSquared,
}

/// Gates a vector that depends only on the token: `out_proj(f(gate_proj(x)) * input)`, where `input`
/// is `scale * (norm(embedding_proj(embed_tokens[id])) + table_scale * table[id])`.
#[derive(Clone, Debug)]
pub struct PerLayerInput {
    /// `[width, hidden]`.
    pub gate_proj: Linear,
    /// `f`.
    pub function: Nonlinearity,
    /// `[width, hidden]`. It reads the network's table, without `embed_scale`.
    pub embedding_proj: Linear,
    /// Over `width`.
    pub norm: RmsNorm,
    /// `[vocab, width]`.
    pub table: Tensor,
    /// Multiplies the table's row.
    pub table_scale: f32,
    /// Multiplies the sum.
    pub scale: f32,
    /// `[hidden, width]`.
    pub out_proj: Linear,
}

impl Activation {
    /// Llama's.
    pub const SILU: Self = Self::of(Nonlinearity::Swish(1.0));

    /// Without a limit or an offset.
    pub const fn of(function: Nonlinearity) -> Self {
        Self { function, limit: f32::INFINITY, up_offset: 0.0 }
    }
}

impl Mlp {
    /// With a gate.
    pub fn gated([gate, up_proj, down_proj]: [Linear; 3], activation: Activation) -> Self {
        Self { gate_proj: Some(gate), up_proj, down_proj, activation }
    }

    pub(super) fn validate(&self, hidden: usize) -> Result<()> {
        let width = self.up_proj.outputs();
        self.gate_proj.iter().try_for_each(|gate| gate.validate("gate_proj", width, hidden))?;
        self.up_proj.validate("up_proj", width, hidden)?;
        self.down_proj.validate("down_proj", hidden, width)?;
        super::require(self.activation.limit > 0.0, "the activation's limit is not positive")
    }
}

impl PerLayerInput {
    pub(super) fn validate(&self, vocab: usize, hidden: usize) -> Result<()> {
        let width = self.gate_proj.outputs();
        self.gate_proj.validate("per_layer_input_gate", width, hidden)?;
        self.embedding_proj.validate("per_layer_model_projection", width, hidden)?;
        expect("per_layer_projection_norm", &self.norm.weight, &[width])?;
        expect("embed_tokens_per_layer", &self.table, &[vocab, width])?;
        self.out_proj.validate("per_layer_projection", hidden, width)
    }
}
