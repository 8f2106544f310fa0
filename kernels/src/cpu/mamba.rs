//! Mamba2, a token at a time and a head to a task.

use super::Cores;
use super::matrix::Matrix;
use super::mlp::{silu, softplus};
use super::pass::{Pass, State};
use super::simd::{exp, vectorized};
use crate::Mamba2;

impl Cores {
    pub fn mamba2(
        &mut self,
        x: &Matrix,
        block: &Mamba2,
        pass: &Pass,
        states: &mut [State],
    ) -> Matrix {
        let (heads, &Mamba2 { groups, head_dim, state_dim, .. }) = (block.heads(), block);
        let [z, ubc, dt] =
            self.linears(x, [&block.in_proj_z, &block.in_proj_ubc, &block.in_proj_dt]);
        let [a_log, d, dt_bias] = [&block.a_log, &block.d, &block.dt_bias].map(|it| it.to_f32());
        let isa = self.isa;

        let mut mixed = Matrix::zeros(x.height(), z.width);
        for span in &pass.spans {
            let State { recent, recurrent, .. } = &mut states[span.sequence];
            let ubc = self.convolve(&ubc, span, &block.conv1d, recent);
            recurrent.resize(heads * state_dim * head_dim, 0.0);
            let tiles = mixed.tiles(span.rows.clone(), span.rows.len(), head_dim);
            let tasks = tiles.into_iter().zip(recurrent.chunks_exact_mut(state_dim * head_dim));
            self.pool.for_each(tasks.enumerate(), |(head, (mut tile, state))| {
                let b = z.width + head / (heads / groups) * state_dim;
                for ((out, ubc), row) in tile.rows.iter_mut().zip(ubc.rows()).zip(span.rows.clone())
                {
                    let (u, dt) = (&ubc[tile.columns.clone()], dt.row(row)[head] + dt_bias[head]);
                    let (b, c) = (&ubc[b..][..state_dim], &ubc[b + groups * state_dim..]);
                    let dt = softplus(dt);
                    let decay = exp(-a_log[head].exp() * dt);
                    vectorized!(isa, |_simd| {
                        out.iter_mut().zip(u).for_each(|(out, u)| *out = d[head] * u);
                        for ((state, b), c) in state.chunks_exact_mut(head_dim).zip(b).zip(c) {
                            for ((state, u), out) in state.iter_mut().zip(u).zip(&mut **out) {
                                *state = *state * decay + b * dt * u;
                                *out += c * *state;
                            }
                        }
                    });
                }
            });
        }

        self.combine(
            &mut mixed,
            &z,
            #[inline(always)]
            |x, z| x * silu(z),
        );
        self.normalize_in_groups(&mut mixed, &block.out_norm, groups);
        self.linear(&mixed.coarsened(pass.rounding.inputs), &block.out_proj)
    }
}
