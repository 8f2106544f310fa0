//! One batch, as the stages see it.
//!
//! The whole batch passes a layer before any of it meets the next, so that streamed weights are
//! copied once. Within a stage it goes in chunks of rows, so that little but the residual stream and
//! one layer's keys and values grows with its length.

use std::ops::Range;

use super::arena::Arena;
use super::blocks::RECURRENCE_STEP;
use super::driver::{Address, Stream};
use super::mirror::{Array, mirrored};
use super::packing::Packing;
use super::plan::Sizes;
use super::tiles::{self, Tile};
use crate::{Batch, Error, Mrope, Result, Sequence};

/// The sizes of tile that kernels take. Of the last, each holds all that a chunk has of a sequence.
const TILE_ROWS: [usize; 4] = [RECURRENCE_STEP, 64, 128, usize::MAX];
/// The most that a pass puts on the GPU for a row: its token, its place, and a tile of each size.
pub const ROW_BYTES: usize = 4 + size_of::<Place>() + TILE_ROWS.len() * size_of::<Tile>();

mirrored! {
    /// Where a row is in its sequence.
    pub struct Place {
        pub position: u32,
        pub length: u32,
        pub key_row: u32,
        pub axes: [u32; 3],
    }
}

/// Rows that mix with earlier ones together.
#[derive(Default)]
pub struct Chunk {
    pub rows: Range<usize>,
    /// Their rows in a layer's cache, and the first there that any of them sees.
    pub keys: Range<usize>,
    pub earliest_key: usize,
    /// Whether the first row has earlier ones in its sequence.
    pub resumes: bool,
    pub is_last: bool,
    /// The branch from which it goes on, and the one at which it ends.
    pub restores: Option<usize>,
    pub saves: Option<usize>,
    tiles: [Tiles; TILE_ROWS.len()],
}

#[derive(Clone, Copy, Default)]
pub struct Tiles {
    pub at: Array<Tile>,
    pub count: usize,
    /// How many tokens the row that is furthest on has seen.
    pub most_keys: usize,
}

impl Chunk {
    /// One whose tiles are all of one size.
    pub fn with_tiles(rows: Range<usize>, tiles: Tiles) -> Self {
        Self { rows, tiles: [tiles; TILE_ROWS.len()], ..Self::default() }
    }

    pub fn tiles(&self, rows: usize) -> Tiles {
        self.tiles[TILE_ROWS.partition_point(|&size| size < rows)]
    }
}

/// Chunks whose residual stream is on the GPU at the same time.
pub struct Segment {
    pub rows: Range<usize>,
    pub chunks: Range<usize>,
}

pub struct Pass {
    /// For each row.
    pub tokens: Vec<u32>,
    pub ids: Address,
    pub places: Array<Place>,
    pub axes: Address,
    pub chunks: Vec<Chunk>,
    pub segments: Vec<Segment>,
}

impl Pass {
    pub fn new(
        stream: &Stream,
        arena: &mut Arena,
        batch: &Batch,
        packing: &Packing,
        sizes: Sizes,
    ) -> Result<Self> {
        let (mut tokens, mut places) = (Vec::new(), Vec::new());
        for part in &packing.parts {
            let sequence = &batch.sequences[part.sequence];
            tokens.extend(&sequence.tokens[part.shared..]);
            places.extend((part.shared..part.length()).map(|position| {
                let axes = mrope(sequence).map_or([position; 3], |it| it.positions[position]);
                let [position, length, key_row] =
                    [position, part.length(), part.key_row].map(|n| n as u32);
                Place { position, length, key_row, axes: axes.map(|n| n as u32) }
            }));
        }

        let mut all_tiles = Vec::new();
        let ranges = packing.pieces().into_iter().flat_map(|rows| tiles::chunks(rows, sizes.chunk));
        let mut chunks: Vec<_> = ranges.map(|rows| chunk(packing, rows, &mut all_tiles)).collect();
        let first_tile = arena.put(stream, all_tiles)?.0;
        chunks.iter_mut().flat_map(|chunk| &mut chunk.tiles).for_each(|it| it.at.0 += first_tile);

        let mut segments: Vec<Segment> = Vec::new();
        for (index, Chunk { rows, .. }) in chunks.iter().enumerate() {
            match segments.last_mut() {
                Some(last) if rows.end - last.rows.start <= sizes.window => {
                    (last.rows.end, last.chunks.end) = (rows.end, index + 1);
                }
                _ => segments.push(Segment { rows: rows.clone(), chunks: index..index + 1 }),
            }
        }
        let axes =
            axes(batch)?.map(|axes| arena.put(stream, axes.iter().map(|&it| it as u32).collect()));
        Ok(Self {
            ids: arena.put(stream, tokens.clone())?.0,
            tokens,
            places: arena.put(stream, places)?,
            axes: axes.transpose()?.map_or(0, |axes| axes.0),
            chunks,
            segments,
        })
    }
}

/// Its tiles' addresses count from the start of `all_tiles`.
fn chunk(packing: &Packing, rows: Range<usize>, all_tiles: &mut Vec<Tile>) -> Chunk {
    let index = packing.parts.partition_point(|part| part.rows.end <= rows.start);
    let (first, end) =
        (&packing.parts[index], packing.parts.partition_point(|it| it.rows.start < rows.end));
    let tiles = TILE_ROWS.map(|size| {
        let (own, at) = (
            tiles::tiles(&packing.parts[index..end], &rows, size),
            Array::at(0).skip(all_tiles.len()),
        );
        all_tiles.extend(&own);
        Tiles { at, count: own.len(), most_keys: (own[0].position + own[0].rows) as usize }
    });
    let (position, branch) =
        (first.position_of(rows.start), |row| packing.branches.binary_search(&row).ok());
    Chunk {
        keys: first.key_row + position..first.key_row + position + rows.len(),
        earliest_key: first.key_row,
        resumes: position > 0,
        is_last: rows.end == packing.rows(),
        restores: packing
            .branch_of(index)
            .filter(|_| rows.start == first.rows.start)
            .and_then(branch),
        saves: branch(rows.end),
        tiles,
        rows,
    }
}

fn mrope(sequence: &Sequence) -> Option<&Mrope> {
    sequence.images.as_ref()?.mrope.as_ref()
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
