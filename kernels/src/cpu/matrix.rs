//! Activations, and the ways to share them out among threads.

use std::borrow::Borrow;
use std::ops::Range;
use std::slice::{ChunksExact, ChunksExactMut};

use super::Cores;
use super::simd::vectorized;
use crate::{Error, Result, Tensor};

/// Numbers per task of an elementwise kernel: enough to be worth another thread's while.
const TASK_VALUES: usize = 16 << 10;

/// Row-major fp32 values, a row for each token.
#[derive(Clone)]
pub struct Matrix {
    pub width: usize,
    pub values: Vec<f32>,
}

/// A rectangle of a matrix, which one thread may write while others write the rest.
pub struct Tile<'a> {
    pub first_row: usize,
    pub columns: Range<usize>,
    pub rows: Vec<&'a mut [f32]>,
}

impl Matrix {
    pub fn zeros(height: usize, width: usize) -> Self {
        Self { width, values: vec![0.0; height * width] }
    }

    /// The rows of a table that these tokens have.
    pub fn look_up(table: &Tensor, tokens: &[u32]) -> Self {
        let mut rows = Self::zeros(tokens.len(), table.shape()[1]);
        rows.rows_mut().zip(tokens).for_each(|(row, &id)| table.read(id as usize * row.len(), row));
        rows
    }

    /// Matrices of one height, side by side.
    pub fn beside(parts: &[impl Borrow<Self>]) -> Self {
        let parts = || parts.iter().map(Borrow::borrow);
        let height = parts().next().map_or(0, Self::height);
        let rows = (0..height).flat_map(|row| parts().map(move |part| part.row(row)));
        Self {
            width: parts().map(|part| part.width).sum(),
            values: rows.collect::<Vec<_>>().concat(),
        }
    }

    pub fn height(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.width..][..self.width]
    }

    pub fn rows(&self) -> ChunksExact<'_, f32> {
        self.values.chunks_exact(self.width)
    }

    pub fn rows_mut(&mut self) -> ChunksExactMut<'_, f32> {
        self.values.chunks_exact_mut(self.width)
    }

    /// Adds `values` to the rows from `first` on.
    pub fn add(&mut self, first: usize, values: &[f32]) {
        self.values[first * self.width..].iter_mut().zip(values).for_each(|(x, y)| *x += y);
    }

    /// Overwrites the rows from `first` on.
    pub fn set(&mut self, first: usize, values: &[f32]) {
        self.values[first * self.width..][..values.len()].copy_from_slice(values);
    }

    pub fn coarsened(mut self, step: f32) -> Self {
        crate::rounding::coarsen(&mut self.values, step);
        self
    }

    pub fn scale(&mut self, factor: f32) {
        if factor != 1.0 {
            self.values.iter_mut().for_each(|x| *x *= factor);
        }
    }

    /// Copies the given columns.
    pub fn columns(&self, columns: Range<usize>) -> Self {
        let rows: Vec<_> = self.rows().map(|row| &row[columns.clone()]).collect();
        Self { width: columns.len(), values: rows.concat() }
    }

    /// Copies the given rows, in the given order.
    pub fn select(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        let rows: Vec<_> = rows.into_iter().map(|index| self.row(index)).collect();
        Self { width: self.width, values: rows.concat() }
    }

    /// Cuts the given rows into tiles of at most `height` by `width`.
    pub fn tiles(&mut self, rows: Range<usize>, height: usize, width: usize) -> Vec<Tile<'_>> {
        let mut tiles = Vec::new();
        let values = &mut self.values[rows.start * self.width..rows.end * self.width];
        for (band, first_row) in values.chunks_mut(height * self.width).zip(rows.step_by(height)) {
            let first_tile = tiles.len();
            tiles.extend((0..self.width).step_by(width).map(|start| Tile {
                first_row,
                columns: start..self.width.min(start + width),
                rows: Vec::with_capacity(band.len() / self.width),
            }));
            for row in band.chunks_exact_mut(self.width) {
                for (tile, piece) in tiles[first_tile..].iter_mut().zip(row.chunks_mut(width)) {
                    tile.rows.push(piece);
                }
            }
        }
        tiles
    }
}

/// Makes room in a buffer whose size a prompt decides, so that failure is an error, not an abort.
pub fn reserve(buffer: &mut Vec<f32>, more: usize) -> Result<()> {
    buffer.try_reserve(more).map_err(|_| {
        Error::OutOfMemory(format!(
            "no room for {} MiB of activations",
            (buffer.len() + more) >> 18
        ))
    })
}

pub fn append(buffer: &mut Vec<f32>, values: &[f32]) -> Result<()> {
    reserve(buffer, values.len()).map(|()| buffer.extend_from_slice(values))
}

impl Cores {
    /// Replaces each value by what `join` makes of it and of its counterpart in `other`.
    pub fn combine(
        &mut self,
        x: &mut Matrix,
        other: &Matrix,
        join: impl Fn(f32, f32) -> f32 + Sync,
    ) {
        self.for_each_row(
            x,
            #[inline(always)]
            |index, row| row.iter_mut().zip(other.row(index)).for_each(|(x, &y)| *x = join(*x, y)),
        );
    }

    /// Calls `work` with each row and its index. Mark it `#[inline(always)]` to have it vectorized.
    pub fn for_each_row(&mut self, matrix: &mut Matrix, work: impl Fn(usize, &mut [f32]) + Sync) {
        let (isa, width) = (self.isa, matrix.width);
        let height = TASK_VALUES.div_ceil(width);
        self.pool.for_each(matrix.values.chunks_mut(height * width).enumerate(), |(band, rows)| {
            for (index, row) in rows.chunks_exact_mut(width).enumerate() {
                vectorized!(isa, |_simd| work(band * height + index, row));
            }
        });
    }
}
