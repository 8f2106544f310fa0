//! Causal attention that never stores the score matrix.
//!
//! Sixteen queries that share a key-value head form a panel, and meet the keys a block at a time
//! under a running softmax. Each query keeps to its own lane, so no step adds across lanes.

use std::array::from_fn;
use std::ops::Range;

use super::Cores;
use super::forward::{Pass, State};
use super::matrix::{Matrix, Tile, reserve};
use super::mlp::sigmoid;
use super::panel;
use super::simd::{LANES, Lanes, Simd, exp, vectorized};
use crate::{Attention, Result};

/// Keys per step of the running softmax.
const KEYS: usize = 48;
/// Tokens per task. All their queries use a block of keys while it is in the cache.
const TOKENS: usize = 32;

/// One key-value head's past, a row of `head_dim` for each position.
#[derive(Clone, Default)]
pub struct KvHead {
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl Cores {
    pub fn attention(
        &mut self,
        x: &Matrix,
        block: &Attention,
        pass: &Pass,
        states: &mut [State],
    ) -> Result<Matrix> {
        let [mut q, mut k, v] = self.linears(x, [&block.q_proj, &block.k_proj, &block.v_proj]);
        let gates = block.gated.then(|| take_gates(&mut q, block.head_dim));
        for (x, norm) in [(&mut q, &block.q_norm), (&mut k, &block.k_norm)] {
            let (before, after) = if block.norm_after_rope { (&None, norm) } else { (norm, &None) };
            before.iter().for_each(|norm| self.normalize(x, norm));
            self.rotate(x, block.head_dim, &pass.rotations);
            after.iter().for_each(|norm| self.normalize(x, norm));
        }
        for span in &pass.spans {
            let heads = &mut states[span.sequence].kv_heads;
            heads.resize(block.kv_heads, KvHead::default());
            for (head, start) in heads.iter_mut().zip((0..).step_by(block.head_dim)) {
                for (past, new) in [(&mut head.keys, &k), (&mut head.values, &v)] {
                    reserve(past, span.rows.len() * block.head_dim)?;
                    for row in span.rows.clone() {
                        past.extend_from_slice(&new.row(row)[start..][..block.head_dim]);
                    }
                }
            }
        }

        let (isa, group_width) = (self.isa, q.width / block.kv_heads);
        for span in &pass.spans {
            let heads = &states[span.sequence].kv_heads;
            let tiles = q.tiles(span.rows.clone(), TOKENS, group_width);
            // Later tokens have more to read, and starting with them evens out the threads.
            self.pool.for_each(tiles.into_iter().rev(), |mut tile| {
                let head = &heads[tile.columns.start / group_width];
                let position = span.position + (tile.first_row - span.rows.start);
                vectorized!(isa, |simd| attend(simd, block, head, position, &mut tile));
            });
        }
        if let Some(gates) = gates {
            self.for_each_row(
                &mut q,
                #[inline(always)]
                |index, row| {
                    row.iter_mut().zip(gates.row(index)).for_each(|(x, &g)| *x *= sigmoid(g))
                },
            );
        }
        Ok(self.linear(&q, &block.o_proj))
    }
}

/// Takes out the gate that follows each head's query.
fn take_gates(q: &mut Matrix, head_dim: usize) -> Matrix {
    let [queries, gates] = [0, 1].map(|half| {
        let heads: Vec<_> = q.values.chunks_exact(head_dim).skip(half).step_by(2).collect();
        Matrix { width: q.width / 2, values: heads.concat() }
    });
    *q = queries;
    gates
}

/// Replaces the tile's queries, whose first token is at `position`, by what they attend to.
#[inline(always)]
fn attend<S: Simd>(simd: S, block: &Attention, head: &KvHead, position: usize, tile: &mut Tile) {
    let dim = block.head_dim;
    let window = block.sliding_window.unwrap_or(usize::MAX);
    let visible = |position: usize| (position + 1).saturating_sub(window)..position + 1;
    let all_keys = visible(position).start..position + tile.rows.len();

    let mut queries = Vec::new();
    for (row, position) in tile.rows.iter_mut().zip(position..) {
        queries.extend(row.chunks_exact_mut(dim).map(|query| (query, visible(position))));
    }
    let mut panels: Vec<_> =
        queries.chunks(LANES).map(|queries| Queries::new(queries, dim)).collect();

    let mut scores = [Lanes::default(); KEYS];
    for start in all_keys.clone().step_by(KEYS) {
        for panel in &mut panels {
            let keys =
                start.max(panel.visible[0].start)..panel.visible[LANES - 1].end.min(start + KEYS);
            if keys.is_empty() {
                continue;
            }
            let (scores, stored) = (&mut scores[..keys.len()], keys.start * dim..keys.end * dim);
            scores.fill(Lanes::default());
            panel::add_product(simd, &head.keys[stored.clone()], &panel.queries, scores);
            panel.softmax(scores, keys, block.scale);
            panel::add_transposed_product(simd, &head.values[stored], scores, &mut panel.sums);
        }
    }

    for (queries, panel) in queries.chunks_mut(LANES).zip(&panels) {
        for (lane, (query, _)) in (0..LANES).zip(queries) {
            let scale = panel.total[lane].recip();
            query.iter_mut().zip(&panel.sums).for_each(|(out, sum)| *out = sum.0[lane] * scale);
        }
    }
}

/// A panel of queries, and their softmax over the keys so far.
struct Queries {
    queries: Vec<Lanes>,
    /// The positions that each lane may see, in ascending order. Spare lanes repeat the last.
    visible: [Range<usize>; LANES],
    /// The largest score.
    max: [f32; LANES],
    /// `Σ exp(score - max)`.
    total: [f32; LANES],
    /// `Σ exp(score - max) · value`.
    sums: Vec<Lanes>,
}

impl Queries {
    fn new(queries: &[(&mut [f32], Range<usize>)], dim: usize) -> Self {
        let mut packed = vec![Lanes::default(); dim];
        panel::pack(queries.iter().map(|(query, _)| &**query), &mut packed);
        Self {
            queries: packed,
            visible: from_fn(|lane| queries[lane.min(queries.len() - 1)].1.clone()),
            // Finite, so that a block in which a lane sees nothing gives it zeros and not NaN.
            max: [f32::MIN; LANES],
            total: [0.0; LANES],
            sums: vec![Lanes::default(); dim],
        }
    }

    /// Turns a block's dot products into weights, and rescales the past to match them.
    /// The scale is positive, so it can wait until the maximum has been taken off.
    #[inline(always)]
    fn softmax(&mut self, scores: &mut [Lanes], keys: Range<usize>, scale: f32) {
        if keys.start < self.visible[LANES - 1].start || keys.end > self.visible[0].end {
            for (scores, key) in scores.iter_mut().zip(keys) {
                for (score, visible) in scores.0.iter_mut().zip(&self.visible) {
                    *score = if visible.contains(&key) { *score } else { f32::NEG_INFINITY };
                }
            }
        }
        let mut max = self.max;
        for scores in &*scores {
            for (max, &score) in max.iter_mut().zip(&scores.0) {
                *max = if score > *max { score } else { *max };
            }
        }
        let mut total = [0.0; LANES];
        for scores in scores {
            for lane in 0..LANES {
                scores.0[lane] = exp((scores.0[lane] - max[lane]) * scale);
                total[lane] += scores.0[lane];
            }
        }
        let mut fade = [0.0; LANES];
        for lane in 0..LANES {
            fade[lane] = exp((self.max[lane] - max[lane]) * scale);
            self.total[lane] = self.total[lane] * fade[lane] + total[lane];
        }
        for sums in &mut self.sums {
            sums.0.iter_mut().zip(fade).for_each(|(sum, fade)| *sum *= fade);
        }
        self.max = max;
    }
}
