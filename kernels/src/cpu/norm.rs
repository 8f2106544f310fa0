//! RMSNorm.

use super::Cores;
use super::matrix::Matrix;
use super::simd::{self, LANES};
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
                    let scale = (sum_of_squares(run) / run.len() as f32 + norm.eps).sqrt().recip();
                    run.iter_mut().zip(&weight).for_each(|(x, weight)| *x = *x * scale * weight);
                }
            },
        );
    }
}

#[inline(always)]
pub fn sum_of_squares(values: &[f32]) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for values in whole {
        sums.iter_mut().zip(values).for_each(|(sum, x)| *sum += x * x);
    }
    simd::sum(sums) + rest.iter().map(|x| x * x).sum::<f32>()
}
