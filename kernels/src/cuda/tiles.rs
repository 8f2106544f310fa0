//! Cuts rows into chunks, and chunks into the tiles that kernels take.

use std::cmp::Reverse;
use std::ops::Range;

use super::mirror::mirrored;
use super::packing::Part;
use super::plan::MIN_ROWS;

mirrored! {
    /// Consecutive rows of one sequence.
    #[derive(Default)]
    pub struct Tile {
        pub row: u32,
        pub rows: u32,
        pub position: u32,
        pub key_row: u32,
    }
}

/// Splits a range into pieces of `size`, and a last one that may be shorter.
pub fn steps(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    all.clone().step_by(size).map(move |start| start..all.end.min(start.saturating_add(size)))
}

/// Splits `rows` into nearly equal chunks of at most `limit`.
pub fn chunks(rows: Range<usize>, limit: usize) -> impl Iterator<Item = Range<usize>> {
    let even = rows.len().div_ceil(rows.len().div_ceil(limit));
    steps(rows, even.next_multiple_of(MIN_ROWS).min(limit))
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The tiles that cover a chunk, those with the most keys first.
pub fn tiles(parts: &[Part], chunk: &Range<usize>, tile_rows: usize) -> Vec<Tile> {
    let mut tiles = Vec::new();
    for part in parts {
        tiles.extend(steps(overlap(&part.rows, chunk), tile_rows).map(|rows| Tile {
            row: (rows.start - chunk.start) as u32,
            rows: rows.len() as u32,
            position: part.position_of(rows.start) as u32,
            key_row: part.key_row as u32,
        }));
    }
    tiles.sort_by_key(|tile| Reverse(tile.position + tile.rows));
    tiles
}

/// The tiles of a vision tower's chunk. Each stands at the end of the keys, and so sees them all.
pub fn seeing_all(queries: usize, keys: usize, tile_rows: usize) -> Vec<Tile> {
    let tile = |rows: Range<usize>| {
        let [row, position, rows] = [rows.start, keys - rows.len(), rows.len()].map(|n| n as u32);
        Tile { row, rows, position, key_row: 0 }
    };
    steps(0..queries, tile_rows).map(tile).collect()
}

/// Ranges that cover sorted `rows`. Short gaps are bridged, since each range reads the weights again.
pub fn covering(rows: &[usize]) -> Vec<Range<usize>> {
    rows.chunk_by(|a, b| b - a <= MIN_ROWS).map(|run| run[0]..run[run.len() - 1] + 1).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::packing::Packing;

    #[test]
    fn tiles_cover_each_row_once_and_stay_within_their_sequence() {
        let prompts = [1, 699, 65, 735].map(|length| vec![0; length]);
        let parts = Packing::new(&prompts.each_ref().map(Vec::as_slice), |_, _| false).parts;
        for limit in [256, 300, 1024, 8192] {
            let mut seen = Vec::new();
            for chunk in chunks(0..1500, limit) {
                assert!(chunk.len() <= limit);
                for tile in tiles(&parts, &chunk, 64) {
                    let [row, rows, position, key_row] =
                        [tile.row, tile.rows, tile.position, tile.key_row].map(|n| n as usize);
                    let start = chunk.start + row;
                    let own = &parts.iter().find(|part| part.rows.contains(&start)).unwrap().rows;
                    assert_eq!((key_row, position), (own.start, start - own.start));
                    assert!(rows <= 64 && start + rows <= own.end.min(chunk.end));
                    seen.extend(start..start + rows);
                }
            }
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..1500));
        }
    }

    #[test]
    fn near_rows_share_a_range() {
        assert_eq!(covering(&[5, 5, 100, 900, 2000]), [5..101, 900..901, 2000..2001]);
    }
}
