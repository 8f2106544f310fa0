//! `x · weightᵀ + bias`, with the weights read in place.
//!
//! Decoding is bound by memory, so a few rows stream each weight past once, widening it in a
//! register. A prefill is bound by arithmetic, so it widens a block of weights once and then runs
//! every panel of rows over it.

use super::Cores;
use super::matrix::{Matrix, Tile};
use super::panel;
use super::simd::{self, LANES, Lanes, Simd, vectorized};
use crate::{Dtype, Linear, Tensor};

/// Up to this many rows, dot products beat a panel that is mostly empty.
const FEW_ROWS: usize = 5;
/// Inputs per pass, at most: this much of a panel stays in the first-level cache.
const DEPTH: usize = 320;
/// Outputs per task, at most: their weights and sums stay in the second-level cache.
const OUTPUTS: usize = 96;
/// The tallest strip that a panel product keeps in registers.
const STRIP: usize = 12;
/// How far ahead to ask for weights. The processor's own prefetching stops at each page's end.
const AHEAD_BYTES: usize = 2048;
/// The same for a block of weights, whose rows lie apart.
const AHEAD_ROWS: usize = 4;

impl Cores {
    pub fn linear(&mut self, x: &Matrix, layer: &Linear) -> Matrix {
        let [y] = self.linears(x, [layer]);
        y
    }

    /// Gives each layer an equal share of the columns, and sets the results side by side.
    pub fn grouped_linear(&mut self, x: &Matrix, layers: &[Linear]) -> Matrix {
        let width = x.width / layers.len();
        let parts = layers.iter().enumerate().map(|(group, layer)| {
            self.linear(&x.columns(group * width..(group + 1) * width), layer)
        });
        Matrix::beside(&parts.collect::<Vec<_>>())
    }

    /// Applies several layers to the same input, which is then packed and shared out only once.
    pub fn linears<const N: usize>(&mut self, x: &Matrix, layers: [&Linear; N]) -> [Matrix; N] {
        let (isa, height) = (self.isa, x.height());
        let panels = (height > FEW_ROWS).then(|| self.pack(x));
        let mut outputs = layers.map(|layer| Matrix::zeros(height, layer.weight.shape()[0]));

        let all_outputs: usize = outputs.iter().map(|y| y.width).sum();
        let width = all_outputs.div_ceil(4 * self.pool.threads()).next_multiple_of(STRIP);
        let mut tasks = Vec::new();
        for (y, layer) in outputs.iter_mut().zip(layers) {
            let tiles = y.tiles(0..height, height, width.min(OUTPUTS));
            tasks.extend(tiles.into_iter().map(|tile| (tile, layer)));
        }
        self.pool.for_each(tasks, |(mut tile, Linear { weight, bias })| {
            match &panels {
                Some(panels) => vectorized!(isa, |simd| by_panels(simd, panels, weight, &mut tile)),
                None => vectorized!(isa, |simd| by_dots(simd, x, weight, &mut tile)),
            }
            if let Some(bias) = bias {
                add_bias(bias, &mut tile);
            }
        });
        outputs
    }

    fn pack(&mut self, x: &Matrix) -> Vec<Vec<Lanes>> {
        let mut panels = vec![Vec::new(); x.height().div_ceil(LANES)];
        let tasks = panels.iter_mut().zip(x.values.chunks(LANES * x.width));
        self.pool.for_each(tasks, |(panel, rows)| {
            panel.resize(x.width, Lanes::default());
            panel::pack(rows.chunks_exact(x.width), panel);
        });
        panels
    }
}

#[inline(always)]
fn by_panels<S: Simd>(simd: S, panels: &[Vec<Lanes>], weight: &Tensor, tile: &mut Tile) {
    let (inputs, outputs) = (weight.shape()[1], tile.columns.len());
    let depth = inputs.div_ceil(inputs.div_ceil(DEPTH)).next_multiple_of(LANES);
    let mut sums = vec![Lanes::default(); panels.len() * outputs];
    let mut block = vec![0.0; outputs * depth];
    for start in (0..inputs).step_by(depth) {
        let pass = start..inputs.min(start + depth);
        for (row, output) in block.chunks_exact_mut(pass.len()).zip(tile.columns.clone()) {
            widen(simd, weight, [output, start], row);
        }
        for (panel, sums) in panels.iter().zip(sums.chunks_exact_mut(outputs)) {
            panel::add_product(simd, &block, &panel[pass.clone()], sums);
        }
    }
    for (rows, sums) in tile.rows.chunks_mut(LANES).zip(sums.chunks_exact(outputs)) {
        for (lane, row) in (0..LANES).zip(rows) {
            for (y, sum) in row.iter_mut().zip(sums) {
                *y = sum.0[lane];
            }
        }
    }
}

#[inline(always)]
fn by_dots<S: Simd>(simd: S, x: &Matrix, weight: &Tensor, tile: &mut Tile) {
    let (dtype, inputs) = (weight.dtype(), x.width);
    let is_plain = weight.plain_row(0).is_some();
    let whole = if is_plain { inputs - inputs % (2 * LANES) } else { 0 };
    // What can't be widened in registers: the end of a row, or all of a packed one.
    let mut rest = vec![0.0; inputs - whole];
    for (column, output) in tile.columns.clone().enumerate() {
        let bytes = weight.plain_row(output).unwrap_or_default();
        if !rest.is_empty() {
            weight.read(output * inputs + whole, &mut rest);
        }
        for (y, x) in tile.rows.iter_mut().zip(x.rows()) {
            // Spelling out each format gives each a loop of its own.
            y[column] = match dtype {
                Dtype::Bf16 => dot(simd, Dtype::Bf16, bytes, x),
                Dtype::F16 => dot(simd, Dtype::F16, bytes, x),
                Dtype::F32 => dot(simd, Dtype::F32, bytes, x),
                _ => 0.0,
            };
            if !rest.is_empty() {
                y[column] += simd::dot(&rest, &x[whole..]);
            }
        }
    }
}

/// The dot product over as many whole pairs of vectors as there are.
#[inline(always)]
fn dot<S: Simd>(simd: S, dtype: Dtype, weights: &[u8], x: &[f32]) -> f32 {
    let size = dtype.bytes(LANES);
    let (mut even, mut odd) = (simd.splat(0.0), simd.splat(0.0));
    let pairs = x.as_chunks::<LANES>().0.as_chunks::<2>().0;
    for (bytes, [first, second]) in weights.chunks_exact(2 * size).zip(pairs) {
        simd::prefetch(bytes, AHEAD_BYTES);
        even = simd.mul_add(load(simd, dtype, bytes), simd.load(first), even);
        odd = simd.mul_add(load(simd, dtype, &bytes[size..]), simd.load(second), odd);
    }
    simd::sum(simd.store(simd.mul_add(even, simd.splat(1.0), odd)))
}

/// [`Tensor::read`], a vector at a time.
#[inline(always)]
fn widen<S: Simd>(simd: S, weight: &Tensor, [row, column]: [usize; 2], out: &mut [f32]) {
    let (dtype, start) = (weight.dtype(), row * weight.shape()[1] + column);
    let Some(bytes) = weight.plain_row(row) else { return weight.read(start, out) };
    let bytes = &bytes[dtype.bytes(column)..];
    let ahead = dtype.bytes(AHEAD_ROWS * weight.shape()[1]);
    let (whole, rest) = out.as_chunks_mut::<LANES>();
    for (out, bytes) in whole.iter_mut().zip(bytes.chunks_exact(dtype.bytes(LANES))) {
        simd::prefetch(bytes, ahead);
        *out = simd.store(load(simd, dtype, bytes));
    }
    if !rest.is_empty() {
        weight.read(start + whole.len() * LANES, rest);
    }
}

#[inline(always)]
fn load<S: Simd>(simd: S, dtype: Dtype, bytes: &[u8]) -> S::Vector {
    match dtype {
        Dtype::Bf16 => simd.load_bf16(&bytes.as_chunks().0[0]),
        Dtype::F16 => simd.load_f16(&bytes.as_chunks().0[0]),
        Dtype::F32 => {
            let words = &bytes.as_chunks().0[..LANES];
            simd.load(&std::array::from_fn(|lane| f32::from_le_bytes(words[lane])))
        }
        _ => unreachable!("packed weights go through `Tensor::read`"),
    }
}

fn add_bias(bias: &Tensor, tile: &mut Tile) {
    let mut values = vec![0.0; tile.columns.len()];
    bias.read(tile.columns.start, &mut values);
    for row in &mut tile.rows {
        row.iter_mut().zip(&values).for_each(|(y, bias)| *y += bias);
    }
}
