//! Feed-forward networks, and their activations.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Cores;
use super::matrix::Matrix;
use super::simd::exp;
use crate::{Activation, Mlp, Nonlinearity, PerLayerInput, Tensor};

impl Cores {
    /// The activations are rounded to `step`.
    pub fn mlp(&mut self, x: &Matrix, mlp: &Mlp, step: f32) -> Matrix {
        let Activation { function, limit, up_offset } = mlp.activation;
        let Some(gate_proj) = &mlp.gate_proj else {
            let mut up = self.linear(x, &mlp.up_proj);
            self.for_each_row(
                &mut up,
                #[inline(always)]
                |_, row| apply(function, row),
            );
            return self.linear(&up.coarsened(step), &mlp.down_proj);
        };
        let [mut gate, up] = self.linears(x, [gate_proj, &mlp.up_proj]);
        self.for_each_row(
            &mut gate,
            #[inline(always)]
            |index, row| {
                // Unlike `min`, `clamp` keeps a NaN.
                row.iter_mut().for_each(|gate| *gate = gate.clamp(f32::NEG_INFINITY, limit));
                apply(function, row);
                for (gate, up) in row.iter_mut().zip(up.row(index)) {
                    *gate *= up.clamp(-limit, limit) + up_offset;
                }
            },
        );
        self.linear(&gate.coarsened(step), &mlp.down_proj)
    }

    pub fn per_layer_input(
        &mut self,
        x: &Matrix,
        block: &PerLayerInput,
        embed_tokens: &Tensor,
        tokens: &[u32],
    ) -> Matrix {
        let mut input = self.linear(&Matrix::look_up(embed_tokens, tokens), &block.embedding_proj);
        self.normalize(&mut input, &block.norm);
        let own = Matrix::look_up(&block.table, tokens);
        self.combine(&mut input, &own, |x, own| (x + own * block.table_scale) * block.scale);
        let mut gate = self.linear(x, &block.gate_proj);
        apply(block.function, &mut gate.values);
        self.combine(&mut gate, &input, |gate, input| gate * input);
        self.linear(&gate, &block.out_proj)
    }
}

#[inline(always)]
pub fn apply(function: Nonlinearity, values: &mut [f32]) {
    let values = values.iter_mut();
    match function {
        Nonlinearity::Swish(alpha) => values.for_each(|x| *x /= 1.0 + exp(-alpha * *x)),
        // `(1 + tanh(y)) / 2` is `sigmoid(2y)`.
        Nonlinearity::GeluTanh => values.for_each(|x| {
            *x *= sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (*x + 0.044_715 * *x * *x * *x));
        }),
        Nonlinearity::ReluSquared => values.for_each(|x| *x = if *x < 0.0 { 0.0 } else { *x * *x }),
    }
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    (1.0 + exp(-x)).recip()
}

pub fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}
