//! Linear attention by the gated delta rule.

use super::{Convolution, Linear, RmsNorm, expect};
use crate::{Error, Result, Tensor};

/// Mixes tokens through a state of fixed size, `[key_dim, value_dim]` for each value head.
///
/// `q`, `k` and `v` are `conv1d(in_proj_qkv(x))`. Each head of `q` and of `k` is divided by
/// `sqrt(Σx² + 1e-6)`, and `q` also by `sqrt(key_dim)`. From a state `S` of zeros, each token does:
///
/// ```text
/// S *= exp(-exp(a_log) * softplus(in_proj_a(x) + dt_bias))
/// S += k ⊗ (v - kᵀS) * sigmoid(in_proj_b(x))
/// out_proj(out_norm(qᵀS) * silu(in_proj_z(x)))
/// ```
#[derive(Clone, Debug)]
pub struct GatedDeltaNet {
    /// All heads of `q`, of `k` and of `v`.
    pub in_proj_qkv: [Linear; 3],
    /// `[value_heads * value_dim, hidden]`.
    pub in_proj_z: Linear,
    /// `[value_heads, hidden]`.
    pub in_proj_b: Linear,
    /// `[value_heads, hidden]`.
    pub in_proj_a: Linear,
    /// Over `q`, `k` and `v`, end to end.
    pub conv1d: Convolution,
    /// `[value_heads]`.
    pub a_log: Tensor,
    /// `[value_heads]`.
    pub dt_bias: Tensor,
    /// Over each value head.
    pub out_norm: RmsNorm,
    /// `[hidden, value_heads * value_dim]`.
    pub out_proj: Linear,
    /// Heads of `q` and of `k`.
    pub key_heads: usize,
    /// Value head `h` reads key head `h / (value_heads / key_heads)`.
    pub value_heads: usize,
    /// The width of a head of `q` or `k`.
    pub key_dim: usize,
    /// The width of a value head.
    pub value_dim: usize,
}

impl GatedDeltaNet {
    pub(super) fn validate(&self, hidden: usize) -> Result<()> {
        let Self { key_heads, value_heads, key_dim, value_dim, .. } = *self;
        if key_dim == 0 || !value_heads.is_multiple_of(key_heads) {
            return Err(Error::Invalid(format!(
                "{value_heads} value heads can't share {key_heads} key heads of {key_dim}"
            )));
        }
        let values = value_heads.saturating_mul(value_dim);
        let keys = key_heads.saturating_mul(key_dim);
        for (linear, width) in self.in_proj_qkv.iter().zip([keys, keys, values]) {
            linear.validate("in_proj_qkv", width, hidden)?;
        }
        self.in_proj_z.validate("in_proj_z", values, hidden)?;
        self.in_proj_b.validate("in_proj_b", value_heads, hidden)?;
        self.in_proj_a.validate("in_proj_a", value_heads, hidden)?;
        self.conv1d.validate(2 * keys + values)?;
        expect("A_log", &self.a_log, &[value_heads])?;
        expect("dt_bias", &self.dt_bias, &[value_heads])?;
        expect("linear_attn.norm", &self.out_norm.weight, &[value_dim])?;
        self.out_proj.validate("out_proj", hidden, values)
    }
}
