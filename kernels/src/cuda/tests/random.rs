//! Seeded networks in which every weight matters: no flat softmax, no unit norm, no zero bias.

use std::sync::Arc;

use fastrand::Rng;

use crate::{
    Attention, Batch, Block, Dtype, Expert, GatedDeltaNet, GatedMlp, LayerNorm, Linear, Merger,
    Moe, Network, Readout, RmsNorm, Rope, Scales, Sequence, Tensor, VisionLayer, VisionTower,
};

#[derive(Clone, Copy, Debug)]
pub struct NetworkSpec {
    /// `a` for attention, `d` for the delta rule, `e` for experts and `m` for an MLP.
    pub blocks: &'static str,
    pub dtype: Dtype,
    /// Of the larger matrices, where that differs.
    pub matrices: Option<Dtype>,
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

    fn matrix(&mut self, rows: usize, columns: usize, deviation: f32) -> Tensor {
        // The block, and the deviation of the stored elements.
        let (dtype, block, spread) = match self.spec.matrices.filter(|_| rows > 16) {
            Some(Dtype::Fp8) => {
                (Dtype::Fp8, if rows.is_multiple_of(2) { [48, 64] } else { [5, 12] }, 100.0)
            }
            Some(Dtype::Fp4) => (Dtype::Fp4, [1, 16], 2.9),
            other => {
                let values = self.tensor(&[rows, columns], 0.0, deviation).to_f32();
                return Tensor::from_f32(
                    &values,
                    other.unwrap_or(self.spec.dtype),
                    &[rows, columns],
                )
                .unwrap();
            }
        };
        let finite = |byte: u8| if byte & 0x7f == 0x7f { 0 } else { byte };
        let bytes: Vec<u8> = (0..rows * columns).map(|_| finite(self.random.u8(..))).collect();
        let shape = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
        let grid = if dtype == Dtype::Fp4 {
            let near_one: Vec<u8> =
                (0..shape[0] * shape[1]).map(|_| self.random.u8(0x30..0x3e)).collect();
            Tensor::new(Arc::new(near_one), 0, Dtype::Fp8, &shape).unwrap()
        } else {
            self.tensor(&shape, 1.0, 0.3)
        };
        let scales = Scales { grid, block, multiplier: deviation, divisor: spread };
        Tensor::new(Arc::new(bytes), 0, dtype, &[rows, columns]).unwrap().scaled(scales).unwrap()
    }

    fn unbiased(&mut self, outputs: usize, inputs: usize) -> Linear {
        Linear { bias: None, ..self.linear(outputs, inputs) }
    }

    fn expert(&mut self, intermediate: usize) -> Expert {
        Expert {
            gate_proj: self.unbiased(intermediate, self.spec.hidden),
            up_proj: self.unbiased(intermediate, self.spec.hidden),
            down_proj: self.unbiased(self.spec.hidden, intermediate),
        }
    }

    fn moe(&mut self) -> Moe {
        let NetworkSpec { hidden, intermediate, experts, top_k, shared_expert, gated, .. } =
            self.spec;
        Moe {
            norm: self.norm(hidden),
            router: self.linear(experts, hidden),
            experts: (0..experts).map(|_| self.expert(intermediate)).collect(),
            top_k,
            norm_topk_prob: top_k.is_multiple_of(2),
            shared_expert: shared_expert.then(|| self.expert(intermediate + 10)),
            shared_expert_gate: gated.then(|| self.linear(1, hidden)),
        }
    }

    fn delta(&mut self) -> GatedDeltaNet {
        let NetworkSpec { hidden, heads, kv_heads, head_dim, value_dim, taps, .. } = self.spec;
        let channels = 2 * kv_heads * head_dim + heads * value_dim;
        // From a head that remembers the whole prompt to one that forgets at once.
        let a_log: Vec<f32> =
            (0..heads).map(|head| 10.0 * head as f32 / heads as f32 - 7.0).collect();
        GatedDeltaNet {
            norm: self.norm(hidden),
            in_proj_qkv: self.unbiased(channels, hidden),
            in_proj_z: self.unbiased(heads * value_dim, hidden),
            in_proj_b: self.unbiased(heads, hidden),
            in_proj_a: self.unbiased(heads, hidden),
            conv1d: self.tensor(&[channels, 1, taps], 0.0, 0.6),
            a_log: Tensor::from_f32(&a_log, Dtype::F32, &[heads]).unwrap(),
            dt_bias: self.tensor(&[heads], 0.0, 1.0),
            out_norm: self.norm(value_dim),
            out_proj: self.linear(hidden, heads * value_dim),
            key_heads: kv_heads,
            value_heads: heads,
            key_dim: head_dim,
            value_dim,
        }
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

    fn block(&mut self, kind: char) -> Block {
        let NetworkSpec { hidden, intermediate, heads, kv_heads, head_dim, head_norms, .. } =
            self.spec;
        match kind {
            'a' => Block::Attention(Attention {
                norm: self.norm(hidden),
                q_proj: self.linear((1 + usize::from(self.spec.gated)) * heads * head_dim, hidden),
                k_proj: self.linear(kv_heads * head_dim, hidden),
                v_proj: self.linear(kv_heads * head_dim, hidden),
                o_proj: self.linear(hidden, heads * head_dim),
                q_norm: head_norms.then(|| self.norm(head_dim)),
                k_norm: head_norms.then(|| self.norm(head_dim)),
                norm_after_rope: self.spec.norm_after_rope,
                gated: self.spec.gated,
                heads,
                kv_heads,
                head_dim,
                scale: 1.2 / (head_dim as f32).sqrt(),
                sliding_window: self.spec.window,
            }),
            'd' => Block::GatedDeltaNet(self.delta()),
            'e' => Block::Moe(self.moe()),
            _ => Block::GatedMlp(GatedMlp {
                norm: self.norm(hidden),
                gate_proj: self.linear(intermediate, hidden),
                up_proj: self.linear(intermediate, hidden),
                down_proj: self.linear(hidden, intermediate),
            }),
        }
    }
}

impl NetworkSpec {
    pub fn network(self) -> Network {
        let mut generator = Generator { spec: self, random: Rng::with_seed(7) };
        let lm_head = generator.linear(self.vocab, self.hidden).weight;
        let frequency = |i| 1e4f32.powf(-(i as f32) / self.rotary_pairs as f32);
        Network {
            embed_tokens: if self.tied {
                lm_head.clone()
            } else {
                generator.tensor(lm_head.shape(), 0.0, 0.5)
            },
            blocks: self.blocks.chars().map(|kind| generator.block(kind)).collect(),
            rope: Rope {
                inv_freq: (0..self.rotary_pairs).map(frequency).collect(),
                attention_factor: 1.1,
            },
            norm: generator.norm(self.hidden),
            lm_head,
        }
    }

    /// A layer for each block, and a merger after each. With RoPE it is like Qwen's, else like SigLIP.
    pub fn tower(self, patch_values: usize, merge_size: usize) -> VisionTower {
        let mut generator = Generator { spec: self, random: Rng::with_seed(7) };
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
