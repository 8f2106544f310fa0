//! What is done to heads between their projection and their use: norms, RoPE and scales.

use super::Cores;
use super::matrix::Matrix;
use super::pass::Place;
use crate::{HeadStep, Heads, Pairing, Rope};

impl Cores {
    /// Projects `x`, whose rows are at `places`, and takes each set of heads through its steps.
    pub fn heads<const N: usize>(
        &mut self,
        x: &Matrix,
        all: [&Heads; N],
        places: &[Place],
    ) -> [Matrix; N] {
        let mut projected = self.linears(x, all.map(|heads| &heads.proj));
        for (y, heads) in projected.iter_mut().zip(all) {
            self.head_steps(y, heads.dim, &heads.steps, places);
        }
        projected
    }

    pub fn head_steps(&mut self, x: &mut Matrix, dim: usize, steps: &[HeadStep], places: &[Place]) {
        for step in steps {
            match step {
                HeadStep::Norm(norm) => self.normalize(x, norm),
                HeadStep::LayerNorm(norm) => *x = self.layer_norm(x.clone(), norm),
                HeadStep::Rope(rope) => self.rotate(x, dim, rope, |row, pair| {
                    let Place { position, length, mrope, .. } = places[row];
                    let position =
                        mrope.map_or(position, |it| it.positions[position][it.axes[pair]]);
                    position as f32 * rope.frequencies(length)[pair]
                }),
                HeadStep::ScaleByPosition { beta, period } => {
                    for (row, place) in x.rows_mut().zip(places) {
                        let factor = 1.0 + beta * ((place.position / period) as f32).ln_1p();
                        row.iter_mut().for_each(|x| *x *= factor);
                    }
                }
            }
        }
    }

    /// Turns each head's pairs. `angle` takes a row and the index of a pair.
    pub fn rotate(
        &mut self,
        x: &mut Matrix,
        dim: usize,
        rope: &Rope,
        angle: impl Fn(usize, usize) -> f32 + Sync,
    ) {
        let (pairs, factor) = (rope.inv_freq.len(), rope.attention_factor);
        self.for_each_row(
            x,
            #[inline(always)]
            |index, row| {
                let turns = (0..pairs).map(|pair| angle(index, pair).sin_cos());
                let turns: Vec<_> = turns.map(|(sin, cos)| (sin * factor, cos * factor)).collect();
                let turn = |a: &mut f32, b: &mut f32, &(sin, cos): &(f32, f32)| {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                };
                for head in row.chunks_exact_mut(dim) {
                    let head = &mut head[rope.offset..];
                    match rope.pairing {
                        Pairing::Halves => {
                            let (low, high) = head.split_at_mut(pairs);
                            let pairs = low.iter_mut().zip(high).zip(&turns);
                            pairs.for_each(|((a, b), by)| turn(a, b, by));
                        }
                        Pairing::Interleaved => {
                            let pairs = head.as_chunks_mut().0.iter_mut().zip(&turns);
                            pairs.for_each(|([a, b], by)| turn(a, b, by));
                        }
                    }
                }
            },
        );
    }
}
