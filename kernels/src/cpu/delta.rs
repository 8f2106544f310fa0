//! The gated delta rule, a token at a time and a head to a task.
//!
//! The chunked form exists to feed tensor cores. Here it would only add arithmetic, to a step that
//! is already small beside the block's projections.

use super::Cores;
use super::forward::{Pass, Span, State};
use super::matrix::Matrix;
use super::mlp::{sigmoid, silu};
use super::simd::{dot, exp, vectorized};
use crate::GatedDeltaNet;

const L2_NORM_EPS: f32 = 1e-6;

/// What the block remembers of a sequence.
#[derive(Clone, Default)]
pub struct RecurrentState {
    /// The convolution's last `taps - 1` inputs.
    recent: Vec<f32>,
    /// `[value_heads, key_dim, value_dim]`.
    heads: Vec<f32>,
}

impl Cores {
    pub fn gated_delta_net(
        &mut self,
        x: &Matrix,
        block: &GatedDeltaNet,
        pass: &Pass,
        states: &mut [State],
    ) -> Matrix {
        let GatedDeltaNet { key_heads, value_heads, key_dim, value_dim, .. } = *block;
        let [qkv, z, b, a] = self
            .linears(x, [&block.in_proj_qkv, &block.in_proj_z, &block.in_proj_b, &block.in_proj_a]);
        let (isa, a_log, dt_bias) = (self.isa, block.a_log.to_f32(), block.dt_bias.to_f32());

        let mut mixed = Matrix::zeros(x.height(), z.width);
        for span in &pass.spans {
            let RecurrentState { recent, heads } = &mut states[span.sequence].delta;
            let qkv = self.convolve(&qkv, span, block, recent);
            heads.resize(value_heads * key_dim * value_dim, 0.0);
            let tiles = mixed.tiles(span.rows.clone(), span.rows.len(), value_dim);
            let tasks =
                tiles.into_iter().zip(heads.chunks_exact_mut(key_dim * value_dim)).enumerate();
            self.pool.for_each(tasks, |(head, (mut tile, state))| {
                let key_head = head / (value_heads / key_heads);
                for ((out, qkv), row) in tile.rows.iter_mut().zip(qkv.rows()).zip(span.rows.clone())
                {
                    let token = Token {
                        q: &qkv[key_head * key_dim..][..key_dim],
                        k: &qkv[(key_heads + key_head) * key_dim..][..key_dim],
                        v: &qkv[2 * key_heads * key_dim..][tile.columns.clone()],
                        decay: exp(-a_log[head].exp() * softplus(a.row(row)[head] + dt_bias[head])),
                        beta: sigmoid(b.row(row)[head]),
                    };
                    vectorized!(isa, |_simd| token.step(state, out));
                }
            });
        }

        self.normalize(&mut mixed, &block.out_norm);
        self.for_each_row(
            &mut mixed,
            #[inline(always)]
            |index, row| row.iter_mut().zip(z.row(index)).for_each(|(x, &z)| *x *= silu(z)),
        );
        self.linear(&mixed, &block.out_proj)
    }

    /// The span's `q`, `k` and `v`, ready for the rule.
    fn convolve(
        &mut self,
        qkv: &Matrix,
        span: &Span,
        block: &GatedDeltaNet,
        recent: &mut Vec<f32>,
    ) -> Matrix {
        let (channels, taps, key_dim) = (qkv.width, block.taps(), block.key_dim);
        recent.resize((taps - 1) * channels, 0.0);
        let inputs =
            [recent, &qkv.values[span.rows.start * channels..span.rows.end * channels]].concat();
        recent.copy_from_slice(&inputs[span.rows.len() * channels..]);

        let stored = block.conv1d.to_f32();
        let by_tap: Vec<_> =
            (0..taps).flat_map(|tap| stored[tap..].iter().step_by(taps)).copied().collect();
        let mut outputs = Matrix::zeros(span.rows.len(), channels);
        self.for_each_row(
            &mut outputs,
            #[inline(always)]
            |index, row| {
                let window = inputs[index * channels..].chunks_exact(channels);
                for (weights, inputs) in by_tap.chunks_exact(channels).zip(window) {
                    row.iter_mut().zip(weights).zip(inputs).for_each(|((y, w), x)| *y += w * x);
                }
                row.iter_mut().for_each(|y| *y = silu(*y));
                for head in row.chunks_exact_mut(key_dim).take(2 * block.key_heads) {
                    let scale = (dot(head, head) + L2_NORM_EPS).sqrt().recip();
                    head.iter_mut().for_each(|x| *x *= scale);
                }
            },
        );
        outputs
    }
}

/// One token, as one value head sees it.
struct Token<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    decay: f32,
    beta: f32,
}

impl Token<'_> {
    /// Updates the head's state, and adds what `q` reads from it to `out`.
    #[inline(always)]
    fn step(&self, state: &mut [f32], out: &mut [f32]) {
        let mut recalled = vec![0.0; out.len()];
        for (row, k) in state.chunks_exact(out.len()).zip(self.k) {
            recalled.iter_mut().zip(row).for_each(|(recalled, state)| *recalled += k * state);
        }
        let mut delta = recalled;
        delta.iter_mut().zip(self.v).for_each(|(x, v)| *x = (v - *x * self.decay) * self.beta);

        let scale = (self.q.len() as f32).sqrt().recip();
        for ((row, k), q) in state.chunks_exact_mut(out.len()).zip(self.k).zip(self.q) {
            for ((state, delta), out) in row.iter_mut().zip(&delta).zip(&mut *out) {
                *state = *state * self.decay + k * delta;
                *out += q * scale * *state;
            }
        }
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}
