//! Which networks the CUDA device runs, and the widths that its kernels are compiled for.

use crate::{Block, Error, Network, Precision, Result};

/// Kernels move eight elements at a time.
pub const VECTOR: usize = 8;

/// What is the same for every block of a network.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub exact: bool,
    pub hidden: usize,
    pub head_dim: usize,
    pub rotary_pairs: usize,
}

impl Shape {
    /// The width of a head inside attention.
    pub fn padded_dim(&self) -> usize {
        self.head_dim.next_power_of_two().max(64)
    }

    /// How many bf16 values stand for one operand of a product.
    pub fn planes(&self) -> usize {
        if self.exact { 2 } else { 1 }
    }

    /// The bytes of `width` activations, whether operands or products.
    pub fn bytes(&self, width: usize) -> usize {
        2 * self.planes() * width
    }
}

/// Refuses by name whatever the kernels don't implement.
pub fn supported(network: &Network, precision: Precision) -> Result<Shape> {
    let refuse = |what: String| Err(Error::Unsupported(format!("{what} on CUDA")));
    let hidden = network.hidden();
    if !hidden.is_multiple_of(VECTOR) {
        return refuse(format!("hidden_size {hidden}, which is not a multiple of {VECTOR},"));
    }
    let mut head_dim = None;
    for block in &network.blocks {
        let attention = match block {
            Block::Attention(attention) => attention,
            Block::GatedMlp(_) => continue,
            Block::Moe(_) => return refuse("a mixture of experts".into()),
            Block::GatedDeltaNet(_) => return refuse("the gated delta rule".into()),
        };
        if attention.gated {
            return refuse("gated attention".into());
        }
        if attention.norm_after_rope {
            return refuse("a norm after RoPE".into());
        }
        let width = attention.head_dim;
        if !width.is_multiple_of(VECTOR) || width > 256 {
            return refuse(format!(
                "head_dim {width}, which is not a multiple of {VECTOR} up to 256,"
            ));
        }
        if *head_dim.get_or_insert(width) != width {
            return refuse("a head_dim that differs between layers".into());
        }
        if !(attention.scale.is_normal() && attention.scale > 0.0) {
            return refuse(format!("an attention scale of {}", attention.scale));
        }
    }
    Ok(Shape {
        exact: precision == Precision::Exact,
        hidden,
        head_dim: head_dim.unwrap_or(VECTOR),
        rotary_pairs: head_dim.map_or(0, |_| network.rope.inv_freq.len()),
    })
}
