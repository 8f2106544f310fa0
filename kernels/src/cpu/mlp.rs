//! The gated feed-forward network.

use super::Cores;
use super::matrix::Matrix;
use super::simd::exp;
use crate::Linear;

impl Cores {
    /// `down(silu(gate(x)) * up(x))`.
    pub fn gated_mlp(&mut self, x: &Matrix, [gate, up, down]: [&Linear; 3]) -> Matrix {
        let [mut gate, up] = self.linears(x, [gate, up]);
        self.for_each_row(
            &mut gate,
            #[inline(always)]
            |index, row| {
                for (gate, up) in row.iter_mut().zip(up.row(index)) {
                    *gate = silu(*gate) * up;
                }
            },
        );
        self.linear(&gate, down)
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
