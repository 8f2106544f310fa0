//! Cuts a packed batch into chunks of rows, and chunks into attention's tiles.

use std::cmp::Reverse;
use std::ops::Range;

use super::plan::MIN_ROWS;

/// Consecutive queries of one sequence. Mirrors `Tile` in softmax.cu.
#[derive(Debug, PartialEq)]
pub struct Tile {
    row: usize,
    rows: usize,
    position: usize,
    key_row: usize,
}

impl Tile {
    pub fn words(&self) -> [u32; 4] {
        [self.row, self.rows, self.position, self.key_row].map(|n| n as u32)
    }
}

/// Splits `rows` into nearly equal chunks of at most `limit`.
pub fn chunks(rows: Range<usize>, limit: usize) -> impl Iterator<Item = Range<usize>> {
    let even = rows.len().div_ceil(rows.len().div_ceil(limit));
    let size = even.next_multiple_of(MIN_ROWS).min(limit);
    rows.clone().step_by(size).map(move |start| start..rows.end.min(start + size))
}

/// The tiles that cover a chunk, those with the most keys first.
pub fn tiles(sequences: &[Range<usize>], chunk: &Range<usize>, tile_rows: usize) -> Vec<Tile> {
    let mut tiles = Vec::new();
    for sequence in sequences {
        let end = sequence.end.min(chunk.end);
        tiles.extend((sequence.start.max(chunk.start)..end).step_by(tile_rows).map(|start| Tile {
            row: start - chunk.start,
            rows: tile_rows.min(end - start),
            position: start - sequence.start,
            key_row: sequence.start,
        }));
    }
    tiles.sort_by_key(|tile| Reverse(tile.position + tile.rows));
    tiles
}

/// The tiles of a vision tower's chunk. Each stands at the end of the keys, and so sees them all.
pub fn seeing_all(queries: usize, keys: usize, tile_rows: usize) -> Vec<Tile> {
    let tile = |row| {
        let rows = tile_rows.min(queries - row);
        Tile { row, rows, position: keys - rows, key_row: 0 }
    };
    (0..queries).step_by(tile_rows).map(tile).collect()
}

/// Ranges that cover `rows`. Short gaps are bridged, since each range reads the weights again.
pub fn covering(mut rows: Vec<usize>) -> Vec<Range<usize>> {
    rows.sort_unstable();
    rows.chunk_by(|a, b| b - a <= MIN_ROWS).map(|run| run[0]..run[run.len() - 1] + 1).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_cover_each_row_once_and_stay_within_their_sequence() {
        let sequences = [0..1, 1..700, 700..765, 765..1500];
        for limit in [256, 300, 1024, 8192] {
            let mut seen = Vec::new();
            for chunk in chunks(0..1500, limit) {
                assert!(chunk.len() <= limit);
                for tile in tiles(&sequences, &chunk, 64) {
                    let start = chunk.start + tile.row;
                    let sequence =
                        sequences.iter().find(|sequence| sequence.contains(&start)).unwrap();
                    assert_eq!(
                        (tile.key_row, tile.position),
                        (sequence.start, start - sequence.start)
                    );
                    assert!(tile.rows <= 64 && start + tile.rows <= sequence.end.min(chunk.end));
                    seen.extend(start..start + tile.rows);
                }
            }
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..1500));
        }
    }

    #[test]
    fn near_rows_share_a_range() {
        assert_eq!(covering(vec![900, 5, 5, 100, 2000]), [5..101, 900..901, 2000..2001]);
    }
}
