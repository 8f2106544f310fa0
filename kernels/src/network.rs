//! A network as a family describes it. Fields are named after transformers' modules.

mod delta;
mod moe;

use crate::{Error, Result, Tensor};
pub use delta::GatedDeltaNet;
pub use moe::{Expert, Moe};

/// A decoder-only language model: `lm_head(norm(blocks(embed_tokens[ids])))`.
#[derive(Clone, Debug)]
pub struct Network {
    /// `[vocab, hidden]`.
    pub embed_tokens: Tensor,
    /// Applied in order. A Llama layer is two blocks: attention, then an MLP.
    pub blocks: Vec<Block>,
    /// The rotary embedding that all attention blocks share.
    pub rope: Rope,
    /// The norm before the head.
    pub norm: RmsNorm,
    /// `[vocab, hidden]`. With tied embeddings, a clone of `embed_tokens`.
    pub lm_head: Tensor,
}

/// One step along the residual stream: `hidden += block(block.norm(hidden))`.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a network holds a few hundred, built once")]
pub enum Block {
    /// Causal self-attention.
    Attention(Attention),
    /// A SiLU-gated feed-forward network.
    GatedMlp(GatedMlp),
    /// A mixture of such networks.
    Moe(Moe),
    /// Linear attention.
    GatedDeltaNet(GatedDeltaNet),
}

/// Causal grouped-query attention: `o_proj(attend(rope(q_norm(q)), rope(k_norm(k)), v))`.
#[derive(Clone, Debug)]
pub struct Attention {
    /// `input_layernorm`.
    pub norm: RmsNorm,
    /// `[heads * head_dim, hidden]`, or twice as tall if `gated`.
    pub q_proj: Linear,
    /// `[kv_heads * head_dim, hidden]`.
    pub k_proj: Linear,
    /// `[kv_heads * head_dim, hidden]`.
    pub v_proj: Linear,
    /// `[hidden, heads * head_dim]`.
    pub o_proj: Linear,
    /// Over each query head.
    pub q_norm: Option<RmsNorm>,
    /// Over each key head.
    pub k_norm: Option<RmsNorm>,
    /// Whether those two norms come after RoPE, not before it.
    pub norm_after_rope: bool,
    /// Whether `q_proj` gives each head's query and then a gate of the same width. The gate's
    /// sigmoid multiplies that head's output before `o_proj`.
    pub gated: bool,
    /// Query heads. Head `h` reads key and value head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The width of every head.
    pub head_dim: usize,
    /// Multiplies `q · k` before the softmax; usually `head_dim^-0.5`.
    pub scale: f32,
    /// How many positions a query sees, its own included. `None` is all of them.
    pub sliding_window: Option<usize>,
}

/// `down_proj(silu(gate_proj(x)) * up_proj(x))`.
#[derive(Clone, Debug)]
pub struct GatedMlp {
    /// `post_attention_layernorm`.
    pub norm: RmsNorm,
    /// `[intermediate, hidden]`.
    pub gate_proj: Linear,
    /// `[intermediate, hidden]`.
    pub up_proj: Linear,
    /// `[hidden, intermediate]`.
    pub down_proj: Linear,
}

/// `x · weightᵀ + bias`.
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
}

/// `x / sqrt(mean(x²) + eps) * weight`.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    /// One factor per element.
    pub weight: Tensor,
    /// `rms_norm_eps`.
    pub eps: f32,
}

/// Rotary position embedding, in transformers' `rotate_half` layout.
///
/// With `n` frequencies, elements `i` and `i + n` of a head turn by the angle
/// `position * inv_freq[i]`, rounded to fp32 as transformers does. Elements from `2n` on stay.
#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians per position, with any scaling applied.
    pub inv_freq: Vec<f32>,
    /// Multiplies both cosine and sine; 1 except under YaRN.
    pub attention_factor: f32,
}

impl Network {
    /// How many tokens there are.
    pub fn vocab(&self) -> usize {
        self.embed_tokens.shape().first().copied().unwrap_or(0)
    }

    /// The width of the residual stream.
    pub fn hidden(&self) -> usize {
        self.embed_tokens.shape().get(1).copied().unwrap_or(0)
    }

    /// Checks that all shapes agree and none is empty, so that a device can index without checks.
    pub(crate) fn validate(&self) -> Result<()> {
        let (vocab, hidden) = (self.vocab(), self.hidden());
        expect("embed_tokens", &self.embed_tokens, &[vocab, hidden])?;
        expect("norm", &self.norm.weight, &[hidden])?;
        expect("lm_head", &self.lm_head, &[vocab, hidden])?;
        self.blocks.iter().enumerate().try_for_each(|(index, block)| {
            match block {
                Block::Attention(attention) => attention.validate(hidden, &self.rope),
                Block::GatedMlp(mlp) => mlp.validate(hidden),
                Block::Moe(moe) => moe.validate(hidden),
                Block::GatedDeltaNet(delta) => delta.validate(hidden),
            }
            .map_err(|error| Error::Invalid(format!("block {index}: {error}")))
        })
    }
}

impl Attention {
    fn validate(&self, hidden: usize, rope: &Rope) -> Result<()> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        let invalid = |reason: String| Err(Error::Invalid(reason));
        if !heads.is_multiple_of(kv_heads) {
            return invalid(format!("{heads} heads can't share {kv_heads} key-value heads"));
        }
        if 2 * rope.inv_freq.len() > head_dim {
            return invalid(format!("RoPE is wider than a head of {head_dim}"));
        }
        if self.sliding_window == Some(0) {
            return invalid("the sliding window is empty".into());
        }
        let (q_width, kv_width) =
            (heads.saturating_mul(head_dim), kv_heads.saturating_mul(head_dim));
        expect("input_layernorm", &self.norm.weight, &[hidden])?;
        self.q_proj.validate(
            "q_proj",
            q_width.saturating_mul(1 + usize::from(self.gated)),
            hidden,
        )?;
        self.k_proj.validate("k_proj", kv_width, hidden)?;
        self.v_proj.validate("v_proj", kv_width, hidden)?;
        self.o_proj.validate("o_proj", hidden, q_width)?;
        self.q_norm.iter().try_for_each(|norm| expect("q_norm", &norm.weight, &[head_dim]))?;
        self.k_norm.iter().try_for_each(|norm| expect("k_norm", &norm.weight, &[head_dim]))
    }
}

impl GatedMlp {
    fn validate(&self, hidden: usize) -> Result<()> {
        expect("post_attention_layernorm", &self.norm.weight, &[hidden])?;
        validate_mlp([&self.gate_proj, &self.up_proj, &self.down_proj], hidden)
    }
}

fn validate_mlp([gate, up, down]: [&Linear; 3], hidden: usize) -> Result<()> {
    gate.validate("gate_proj", gate.outputs(), hidden)?;
    up.validate("up_proj", gate.outputs(), hidden)?;
    down.validate("down_proj", hidden, gate.outputs())
}

impl Linear {
    pub(crate) fn outputs(&self) -> usize {
        self.weight.shape().first().copied().unwrap_or(0)
    }

    pub(crate) fn validate(&self, name: &str, outputs: usize, inputs: usize) -> Result<()> {
        expect(name, &self.weight, &[outputs, inputs])?;
        self.bias.iter().try_for_each(|bias| expect(&format!("{name}'s bias"), bias, &[outputs]))
    }
}

pub(crate) fn expect(name: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
    let actual = tensor.shape();
    if actual != shape {
        Err(Error::Invalid(format!("{name} has shape {actual:?}, but should have {shape:?}")))
    } else if shape.contains(&0) {
        Err(Error::Invalid(format!("{name} is empty")))
    } else {
        Ok(())
    }
}
