//! The indexers that choose which keys a query sees.

use std::ops::Range;

use super::Cores;
use super::matrix::Matrix;
use super::panel;
use super::pass::Place;
use super::simd::{self, LANES, Lanes, Simd, dot, vectorized};
use crate::{BlockIndexer, Indexer};

/// Keys that are scored at a time.
const KEYS: usize = 48;

/// An indexer's side of a pass.
pub struct IndexQueries {
    q: Matrix,
    weights: Matrix,
    top_k: usize,
}

impl Cores {
    pub fn index_queries<K>(
        &mut self,
        x: &Matrix,
        q_input: &Matrix,
        indexer: &Indexer<K>,
        places: &[Place],
    ) -> IndexQueries {
        let [q] = self.heads(q_input, [&indexer.q], places);
        IndexQueries { q, weights: self.linear(x, &indexer.weights_proj), top_k: indexer.top_k }
    }

    /// For each of `rows`, the best among the first `seen(row)` keys.
    pub fn select(
        &mut self,
        queries: &IndexQueries,
        rows: Range<usize>,
        keys: &[f32],
        seen: &(dyn Fn(usize) -> usize + Sync),
    ) -> Vec<Vec<u32>> {
        let (isa, dim) = (self.isa, queries.q.width / queries.weights.width);
        let mut selected = vec![Vec::new(); rows.len()];
        self.pool.for_each(selected.iter_mut().zip(rows), |(selected, row)| {
            let mut scores = vec![0.0; seen(row)];
            if scores.len() > queries.top_k {
                let (q, weights) = (queries.q.row(row), queries.weights.row(row));
                vectorized!(isa, |simd| score(simd, q, weights, keys, dim, &mut scores));
            }
            *selected = best(&scores, queries.top_k);
        });
        selected
    }
}

#[inline(always)]
fn score<S: Simd>(simd: S, q: &[f32], weights: &[f32], keys: &[f32], dim: usize, out: &mut [f32]) {
    for (heads, weights) in q.chunks(LANES * dim).zip(weights.chunks(LANES)) {
        let (mut packed, mut lane_weights) = (vec![Lanes::default(); dim], [0.0; LANES]);
        panel::pack(heads.chunks_exact(dim), &mut packed);
        lane_weights[..weights.len()].copy_from_slice(weights);
        for (out, keys) in out.chunks_mut(KEYS).zip(keys.chunks(KEYS * dim)) {
            let products = &mut [Lanes::default(); KEYS][..out.len()];
            panel::add_product(simd, keys, &packed, products);
            for (out, Lanes(products)) in out.iter_mut().zip(&*products) {
                *out += simd::sum(std::array::from_fn(|i| products[i].max(0.0) * lane_weights[i]));
            }
        }
    }
}

/// The positions that a query sees, given the keys up to its own.
pub fn best_blocks(
    indexer: &BlockIndexer,
    query: &[f32],
    keys: &[f32],
) -> impl Iterator<Item = usize> {
    let (size, count) = (indexer.block_size, keys.len() / query.len());
    let rank = |block: &[f32]| {
        block.chunks_exact(query.len()).map(|key| dot(query, key)).fold(f32::MIN, f32::max)
    };
    let mut scores: Vec<_> = keys.chunks(size.saturating_mul(query.len())).map(rank).collect();
    scores.iter_mut().rev().take(indexer.local_blocks).for_each(|score| *score = f32::INFINITY);
    let starts = best(&scores, indexer.top_k).into_iter().map(move |block| block as usize * size);
    starts.flat_map(move |start| start..count.min(start + size))
}

/// The indices of the `count` largest scores, in ascending order. Of equals, the first is taken.
fn best(scores: &[f32], count: usize) -> Vec<u32> {
    let mut indices: Vec<u32> = (0..scores.len() as u32).collect();
    if indices.len() > count {
        let score = |&index: &u32| scores[index as usize];
        indices.select_nth_unstable_by(count, |a, b| score(b).total_cmp(&score(a)).then(a.cmp(b)));
        indices = indices[..count].to_vec();
        indices.sort_unstable();
    }
    indices
}
