//! Rotary position embedding.

use super::Cores;
use super::matrix::Matrix;

/// For each row of a pass, the cosine of every frequency's angle and then its sine.
pub struct Rotations {
    frequencies: usize,
    table: Vec<f32>,
}

impl Rotations {
    /// `position` takes a row and the index of a frequency, since images have several axes.
    pub fn new(
        inv_freq: &[f32],
        factor: f32,
        rows: usize,
        position: impl Fn(usize, usize) -> usize,
    ) -> Self {
        let mut table = Vec::new();
        for row in 0..rows {
            let angles = (0..inv_freq.len()).map(|i| position(row, i) as f32 * inv_freq[i]);
            table.extend(angles.clone().map(|angle| angle.cos() * factor));
            table.extend(angles.map(|angle| angle.sin() * factor));
        }
        Self { frequencies: inv_freq.len(), table }
    }
}

impl Cores {
    pub fn rotate(&mut self, x: &mut Matrix, head_dim: usize, rotations: &Rotations) {
        let n = rotations.frequencies;
        self.for_each_row(
            x,
            #[inline(always)]
            |index, row| {
                let (cos, sin) = rotations.table[index * 2 * n..][..2 * n].split_at(n);
                for head in row.chunks_exact_mut(head_dim) {
                    let (low, high) = head.split_at_mut(n);
                    for ((a, b), (cos, sin)) in low.iter_mut().zip(high).zip(cos.iter().zip(sin)) {
                        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                    }
                }
            },
        );
    }
}
