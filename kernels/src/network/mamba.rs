//! Mamba2's selective state space.

use super::{Convolution, Linear, RmsNorm, expect, require};
use crate::{Result, Tensor};

/// Mixes tokens through a state of fixed size, `[state_dim, head_dim]` for each head.
///
/// `u`, `B` and `C` are `conv1d(in_proj_ubc(x))`. From a state `S` of zeros, each token does:
///
/// ```text
/// dt = softplus(in_proj_dt(x) + dt_bias)
/// S = S * exp(-exp(a_log) * dt) + B ⊗ u * dt
/// out_proj(out_norm((CᵀS + d * u) * silu(in_proj_z(x))))
/// ```
#[derive(Clone, Debug)]
pub struct Mamba2 {
    /// `[heads * head_dim, hidden]`.
    pub in_proj_z: Linear,
    /// All heads of `u`, then all groups of `B`, then of `C`.
    pub in_proj_ubc: Linear,
    /// `[heads, hidden]`.
    pub in_proj_dt: Linear,
    /// Over `u`, `B` and `C`.
    pub conv1d: Convolution,
    /// `[heads]`.
    pub a_log: Tensor,
    /// `[heads]`.
    pub d: Tensor,
    /// `[heads]`.
    pub dt_bias: Tensor,
    /// Its weight spans all heads, but each group of them has its own mean.
    pub out_norm: RmsNorm,
    /// `[hidden, heads * head_dim]`.
    pub out_proj: Linear,
    /// Neighbouring heads share a group's `B` and `C`.
    pub groups: usize,
    /// The width of a head of `u`.
    pub head_dim: usize,
    /// The width of a group's `B` or `C`.
    pub state_dim: usize,
}

impl Mamba2 {
    pub(crate) fn heads(&self) -> usize {
        self.in_proj_dt.outputs()
    }

    pub(super) fn validate(&self, hidden: usize) -> Result<()> {
        let (heads, groups) = (self.heads(), self.groups);
        self.in_proj_dt.validate("in_proj", heads, hidden)?;
        require(
            self.state_dim > 0 && heads.is_multiple_of(groups),
            format_args!("{heads} heads can't share {groups} groups"),
        )?;
        let width = heads.saturating_mul(self.head_dim);
        let channels =
            groups.saturating_mul(self.state_dim).saturating_mul(2).saturating_add(width);
        self.in_proj_z.validate("in_proj", width, hidden)?;
        self.in_proj_ubc.validate("in_proj", channels, hidden)?;
        self.conv1d.validate(channels)?;
        expect("A_log", &self.a_log, &[heads])?;
        expect("D", &self.d, &[heads])?;
        expect("dt_bias", &self.dt_bias, &[heads])?;
        expect("mixer.norm", &self.out_norm.weight, &[width])?;
        self.out_proj.validate("out_proj", hidden, width)
    }
}
