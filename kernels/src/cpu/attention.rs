//! Attention that never stores the score matrix.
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

/// The positions that a row's queries may see. Neither end moves back from one row to the next.
type Visible<'a> = &'a (dyn Fn(usize) -> Range<usize> + Sync);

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
        let window = block.sliding_window.unwrap_or(usize::MAX);
        for span in &pass.spans {
            let heads = &mut states[span.sequence].kv_heads;
            heads.resize(block.kv_heads, KvHead::default());
            append_kv(heads, &k, &v, span.rows.clone())?;
            let visible = |row: usize| {
                let end = span.position + (row - span.rows.start) + 1;
                end.saturating_sub(window)..end
            };
            self.attend(&mut q, span.rows.clone(), heads, block.head_dim, block.scale, &visible);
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

    /// Replaces the queries in `rows` by what they attend to.
    pub fn attend(
        &mut self,
        q: &mut Matrix,
        rows: Range<usize>,
        heads: &[KvHead],
        dim: usize,
        scale: f32,
        visible: Visible,
    ) {
        let (isa, group_width) = (self.isa, q.width / heads.len());
        // Later tokens have more to read, and starting with them evens out the threads.
        self.pool.for_each(q.tiles(rows, TOKENS, group_width).into_iter().rev(), |mut tile| {
            let head = &heads[tile.columns.start / group_width];
            vectorized!(isa, |simd| attend_tile(simd, &mut tile, head, dim, scale, visible));
        });
    }
}

/// Appends the keys and values in `rows` to each head's past.
pub fn append_kv(heads: &mut [KvHead], k: &Matrix, v: &Matrix, rows: Range<usize>) -> Result<()> {
    let dim = k.width / heads.len();
    for (head, start) in heads.iter_mut().zip((0..).step_by(dim)) {
        for (past, new) in [(&mut head.keys, k), (&mut head.values, v)] {
            reserve(past, rows.len() * dim)?;
            rows.clone().for_each(|row| past.extend_from_slice(&new.row(row)[start..][..dim]));
        }
    }
    Ok(())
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

#[inline(always)]
fn attend_tile<S: Simd>(
    simd: S,
    tile: &mut Tile,
    head: &KvHead,
    dim: usize,
    scale: f32,
    visible: Visible,
) {
    let all_keys = visible(tile.first_row).start..visible(tile.first_row + tile.rows.len() - 1).end;
    let mut queries = Vec::new();
    for (row, index) in tile.rows.iter_mut().zip(tile.first_row..) {
        queries.extend(row.chunks_exact_mut(dim).map(|query| (query, visible(index))));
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
            panel.softmax(scores, keys, scale);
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
