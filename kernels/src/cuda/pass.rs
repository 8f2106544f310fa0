//! One batch, as the blocks see it.
//!
//! The whole batch passes a block before any of it meets the next, so that streamed weights are
//! copied once. Within a block it goes in chunks of rows, so that little but the residual stream
//! and one layer's keys and values grows with its length.

use std::ops::Range;

use super::arena::Arena;
use super::blocks::DELTA_STEP;
use super::driver::Address;
use super::ops::Ops;
use super::tiles::{self, Tile};
use crate::{Batch, Error, Mrope, Result, Rope, Sequence};

pub struct Chunk {
    pub rows: Range<usize>,
    /// Each row's index in its sequence.
    pub positions: Address,
    /// Each row's place on RoPE's three axes. In text all are its index.
    pub places: Address,
    /// Where attention's tiles are, and how many.
    pub tiles: (Address, usize),
    /// The same for the delta rule's steps.
    pub steps: (Address, usize),
    /// The same for tiles that each hold all that the chunk has of a sequence.
    pub runs: (Address, usize),
}

pub struct Pass {
    pub tokens: usize,
    pub chunks: Vec<Chunk>,
    /// RoPE's, each with its axis.
    pub frequencies: Address,
    pub attention_factor: f32,
    /// For each block to use as it likes.
    pub scratch: Arena,
    hidden: Address,
    row_bytes: usize,
}

impl Pass {
    pub fn new(
        ops: &Ops,
        mut arena: Arena,
        batch: &Batch,
        rope: Option<&Rope>,
        max_rows: usize,
    ) -> Result<Self> {
        let mut tokens = 0;
        let mut sequences = Vec::new();
        for sequence in &batch.sequences {
            sequences.push(tokens..tokens + sequence.tokens.len());
            tokens += sequence.tokens.len();
        }
        let mut all_tiles = Vec::new();
        let mut add_tiles = |rows: &Range<usize>, tile_rows| {
            let first = all_tiles.len();
            all_tiles.extend(tiles::tiles(&sequences, rows, tile_rows));
            first..all_tiles.len()
        };
        let queries = if ops.hopper_attention { 128 } else { 64 };
        let cuts: Vec<_> = tiles::chunks(0..tokens, max_rows)
            .map(|rows| ([queries, DELTA_STEP, max_rows].map(|size| add_tiles(&rows, size)), rows))
            .collect();

        let stream = &ops.stream;
        let positions =
            arena.put(stream, sequences.iter().flat_map(|rows| 0..rows.len() as u32))?;
        let places = arena.put(stream, batch.sequences.iter().flat_map(places))?;
        let first_tile = arena.put(stream, all_tiles.iter().flat_map(Tile::words))?;
        let list = |tiles: Range<usize>| (first_tile + 16 * tiles.start as Address, tiles.len());
        let chunk = |([tiles, steps, runs], rows): ([_; 3], Range<usize>)| Chunk {
            positions: positions + 4 * rows.start as Address,
            places: places + 12 * rows.start as Address,
            tiles: list(tiles),
            steps: list(steps),
            runs: list(runs),
            rows,
        };
        let axes = axes(batch)?;
        let frequencies = rope.iter().flat_map(|rope| rope.inv_freq.iter().enumerate());
        let frequencies = frequencies.flat_map(|(pair, frequency)| {
            [frequency.to_bits(), axes.map_or(0, |axes| axes[pair] as u32)]
        });
        let row_bytes = 4 * ops.shape.hidden;
        Ok(Self {
            tokens,
            chunks: cuts.into_iter().map(chunk).collect(),
            frequencies: arena.put(stream, frequencies)?,
            attention_factor: rope.map_or(1.0, |rope| rope.attention_factor),
            hidden: arena.take(tokens * row_bytes)?,
            scratch: arena,
            row_bytes,
        })
    }

    /// The residual stream from a row on, in fp32.
    pub fn hidden(&self, row: usize) -> Address {
        self.hidden + (row * self.row_bytes) as Address
    }

    pub fn largest_chunk(&self) -> usize {
        self.chunks[0].rows.len()
    }
}

fn mrope(sequence: &Sequence) -> Option<&Mrope> {
    sequence.images.as_ref()?.mrope.as_ref()
}

fn places(sequence: &Sequence) -> impl Iterator<Item = u32> {
    let place = |index| mrope(sequence).map_or([index; 3], |mrope| mrope.positions[index]);
    (0..sequence.tokens.len()).flat_map(place).map(|position| position as u32)
}

fn axes(batch: &Batch) -> Result<Option<&Vec<usize>>> {
    let mut all = batch.sequences.iter().filter_map(mrope).map(|mrope| &mrope.axes);
    let first = all.next();
    if all.all(|axes| Some(axes) == first) {
        Ok(first)
    } else {
        Err(Error::Unsupported("sequences with different M-RoPE axes in one batch on CUDA".into()))
    }
}
