//! A network as a list of stages: the units in which weights are kept on the GPU or copied to it.

use super::image::{Image, Matrix, Vector};
use super::support::{Shape, VECTOR};
use crate::{Attention, Block, GatedMlp, Linear, Network, Result, RmsNorm};

/// Stands for "no window" in the kernels.
const ENDLESS: usize = 1 << 30;

pub struct Stage {
    pub image: Image,
    pub work: Work,
}

/// What a stage computes, and where in its image the weights lie.
pub enum Work {
    Attention(AttentionWeights),
    Mlp(MlpWeights),
    Head(HeadWeights),
}

#[derive(Clone, Copy)]
pub struct Norm {
    pub weight: Vector,
    pub eps: f32,
}

pub struct Projection {
    pub matrix: Matrix,
    pub bias: Option<Vector>,
}

pub struct AttentionWeights {
    pub norm: Norm,
    pub qkv: Projection,
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    pub out: Projection,
    pub heads: usize,
    pub kv_heads: usize,
    pub window: usize,
    pub scale: f32,
}

pub struct MlpWeights {
    pub norm: Norm,
    pub gate_up: Projection,
    pub down: Projection,
}

/// The head for the tokens from `first_id` on.
pub struct HeadWeights {
    pub norm: Norm,
    pub matrix: Matrix,
    pub first_id: usize,
}

/// Lays out a network's blocks, and then its head in slices of at most `head_rows` tokens.
pub fn stages(network: &Network, shape: &Shape, head_rows: usize) -> Result<Vec<Stage>> {
    let builder = || Builder { image: Image::default(), exact: shape.exact };
    let mut stages = Vec::new();
    for block in &network.blocks {
        stages.push(match block {
            Block::Attention(attention) => builder().attention(attention),
            Block::GatedMlp(mlp) => builder().mlp(mlp),
            #[allow(unreachable_patterns)]
            _ => return Err(crate::Error::Unsupported("this kind of layer on CUDA".into())),
        });
    }
    for first_id in (0..network.vocab()).step_by(head_rows) {
        stages.push(builder().head(
            network,
            first_id,
            head_rows.min(network.vocab() - first_id),
        )?);
    }
    Ok(stages)
}

struct Builder {
    image: Image,
    exact: bool,
}

impl Builder {
    fn attention(mut self, block: &Attention) -> Stage {
        let weights = AttentionWeights {
            norm: self.norm(&block.norm),
            qkv: self.joined(&[&block.q_proj, &block.k_proj, &block.v_proj]),
            q_norm: block.q_norm.as_ref().map(|norm| self.norm(norm)),
            k_norm: block.k_norm.as_ref().map(|norm| self.norm(norm)),
            out: self.joined(&[&block.o_proj]),
            heads: block.heads,
            kv_heads: block.kv_heads,
            window: block.sliding_window.map_or(ENDLESS, |window| window.min(ENDLESS)),
            scale: block.scale,
        };
        Stage { image: self.image, work: Work::Attention(weights) }
    }

    fn mlp(mut self, block: &GatedMlp) -> Stage {
        let weights = MlpWeights {
            norm: self.norm(&block.norm),
            gate_up: self.joined(&[&block.gate_proj, &block.up_proj]),
            down: self.joined(&[&block.down_proj]),
        };
        Stage { image: self.image, work: Work::Mlp(weights) }
    }

    fn head(mut self, network: &Network, first_id: usize, rows: usize) -> Result<Stage> {
        let weights = HeadWeights {
            norm: self.norm(&network.norm),
            matrix: self
                .image
                .matrix(&[(&network.lm_head.rows(first_id..first_id + rows)?, rows)], self.exact),
            first_id,
        };
        Ok(Stage { image: self.image, work: Work::Head(weights) })
    }

    fn norm(&mut self, norm: &RmsNorm) -> Norm {
        Norm { weight: self.image.vector(&norm.weight), eps: norm.eps }
    }

    /// Projections of the same input become one product.
    fn joined(&mut self, linears: &[&Linear]) -> Projection {
        let height = |linear: &Linear| linear.weight.shape()[0].next_multiple_of(VECTOR);
        let weights: Vec<_> =
            linears.iter().map(|linear| (&linear.weight, height(linear))).collect();
        let biases: Vec<_> =
            linears.iter().map(|linear| (linear.bias.as_ref(), height(linear))).collect();
        Projection {
            matrix: self.image.matrix(&weights, self.exact),
            bias: biases
                .iter()
                .any(|(bias, _)| bias.is_some())
                .then(|| self.image.vectors(&biases)),
        }
    }
}
