//! RMSNorm and LayerNorm.

use super::Cores;
use super::matrix::Matrix;
use super::simd::dot;
use crate::{LayerNorm, RmsNorm};

impl Cores {
    /// Normalizes each run of values as long as the norm's weight: a whole row, or each head.
    pub fn normalize(&mut self, x: &mut Matrix, norm: &RmsNorm) {
        self.normalize_in_groups(x, norm, 1);
    }

    pub fn normalized(&mut self, mut x: Matrix, norm: Option<&RmsNorm>) -> Matrix {
        norm.iter().for_each(|norm| self.normalize(&mut x, norm));
        x
    }

    /// Takes the mean over each of `groups` equal parts of such a run.
    pub fn normalize_in_groups(&mut self, x: &mut Matrix, norm: &RmsNorm, groups: usize) {
        let weight = norm.weight.to_f32();
        let length = weight.len() / groups;
        self.for_each_row(
            x,
            #[inline(always)]
            |_, row| {
                for (run, weight) in row.chunks_exact_mut(length).zip(weight.chunks(length).cycle())
                {
                    let scale = (dot(run, run) / length as f32 + norm.eps).sqrt().recip();
                    run.iter_mut().zip(weight).for_each(|(x, weight)| *x = *x * scale * weight);
                }
            },
        );
    }

    /// The same for a LayerNorm, which is RMSNorm between taking off the mean and adding a bias.
    pub fn layer_norm(&mut self, mut x: Matrix, norm: &LayerNorm) -> Matrix {
        let bias = norm.bias.to_f32();
        let ones = vec![1.0; bias.len()];
        for run in x.values.chunks_exact_mut(bias.len()) {
            let mean = dot(run, &ones) / run.len() as f32;
            run.iter_mut().for_each(|x| *x -= mean);
        }
        self.normalize(&mut x, &RmsNorm { weight: norm.weight.clone(), eps: norm.eps });
        for run in x.values.chunks_exact_mut(bias.len()) {
            run.iter_mut().zip(&bias).for_each(|(x, bias)| *x += bias);
        }
        x
    }
}
