//! RMSNorm.

use super::Cores;
use super::matrix::Matrix;
use super::simd::dot;
use crate::RmsNorm;

impl Cores {
    /// Normalizes each run of values as long as the norm's weight: a whole row, or each head.
    pub fn normalize(&mut self, x: &mut Matrix, norm: &RmsNorm) {
        let weight = norm.weight.to_f32();
        self.for_each_row(
            x,
            #[inline(always)]
            |_, row| {
                for run in row.chunks_exact_mut(weight.len()) {
                    let scale = (dot(run, run) / run.len() as f32 + norm.eps).sqrt().recip();
                    run.iter_mut().zip(&weight).for_each(|(x, weight)| *x = *x * scale * weight);
                }
            },
        );
    }
}
