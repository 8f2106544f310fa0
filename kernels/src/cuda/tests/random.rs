//! Seeded networks in which every weight matters: no flat softmax, no unit norm, no zero bias.

use fastrand::Rng;

use crate::{
    Attention, Batch, Block, Dtype, GatedMlp, Linear, Network, Readout, RmsNorm, Rope, Sequence,
    Tensor,
};

#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    /// `a` for attention and `m` for an MLP.
    pub blocks: &'static str,
    pub dtype: Dtype,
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
}

pub const SMALL: Recipe = Recipe {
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
};

struct Maker {
    recipe: Recipe,
    random: Rng,
}

impl Maker {
    fn tensor(&mut self, shape: &[usize], mean: f32, deviation: f32) -> Tensor {
        let value = |_| mean + (self.random.f32() - 0.5) * 12f32.sqrt() * deviation;
        let values: Vec<f32> = (0..shape.iter().product()).map(value).collect();
        Tensor::from_f32(&values, self.recipe.dtype, shape).unwrap()
    }

    fn norm(&mut self, width: usize) -> RmsNorm {
        RmsNorm { weight: self.tensor(&[width], 1.0, 0.3), eps: 0.02 * self.random.f32() }
    }

    fn linear(&mut self, outputs: usize, inputs: usize) -> Linear {
        Linear {
            weight: self.tensor(&[outputs, inputs], 0.0, 1.3 / (inputs as f32).sqrt()),
            bias: self.recipe.biases.then(|| self.tensor(&[outputs], 0.0, 0.3)),
        }
    }

    fn block(&mut self, kind: char) -> Block {
        let Recipe { hidden, intermediate, heads, kv_heads, head_dim, head_norms, .. } =
            self.recipe;
        match kind {
            'a' => Block::Attention(Attention {
                norm: self.norm(hidden),
                q_proj: self.linear(heads * head_dim, hidden),
                k_proj: self.linear(kv_heads * head_dim, hidden),
                v_proj: self.linear(kv_heads * head_dim, hidden),
                o_proj: self.linear(hidden, heads * head_dim),
                q_norm: head_norms.then(|| self.norm(head_dim)),
                k_norm: head_norms.then(|| self.norm(head_dim)),
                norm_after_rope: false,
                gated: false,
                heads,
                kv_heads,
                head_dim,
                scale: 1.2 / (head_dim as f32).sqrt(),
                sliding_window: self.recipe.window,
            }),
            _ => Block::GatedMlp(GatedMlp {
                norm: self.norm(hidden),
                gate_proj: self.linear(intermediate, hidden),
                up_proj: self.linear(intermediate, hidden),
                down_proj: self.linear(hidden, intermediate),
            }),
        }
    }
}

impl Recipe {
    pub fn network(self) -> Network {
        let mut maker = Maker { recipe: self, random: Rng::with_seed(7) };
        let lm_head = maker.linear(self.vocab, self.hidden).weight;
        let frequency = |i| 1e4f32.powf(-(i as f32) / self.rotary_pairs as f32);
        Network {
            embed_tokens: if self.tied {
                lm_head.clone()
            } else {
                maker.tensor(lm_head.shape(), 0.0, 0.5)
            },
            blocks: self.blocks.chars().map(|kind| maker.block(kind)).collect(),
            rope: Rope {
                inv_freq: (0..self.rotary_pairs).map(frequency).collect(),
                attention_factor: 1.1,
            },
            norm: maker.norm(self.hidden),
            lm_head,
        }
    }

    /// Reads out every `stride`th position, counted from each sequence's end.
    pub fn batch(self, lengths: &[usize], stride: usize, top: usize) -> Batch {
        let mut random = Rng::with_seed(11);
        let mut tokens = |count| (0..count).map(|_| random.u32(..self.vocab as u32)).collect();
        let sequence = |&length: &usize| Sequence {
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
        Batch { sequences: lengths.iter().map(sequence).collect(), top }
    }
}
