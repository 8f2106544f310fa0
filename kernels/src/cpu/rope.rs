//! Rotary position embedding.

use super::Cores;
use super::matrix::Matrix;
use crate::Rope;

/// For each row of a pass, the cosine of every frequency's angle and then its sine.
pub struct Rotations {
    frequencies: usize,
    table: Vec<f32>,
}

impl Rotations {
    pub fn new(rope: &Rope, positions: impl Iterator<Item = usize>) -> Self {
        let mut table = Vec::new();
        for position in positions {
            let angles = rope.inv_freq.iter().map(|frequency| position as f32 * frequency);
            table.extend(angles.clone().map(|angle| angle.cos() * rope.attention_factor));
            table.extend(angles.map(|angle| angle.sin() * rope.attention_factor));
        }
        Self { frequencies: rope.inv_freq.len(), table }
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
