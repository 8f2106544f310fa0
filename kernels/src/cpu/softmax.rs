//! The core of all attention, which never stores the score matrix.
//!
//! Sixteen queries that share a key-value head form a panel, and meet the keys a block at a time
//! under a running softmax. Each query keeps to its own lane, so no step adds across lanes.

use std::array::from_fn;
use std::ops::Range;

use super::Cores;
use super::matrix::{Matrix, Tile, append};
use super::panel;
use super::simd::{LANES, Lanes, Simd, exp, vectorized};
use crate::Result;

/// Keys per step of the running softmax.
const KEYS: usize = 48;
/// Tokens per task, and queries, at most. All of them use a block of keys while it is in the cache.
const TOKENS: usize = 32;
const QUERIES: usize = 256;

/// The positions that a row's queries may see. Neither end moves back from one row to the next.
type Visible<'a> = &'a (dyn Fn(usize) -> Range<usize> + Sync);
/// The keys, each with its value, that a row's queries see of one key-value head.
type Entries<'a, 'kv> = &'a (dyn Fn(usize, usize) -> Vec<[&'kv [f32]; 2]> + Sync);

/// The widths of a head, and what its softmax is taken over.
#[derive(Clone, Copy)]
pub struct Softmax<'a> {
    pub key_dim: usize,
    pub value_dim: usize,
    pub scale: f32,
    /// One for each query head.
    pub sinks: Option<&'a [f32]>,
}

/// One key-value head's past, a row for each position.
#[derive(Clone, Default)]
pub struct KvHead {
    pub keys: Vec<f32>,
    values: Vec<f32>,
}

impl KvHead {
    pub fn at(&self, position: usize, softmax: Softmax) -> [&[f32]; 2] {
        self.over(position..position + 1, softmax)
    }

    fn over(&self, positions: Range<usize>, softmax: Softmax) -> [&[f32]; 2] {
        [(&self.keys, softmax.key_dim), (&self.values, softmax.value_dim)]
            .map(|(past, dim)| &past[positions.start * dim..positions.end * dim])
    }
}

/// Appends the keys and values in `rows` to each head's past.
pub fn append_kv(heads: &mut [KvHead], k: &Matrix, v: &Matrix, rows: Range<usize>) -> Result<()> {
    let count = heads.len();
    for (index, head) in heads.iter_mut().enumerate() {
        for (past, new) in [(&mut head.keys, k), (&mut head.values, v)] {
            let dim = new.width / count;
            rows.clone().try_for_each(|row| append(past, &new.row(row)[index * dim..][..dim]))?;
        }
    }
    Ok(())
}

impl Cores {
    /// Writes what the queries in `rows` attend to, where each sees a range of positions.
    pub fn attend(
        &mut self,
        out: &mut Matrix,
        q: &Matrix,
        rows: Range<usize>,
        heads: &[KvHead],
        softmax: Softmax,
        visible: Visible,
    ) {
        let (isa, width) = (self.isa, out.width / heads.len());
        let tokens = (QUERIES * softmax.value_dim / width).clamp(1, TOKENS);
        // Later tokens have more to read, and starting with them evens out the threads.
        self.pool.for_each(out.tiles(rows, tokens, width).into_iter().rev(), |mut tile| {
            let (head, mut panels) =
                (&heads[tile.columns.start / width], panels(q, &tile, softmax, visible));
            let all =
                visible(tile.first_row).start..visible(tile.first_row + tile.rows.len() - 1).end;
            vectorized!(isa, |simd| {
                for start in all.clone().step_by(KEYS) {
                    for panel in &mut panels {
                        let end = panel.visible[LANES - 1].end.min(start + KEYS);
                        let keys = start.max(panel.visible[0].start)..end;
                        if !keys.is_empty() {
                            panel.meet(simd, head.over(keys.clone(), softmax), keys, softmax.scale);
                        }
                    }
                }
            });
            finish(&panels, &mut tile, softmax);
        });
    }

    /// The same, where each row has a list of its own for each of `kv_heads`.
    pub fn attend_to(
        &mut self,
        out: &mut Matrix,
        q: &Matrix,
        rows: Range<usize>,
        kv_heads: usize,
        softmax: Softmax,
        entries: Entries,
    ) {
        let (isa, width) = (self.isa, out.width / kv_heads);
        self.pool.for_each(out.tiles(rows, 1, width), |mut tile| {
            let entries = entries(tile.first_row, tile.columns.start / width);
            let mut panels = panels(q, &tile, softmax, &|_| 0..KEYS);
            let mut gathered = [Vec::new(), Vec::new()];
            for entries in entries.chunks(KEYS) {
                for (part, gathered) in gathered.iter_mut().enumerate() {
                    gathered.clear();
                    entries.iter().for_each(|entry| gathered.extend_from_slice(entry[part]));
                }
                let block = gathered.each_ref().map(Vec::as_slice);
                for panel in &mut panels {
                    vectorized!(isa, |simd| panel.meet(
                        simd,
                        block,
                        0..entries.len(),
                        softmax.scale
                    ));
                }
            }
            finish(&panels, &mut tile, softmax);
        });
    }
}

/// The queries whose results belong in `tile`, row after row.
fn panels(q: &Matrix, tile: &Tile, softmax: Softmax, visible: Visible) -> Vec<Queries> {
    let Softmax { key_dim, value_dim, scale, sinks } = softmax;
    let mut queries = Vec::new();
    for row in (tile.first_row..).take(tile.rows.len()) {
        for head in tile.columns.start / value_dim..tile.columns.end / value_dim {
            let sink = sinks.map(|sinks| sinks[head] / scale);
            queries.push((&q.row(row)[head * key_dim..][..key_dim], visible(row), sink));
        }
    }
    queries.chunks(LANES).map(|queries| Queries::new(queries, softmax)).collect()
}

fn finish(panels: &[Queries], tile: &mut Tile, softmax: Softmax) {
    let outputs = tile.rows.iter_mut().flat_map(|row| row.chunks_exact_mut(softmax.value_dim));
    for (index, out) in outputs.enumerate() {
        let (panel, lane) = (&panels[index / LANES], index % LANES);
        let scale = panel.total[lane].recip();
        out.iter_mut().zip(&panel.sums).for_each(|(out, sum)| *out = sum.0[lane] * scale);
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
    /// Takes each query with what it sees, and with its sink as a score before scaling.
    fn new(queries: &[(&[f32], Range<usize>, Option<f32>)], softmax: Softmax) -> Self {
        let mut packed = vec![Lanes::default(); softmax.key_dim];
        panel::pack(queries.iter().map(|query| query.0), &mut packed);
        let query = |lane: usize| &queries[lane.min(queries.len() - 1)];
        Self {
            queries: packed,
            visible: from_fn(|lane| query(lane).1.clone()),
            // Finite, so that a block in which a lane sees nothing gives it zeros and not NaN.
            max: from_fn(|lane| {
                query(lane).2.map_or(f32::MIN, |sink| sink.clamp(f32::MIN, f32::MAX))
            }),
            total: from_fn(|lane| f32::from(query(lane).2.is_some())),
            sums: vec![Lanes::default(); softmax.value_dim],
        }
    }

    #[inline(always)]
    fn meet<S: Simd>(
        &mut self,
        simd: S,
        [keys, values]: [&[f32]; 2],
        at: Range<usize>,
        scale: f32,
    ) {
        let scores = &mut [Lanes::default(); KEYS][..at.len()];
        panel::add_product(simd, keys, &self.queries, scores);
        self.softmax(scores, at, scale);
        panel::add_transposed_product(simd, values, scores, &mut self.sums);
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
