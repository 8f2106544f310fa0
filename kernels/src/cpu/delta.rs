//! The gated delta rule, a token at a time and a head to a task.
//!
//! The chunked form exists to feed tensor cores. Here it would only add arithmetic, to a step that
//! is already small beside the block's projections.

use super::Cores;
use super::matrix::Matrix;
use super::mlp::{sigmoid, silu, softplus};
use super::pass::{Pass, State};
use super::simd::{dot, exp, vectorized};
use crate::GatedDeltaNet;

const L2_NORM_EPS: f32 = 1e-6;

impl Cores {
    pub fn gated_delta_net(
        &mut self,
        x: &Matrix,
        block: &GatedDeltaNet,
        pass: &Pass,
        states: &mut [State],
    ) -> Matrix {
        let GatedDeltaNet { key_heads, value_heads, key_dim, value_dim, .. } = *block;
        let qkv = Matrix::beside(&self.linears(x, block.in_proj_qkv.each_ref()));
        let [z, b, a] = self.linears(x, [&block.in_proj_z, &block.in_proj_b, &block.in_proj_a]);
        let (isa, a_log, dt_bias) = (self.isa, block.a_log.to_f32(), block.dt_bias.to_f32());

        let mut mixed = Matrix::zeros(x.height(), z.width);
        for span in &pass.spans {
            let State { recent, recurrent: heads, .. } = &mut states[span.sequence];
            let mut qkv = self.convolve(&qkv, span, &block.conv1d, recent);
            self.for_each_row(
                &mut qkv,
                #[inline(always)]
                |_, row| {
                    for head in row.chunks_exact_mut(key_dim).take(2 * key_heads) {
                        let scale = (dot(head, head) + L2_NORM_EPS).sqrt().recip();
                        head.iter_mut().for_each(|x| *x *= scale);
                    }
                },
            );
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
        self.combine(
            &mut mixed,
            &z,
            #[inline(always)]
            |x, z| x * silu(z),
        );
        self.linear(&mixed.coarsened(pass.rounding.inputs), &block.out_proj)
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
