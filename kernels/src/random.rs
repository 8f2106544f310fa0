//! Seeded networks in which every weight matters: no flat softmax, no unit norm, no zero bias.

mod formats;
mod operations;
mod variations;

use fastrand::Rng;

use crate::{
    Batch, Block, Dtype, Layer, LayerNorm, Linear, Merger, Network, Readout, RmsNorm, Sequence,
    Tensor, VisionLayer, VisionTower,
};
pub use formats::Format;

#[derive(Clone, Copy, Debug)]
pub struct NetworkSpec {
    /// `a` for attention, `d` for the delta rule, `l` for latent attention, `c` for compressed
    /// attention, `s` for Mamba2, `e` for experts and `m` for an MLP. Each is a
    /// layer, but that an MLP or experts join the layer before them.
    pub blocks: &'static str,
    pub dtype: Dtype,
    /// Of the larger matrices, where that differs.
    pub matrices: Option<Format>,
    pub vocab: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub rotary_pairs: usize,
    pub window: Option<usize>,
    pub biases: bool,
    pub head_norms: bool,
    pub tied: bool,
    /// Whether attention, or the shared expert, has a gate.
    pub gated: bool,
    pub norm_after_rope: bool,
    pub experts: usize,
    pub top_k: usize,
    pub shared_expert: bool,
    pub value_dim: usize,
    pub taps: usize,
}

pub const SMALL: NetworkSpec = NetworkSpec {
    blocks: "amam",
    dtype: Dtype::Bf16,
    vocab: 1003,
    hidden: 136,
    intermediate: 331,
    heads: 6,
    kv_heads: 2,
    head_dim: 128,
    rotary_pairs: 64,
    window: None,
    biases: false,
    head_norms: true,
    tied: false,
    matrices: None,
    gated: false,
    norm_after_rope: false,
    experts: 13,
    top_k: 3,
    shared_expert: false,
    value_dim: 128,
    taps: 4,
};

struct Generator {
    spec: NetworkSpec,
    random: Rng,
}

impl Generator {
    fn tensor(&mut self, shape: &[usize], mean: f32, deviation: f32) -> Tensor {
        let value = |_| mean + (self.random.f32() - 0.5) * 12f32.sqrt() * deviation;
        let values: Vec<f32> = (0..shape.iter().product()).map(value).collect();
        Tensor::from_f32(&values, self.spec.dtype, shape).unwrap()
    }

    fn unbiased(&mut self, outputs: usize, inputs: usize) -> Linear {
        Linear { bias: None, ..self.linear(outputs, inputs) }
    }

    fn norm(&mut self, width: usize) -> RmsNorm {
        RmsNorm { weight: self.tensor(&[width], 1.0, 0.3), eps: 0.02 * self.random.f32() }
    }

    fn layer_norm(&mut self, width: usize) -> LayerNorm {
        let RmsNorm { weight, eps } = self.norm(width);
        LayerNorm { weight, bias: self.tensor(&[width], 0.0, 0.3), eps }
    }

    fn merger(&mut self, normed: usize, merged: usize) -> Merger {
        Merger {
            norm: self.layer_norm(normed),
            fc1: (self.spec.rotary_pairs > 0).then(|| self.linear(merged, merged)),
            fc2: self.linear(self.spec.hidden, merged),
        }
    }

    fn linear(&mut self, outputs: usize, inputs: usize) -> Linear {
        Linear {
            weight: self.matrix(outputs, inputs, 1.3 / (inputs as f32).sqrt()),
            bias: self.spec.biases.then(|| self.tensor(&[outputs], 0.0, 0.3)),
        }
    }
}

impl NetworkSpec {
    fn generator(self) -> Generator {
        Generator { spec: self, random: Rng::with_seed(7) }
    }

    pub fn network(self) -> Network {
        let mut generator = self.generator();
        let lm_head = generator.linear(self.vocab, self.hidden).weight;
        let embed_tokens =
            if self.tied { lm_head.clone() } else { generator.tensor(lm_head.shape(), 0.0, 0.5) };
        let mut layers: Vec<Layer> = Vec::new();
        for kind in self.blocks.chars() {
            let block = Block::new(generator.norm(self.hidden), generator.operation(kind));
            match layers.last_mut() {
                Some(layer) if "em".contains(kind) => layer.blocks.push(block),
                _ => layers.push([block].into()),
            }
        }
        Network::new(embed_tokens, layers, generator.norm(self.hidden), lm_head)
    }

    /// A layer for each block, and a merger after each. With RoPE it is like Qwen's, else like SigLIP.
    pub fn tower(self, patch_values: usize, merge_size: usize) -> VisionTower {
        let mut generator = self.generator();
        let (width, frequencies) = (self.heads * self.head_dim, self.rotary_pairs / 2);
        let (merged, depth) = (width * merge_size.pow(2), self.blocks.len());
        let layer = |_| VisionLayer {
            norm1: generator.layer_norm(width),
            qkv: [(); 3].map(|()| generator.linear(width, width)),
            out_proj: generator.linear(width, width),
            norm2: generator.layer_norm(width),
            fc1: generator.linear(self.intermediate, width),
            fc2: generator.linear(width, self.intermediate),
        };
        let frequency = |i| 1e4f32.powf(-(i as f32) / frequencies as f32);
        VisionTower {
            layers: (0..depth).map(layer).collect(),
            patch_embed: generator.linear(width, patch_values),
            position_embedding: generator.tensor(&[49, width], 0.2, 0.5),
            inv_freq: (0..frequencies).map(frequency).collect(),
            heads: self.heads,
            merge_size,
            merger: generator.merger(width, merged),
            deepstack: (0..depth).map(|layer| (layer, generator.merger(merged, merged))).collect(),
        }
    }

    /// Reads out every `stride`th position, counted from each sequence's end.
    pub fn batch(self, lengths: &[usize], stride: usize, top: usize) -> Batch {
        let mut random = Rng::with_seed(11);
        let mut tokens = |count| (0..count).map(|_| random.u32(..self.vocab as u32)).collect();
        let sequence = |&length: &usize| Sequence {
            images: None,
            routes: None,
            tokens: tokens(length),
            readouts: (0..length)
                .rev()
                .step_by(stride)
                .map(|position| Readout {
                    position,
                    chosen: tokens(position % 4),
                    temperature: [1.0, 0.6, 1.7][position % 3],
                })
                .collect(),
        };
        Batch { sequences: lengths.iter().map(sequence).collect(), top, ..Batch::default() }
    }
}
