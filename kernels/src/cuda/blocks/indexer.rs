//! The indexers that choose which keys a query sees.

use super::heads::clamped;
use super::{HeadJob, key_width};
use crate::cuda::blob::ALIGNMENT;
use crate::cuda::buffer::{
    Buffer, Frame, OperandBuffer, Operands, ProductBuffer, Products, Region, Size,
};
use crate::cuda::builder::{Builder, at_most};
use crate::cuda::driver::Address;
use crate::cuda::kernel::Source;
use crate::cuda::mirror::{Array, mirrored};
use crate::cuda::pacer::Work;
use crate::cuda::tiles::{self, Tile};
use crate::{BlockIndexer, Heads, Indexer, Result};

/// Mirrors indexer.cu.
const QUERIES: usize = 64;
/// The fewest tiles of queries whose scores there is room for.
const MIN_TILES: usize = 4;

mirrored! {
    struct Ranking {
        scores: Address,
        tiles: Array<Tile>,
        pitch: u32,
        rate: u32,
        block: u32,
        top_k: u32,
    }

    struct ScoreKeys for "score_keys" {
        ranking: Ranking,
        q: Operands,
        k: Operands,
        weights: Products,
        heads: u32,
    }

    struct SelectKeys for "select_keys" {
        ranking: Ranking,
        lists: Address,
        list_pitch: u32,
        local_blocks: u32,
        maxima_at: u32,
    }
}

/// For each row, one or more lists of up to `top_k` blocks of `block` keys.
#[derive(Clone, Copy)]
pub struct Lists {
    pub buffer: Buffer,
    pub block: usize,
    pub top_k: usize,
}

impl Lists {
    pub fn of_keys(buffer: Buffer) -> Self {
        Self { buffer, block: 1, top_k: buffer.row_bytes / 4 }
    }

    pub fn at(self, frame: &Frame, row: usize) -> Address {
        frame.at(self.buffer) + (row * self.buffer.row_bytes) as Address
    }
}

/// How keys are ranked.
#[derive(Clone, Copy)]
enum Rank {
    /// By all heads together, with these weights.
    Weighted(ProductBuffer),
    /// By each head alone, for a list of its own in which so many of the latest blocks come first.
    ByHead { local_blocks: usize },
}

impl Builder {
    /// An indexer's keys, in a cache with one for each token.
    pub fn index_keys(&mut self, heads: &Heads, from: ProductBuffer) -> Result<OperandBuffer> {
        let keys = self.operands(Region::Cache, key_width(heads.dim));
        self.prepare_heads(&[HeadJob::new(heads, from, keys)])?;
        Ok(keys)
    }

    /// The best of the `keys`, each of which stands for `rate` tokens.
    pub fn best_keys<K>(
        &mut self,
        indexer: &Indexer<K>,
        q_input: OperandBuffer,
        weights: ProductBuffer,
        (keys, rate): (OperandBuffer, usize),
    ) -> Result<Lists> {
        at_most("index_topk", indexer.top_k, 1 << 20)?;
        let q = self.project(q_input, &[&indexer.q.proj])[0];
        let q = self.heads(&indexer.q, q, keys.width)?;
        let region = if self.is_source() { Region::Shared } else { Region::Scratch };
        let lists = Lists::of_keys(self.buffer(region, 4 * indexer.top_k));
        self.rank(lists, q, (keys, rate), Rank::Weighted(weights))?;
        Ok(lists)
    }

    /// The best blocks, for each key-value head.
    pub fn best_blocks(
        &mut self,
        indexer: &BlockIndexer,
        [q, k]: [ProductBuffer; 2],
    ) -> Result<Lists> {
        let &BlockIndexer { block_size: block, top_k, local_blocks, .. } = indexer;
        at_most("the number of keys in an indexer's blocks", top_k.saturating_mul(block), 1 << 20)?;
        let keys = self.index_keys(&indexer.k, k)?;
        let q = self.heads(&indexer.q, q, keys.width)?;
        let buffer = self.buffer(Region::Scratch, 4 * top_k * indexer.q.count());
        let lists = Lists { buffer, block, top_k };
        self.rank(lists, q, (keys, 1), Rank::ByHead { local_blocks })?;
        Ok(lists)
    }

    /// Scores as many tiles at a time as the spare memory has room for.
    fn rank(
        &mut self,
        lists: Lists,
        q: OperandBuffer,
        (keys, rate): (OperandBuffer, usize),
        rank: Rank,
    ) -> Result<()> {
        let (dim, Lists { block, top_k, .. }, arithmetic) = (keys.width, lists, self.arithmetic);
        at_most("index_head_dim", dim, 128)?;
        let (unit, at_once) = (Source::Indexer.with(&[("DIM", dim)]), 128 / arithmetic.planes());
        let shared = arithmetic.bytes((at_once + 2 * QUERIES) * dim);
        let (score, select) =
            (self.kernels.add(unit.clone(), 128, shared), self.kernels.add(unit, 256, 0));
        let ([rounds, heads], weights, local_blocks) = match rank {
            Rank::Weighted(weights) => ([1, q.width / dim], Some(weights), 0),
            Rank::ByHead { local_blocks } => ([q.width / dim, 1], None, local_blocks),
        };
        let column = 4 * MIN_TILES * QUERIES;
        let maxima = if weights.is_none() { column.div_ceil(block) } else { 0 };
        let least =
            Size { fixed: 256 * column + ALIGNMENT, per_row: column.div_ceil(rate) + maxima };
        self.stage.spare = self.stage.spare.max(least);

        self.step(move |ops, frame| {
            let (tiles, mut spare) = (frame.chunk.tiles(QUERIES), frame.spare);
            let seen = (tiles.most_keys / rate).max(1);
            let maxima_at = if weights.is_none() { seen.next_multiple_of(128) } else { 0 };
            let pitch = seen.next_multiple_of(128) + maxima_at.div_ceil(block).next_multiple_of(8);
            let most = (spare.left() / (4 * QUERIES * pitch)).clamp(1, tiles.count.min(1 << 15));
            let scores = spare.take(4 * QUERIES * pitch * most)?;
            let flops =
                2 * tiles.count * QUERIES * seen * (arithmetic.flops() * heads * dim + 4096);
            let most = most.min(tiles.count.div_ceil(ops.pacer.pieces(Work { flops, bytes: 0 })));
            for (round, some) in (0..rounds)
                .flat_map(|it| tiles::steps(0..tiles.count, most).map(move |some| (it, some)))
            {
                let [pitch, rate, block, top_k] = [pitch, rate, block, top_k].map(clamped);
                let ranking =
                    Ranking { scores, tiles: tiles.at.skip(some.start), pitch, rate, block, top_k };
                if seen > (block * top_k) as usize {
                    ops.admit(Work { flops: flops / tiles.count * some.len(), bytes: 0 })?;
                    let all = ScoreKeys {
                        ranking,
                        q: frame.operands(q.skip(round * dim)),
                        k: frame.all_operands(keys),
                        weights: weights.map(|it| frame.products(it)).unwrap_or_default(),
                        heads: heads as u32,
                    };
                    ops.launch(&score, [seen.div_ceil(at_once), some.len()], all)?;
                }
                let all = SelectKeys {
                    ranking,
                    lists: lists.at(frame, 0) + (4 * round * lists.top_k) as Address,
                    list_pitch: rounds as u32 * top_k,
                    local_blocks: local_blocks as u32,
                    maxima_at: maxima_at as u32,
                };
                ops.launch(&select, [QUERIES, some.len()], all)?;
            }
            Ok(())
        });
        Ok(())
    }
}
