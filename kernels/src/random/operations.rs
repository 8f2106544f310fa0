//! Random operations of each kind.

use super::{Generator, NetworkSpec};
use crate::{
    Activation, Attention, CompressedAttention, Compressor, Convolution, Dtype, GatedDeltaNet,
    HeadStep, Heads, Indexer, LatentAttention, Mamba2, Mlp, Moe, Operation, Pairing, Rope, Router,
    Selection, Tensor,
};

impl Generator {
    pub(super) fn operation(&mut self, kind: char) -> Operation {
        let NetworkSpec { hidden, intermediate, .. } = self.spec;
        match kind {
            'a' => Operation::Attention(self.attention()),
            'c' => Operation::CompressedAttention(self.compressed()),
            'd' => Operation::GatedDeltaNet(self.delta()),
            'e' => Operation::Moe(self.moe()),
            'l' => Operation::LatentAttention(self.latent()),
            's' => Operation::Mamba2(self.mamba()),
            _ => {
                let shapes =
                    [[intermediate, hidden], [intermediate, hidden], [hidden, intermediate]];
                Operation::Mlp(Mlp::gated(
                    shapes.map(|[to, from]| self.linear(to, from)),
                    Activation::SILU,
                ))
            }
        }
    }

    pub(super) fn rope(&self) -> Rope {
        let pairs = self.spec.rotary_pairs;
        let frequency = |i| 1e4f32.powf(-(i as f32) / pairs as f32);
        Rope { attention_factor: 1.1, ..Rope::new((0..pairs).map(frequency)) }
    }

    /// Interleaved, at the end of a head.
    fn late_rope(&self, dim: usize) -> HeadStep {
        let offset = dim - 2 * self.spec.rotary_pairs;
        HeadStep::Rope(Rope { pairing: Pairing::Interleaved, offset, ..self.rope() })
    }

    /// Normalized, and then with these steps.
    pub(super) fn heads(&mut self, [count, dim, inputs]: [usize; 3], later: &[HeadStep]) -> Heads {
        let steps =
            [HeadStep::Norm(self.norm(dim))].into_iter().chain(later.iter().cloned()).collect();
        Heads { proj: self.linear(count * dim, inputs), dim, steps }
    }

    fn attention(&mut self) -> Attention {
        let NetworkSpec { hidden, heads, kv_heads, head_dim, gated, .. } = self.spec;
        let rope = [HeadStep::Rope(self.rope())];
        let [mut q, mut k, mut v] =
            [heads, kv_heads, kv_heads].map(|count| self.heads([count, head_dim, hidden], &rope));
        v.steps.clear();
        for steps in [&mut q.steps, &mut k.steps] {
            match (self.spec.head_norms, self.spec.norm_after_rope) {
                (false, _) => drop(steps.remove(0)),
                (true, true) => steps.reverse(),
                (true, false) => {}
            }
        }
        Attention {
            scale: 1.2 / (head_dim as f32).sqrt(),
            sliding_window: self.spec.window,
            gate_proj: gated.then(|| self.linear(heads * head_dim, hidden)),
            ..Attention::new([q, k, v], self.linear(hidden, heads * head_dim))
        }
    }

    fn latent(&mut self) -> LatentAttention {
        let NetworkSpec { hidden, heads, head_dim, value_dim, rotary_pairs, .. } = self.spec;
        let (q_rank, rank, rotary) = (72, 96, 2 * rotary_pairs);
        let dim = head_dim + rotary;
        LatentAttention {
            q_latent: Some(self.heads([1, q_rank, hidden], &[])),
            q: Heads {
                proj: self.linear(heads * dim, q_rank),
                dim,
                steps: vec![self.late_rope(dim)],
            },
            latent: self.heads([1, rank, hidden], &[]),
            k_rope: Heads {
                proj: self.linear(rotary, hidden),
                dim: rotary,
                steps: vec![self.late_rope(rotary)],
            },
            kv_b_proj: self.unbiased(heads * (head_dim + value_dim), rank),
            scale: (dim as f32).sqrt().recip(),
            selection: Selection::All,
            o_proj: self.linear(hidden, heads * value_dim),
        }
    }

    pub(super) fn indexer<K>(&mut self, q_inputs: usize, k: K) -> Indexer<K> {
        let NetworkSpec { hidden, head_dim, .. } = self.spec;
        let q = Heads {
            proj: self.linear(24 * head_dim, q_inputs),
            dim: head_dim,
            steps: vec![self.late_rope(head_dim)],
        };
        Indexer { q, k, weights_proj: self.unbiased(24, hidden), top_k: 11 }
    }

    pub(super) fn compressor(&mut self, rate: usize, overlaps: bool) -> Compressor {
        let NetworkSpec { hidden, head_dim: dim, .. } = self.spec;
        let width = dim * (1 + usize::from(overlaps));
        Compressor {
            kv_proj: self.unbiased(width, hidden),
            gate_proj: self.unbiased(width, hidden),
            position_bias: self.tensor(&[rate, width], 0.0, 1.0),
            dim,
            steps: vec![HeadStep::Norm(self.norm(dim)), self.late_rope(dim)],
        }
    }

    fn compressed(&mut self) -> CompressedAttention {
        let NetworkSpec { hidden, heads, head_dim, .. } = self.spec;
        let rope = [self.late_rope(head_dim)];
        CompressedAttention {
            q_latent: self.heads([1, 72, hidden], &[]),
            q: self.heads([heads, head_dim, 72], &rope),
            kv: self.heads([1, head_dim, hidden], &rope),
            sliding_window: 19,
            compressor: Some(self.compressor(16, false)),
            indexer: None,
            scale: (head_dim as f32).sqrt().recip(),
            sinks: self.tensor(&[heads], 1.0, 1.0),
            output_steps: rope.into(),
            o_a_proj: (0..2).map(|_| self.unbiased(40, heads / 2 * head_dim)).collect(),
            o_b_proj: self.linear(hidden, 80),
        }
    }

    pub(super) fn expert(&mut self, outer: usize, inner: usize) -> Mlp {
        let shapes = [[inner, outer], [inner, outer], [outer, inner]];
        Mlp::gated(shapes.map(|[to, from]| self.unbiased(to, from)), Activation::SILU)
    }

    fn moe(&mut self) -> Moe {
        let NetworkSpec { hidden, intermediate, experts, top_k, shared_expert, gated, .. } =
            self.spec;
        let router = Router {
            normalize: top_k.is_multiple_of(2),
            ..Router::new(self.linear(experts, hidden), top_k)
        };
        Moe {
            shared_expert: shared_expert.then(|| self.expert(hidden, intermediate + 10)),
            shared_expert_gate: gated.then(|| self.linear(1, hidden)),
            ..Moe::new(router, (0..experts).map(|_| self.expert(hidden, intermediate)).collect())
        }
    }

    /// From a head that remembers the whole prompt to one that forgets at once.
    fn a_log(&self) -> Tensor {
        let heads = self.spec.heads;
        let values: Vec<f32> =
            (0..heads).map(|head| 10.0 * head as f32 / heads as f32 - 7.0).collect();
        Tensor::from_f32(&values, Dtype::F32, &[heads]).unwrap()
    }

    fn delta(&mut self) -> GatedDeltaNet {
        let NetworkSpec { hidden, heads, kv_heads, head_dim, value_dim, taps, .. } = self.spec;
        let widths = [kv_heads * head_dim, kv_heads * head_dim, heads * value_dim];
        GatedDeltaNet {
            in_proj_qkv: widths.map(|width| self.unbiased(width, hidden)),
            in_proj_z: self.unbiased(heads * value_dim, hidden),
            in_proj_b: self.unbiased(heads, hidden),
            in_proj_a: self.unbiased(heads, hidden),
            conv1d: Convolution {
                weight: self.tensor(&[widths.iter().sum(), 1, taps], 0.0, 0.6),
                bias: None,
            },
            a_log: self.a_log(),
            dt_bias: self.tensor(&[heads], 0.0, 1.0),
            out_norm: self.norm(value_dim),
            out_proj: self.linear(hidden, heads * value_dim),
            key_heads: kv_heads,
            value_heads: heads,
            key_dim: head_dim,
            value_dim,
        }
    }

    fn mamba(&mut self) -> Mamba2 {
        let NetworkSpec {
            hidden,
            heads,
            kv_heads: groups,
            head_dim: state_dim,
            value_dim: head_dim,
            taps,
            ..
        } = self.spec;
        let (width, channels) = (heads * head_dim, heads * head_dim + 2 * groups * state_dim);
        Mamba2 {
            in_proj_z: self.unbiased(width, hidden),
            in_proj_ubc: self.unbiased(channels, hidden),
            in_proj_dt: self.unbiased(heads, hidden),
            conv1d: Convolution {
                weight: self.tensor(&[channels, 1, taps], 0.0, 0.6),
                bias: Some(self.tensor(&[channels], 0.0, 0.3)),
            },
            a_log: self.a_log(),
            d: self.tensor(&[heads], 1.0, 0.3),
            dt_bias: self.tensor(&[heads], -1.0, 1.0),
            out_norm: self.norm(width),
            out_proj: self.linear(hidden, width),
            groups,
            head_dim,
            state_dim,
        }
    }
}
