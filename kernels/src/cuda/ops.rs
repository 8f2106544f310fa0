//! What steps do on the GPU: launches, and products with a stage's weights. Each is queued and returns.
//!
//! Addresses are only ever followed on the GPU, where a wrong one is an error and not undefined
//! behaviour. `base` is always the address of the running stage's blob.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::blas::{Blas, Product};
use super::blob::{Form, Matrix};
use super::buffer::Operands;
use super::compile::Arithmetic;
use super::driver::{Address, Context, Stream};
use super::kernel::{Kernel, Kernels, Source};
use super::launch::Launcher;
use super::mirror::{Parameters, mirrored};
use super::pacer::{Pacer, Work};
use super::staging::Staging;
use super::{Cuda, tiles};
use crate::{Precision, Result};

mirrored! {
    pub struct Unpack for "unpack" {
        high: Address,
        low: Address,
        base: Address,
        parts: Address,
        count: u32,
        width: u32,
        first_row: u32,
    }
}

/// Where a product goes: `out = factor * product + kept * out`.
#[derive(Clone, Copy)]
pub struct Output {
    pub at: Address,
    pub pitch: usize,
    /// Whether it is fp32 rather than bf16.
    pub wide: bool,
    pub factor: f32,
    pub kept: f32,
}

/// Cuts a matrix into equal groups of rows, each for a part of the inputs and of the outputs.
#[derive(Clone)]
pub struct Groups {
    pub count: usize,
    /// The rows of each group that are used.
    pub rows: Range<usize>,
    /// Whether those rows meet the inputs, and their columns give the outputs.
    pub transposed: bool,
    /// The way from one group's inputs to the next one's.
    pub stride: usize,
}

pub struct Ops {
    pub arithmetic: Arithmetic,
    pub multiprocessors: usize,
    pub stream: Stream,
    pub staging: Staging,
    pub pacer: Pacer,
    pub launcher: Launcher,
    /// Where quantized weights are unpacked.
    pub unpacked: Address,
    unpack: Kernel<Unpack>,
    blas: Blas,
}

impl Output {
    pub fn new(at: Address, pitch: usize, wide: bool) -> Self {
        Self { at, pitch, wide, factor: 1.0, kept: 0.0 }
    }

    fn skip(self, elements: usize) -> Self {
        Self { at: self.at + (elements * if self.wide { 4 } else { 2 }) as Address, ..self }
    }
}

impl Ops {
    pub fn new(
        cuda: &Cuda,
        context: &Arc<Context>,
        precision: Precision,
        mut kernels: Kernels,
    ) -> Result<Self> {
        let (arithmetic, unpack) = (cuda.arithmetic(precision), Self::add_kernels(&mut kernels));
        let mut launcher = Launcher::new(cuda.nvrtc.clone(), arithmetic);
        launcher.load(context, &kernels)?;
        let multiprocessors = cuda.gpu.multiprocessors as usize;
        Ok(Self {
            arithmetic,
            multiprocessors,
            stream: Stream::new(context)?,
            staging: Staging::new(context, cuda.options.pinned_memory as usize)?,
            pacer: Pacer::new(cuda.options.gpu_share, multiprocessors, Instant::now()),
            launcher,
            unpacked: 0,
            unpack,
            blas: Blas::new(cuda.cublas.clone(), context)?,
        })
    }

    pub fn add_kernels(kernels: &mut Kernels) -> Kernel<Unpack> {
        kernels.on_rows(Source::Rows)
    }

    pub fn launch<P: Parameters>(
        &self,
        kernel: &Kernel<P>,
        grid: [usize; 2],
        with: P,
    ) -> Result<()> {
        self.launcher.launch(&self.stream, kernel, grid, with)
    }

    /// Comes before a launch that takes a while. On a shared card it may rest.
    pub fn admit(&mut self, work: Work) -> Result<()> {
        self.pacer.admit(&self.stream, work)
    }

    /// Does work that grows evenly with `0..count`: at once, or on a shared card in short pieces.
    pub fn in_pieces(
        &mut self,
        count: usize,
        work: Work,
        mut run: impl FnMut(&mut Self, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let size = count.div_ceil(self.pacer.pieces(work));
        tiles::steps(0..count, size).try_for_each(|piece| {
            self.admit(Work { flops: work.flops / count * piece.len(), ..work })?;
            run(self, piece)
        })
    }

    /// A matrix's bf16 planes, of which the second may be null. Those of a quantized one last until
    /// the next is asked for.
    pub fn planes(&mut self, matrix: &Matrix, base: Address) -> Result<[Address; 2]> {
        let at = |offset: usize| base + offset as Address;
        match matrix.form {
            Form::Planes { high, low } => Ok([at(high), low.map_or(0, at)]),
            Form::Packed { parts, count, first_row, split } => {
                let (high, bytes) = (self.unpacked, 2 * matrix.outputs * matrix.inputs);
                let low = if split { high + bytes as Address } else { 0 };
                let [width, first_row, count] = [matrix.inputs, first_row, count].map(|n| n as u32);
                let unpack = Unpack { high, low, base, parts: at(parts), count, width, first_row };
                self.admit(Work { flops: 0, bytes: 3 * bytes })?;
                self.launch(&self.unpack, [matrix.outputs, 1], unpack)?;
                Ok([high, low])
            }
        }
    }

    /// `x · matrixᵀ`.
    pub fn multiply(
        &mut self,
        out: Output,
        x: Operands,
        rows: usize,
        matrix: &Matrix,
        base: Address,
    ) -> Result<()> {
        tiles::steps(0..matrix.outputs, matrix.rows_at_once()).try_for_each(|outputs| {
            let whole = Groups { count: 1, rows: 0..outputs.len(), transposed: false, stride: 0 };
            let slice = matrix.rows(outputs.start, outputs.len());
            self.multiply_groups(out.skip(outputs.start), x, rows, &slice, &whole, base)
        })
    }

    /// One product for each group, as a sum over the planes of both factors, smallest terms first.
    /// Low times low is less than what the planes themselves lose, and is left out.
    pub fn multiply_groups(
        &mut self,
        out: Output,
        x: Operands,
        rows: usize,
        matrix: &Matrix,
        groups: &Groups,
        base: Address,
    ) -> Result<()> {
        let (height, width) = (matrix.outputs / groups.count, matrix.inputs);
        let [outputs, inputs] =
            if groups.transposed { [width, groups.rows.len()] } else { [groups.rows.len(), width] };
        for some in tiles::steps(0..groups.count, (matrix.rows_at_once() / height).max(1)) {
            let [high, low] =
                self.planes(&matrix.rows(some.start * height, some.len() * height), base)?;
            let (out, x) = (out.skip(some.start * outputs), x.skip(0, some.start * groups.stride));
            let terms = [(low != 0, 0, low), (x.low != 0, x.low as usize, high), (true, 0, high)];
            let mut kept = out.kept;
            for (_, plane, weight) in terms.into_iter().filter(|term| term.0) {
                let weight = weight + (2 * groups.rows.start * width) as Address;
                let bytes = 2 * some.len() * outputs * inputs;
                self.in_pieces(rows, Work { flops: rows * bytes, bytes }, |ops, rows| {
                    let product = Product {
                        rows: rows.len(),
                        inputs,
                        outputs,
                        pitches: [out.pitch, x.pitch as usize, width],
                        batch: (some.len(), [outputs, groups.stride, height * width]),
                        transposed: groups.transposed,
                        wide: out.wide,
                    };
                    let at = [
                        out.skip(rows.start * out.pitch).at,
                        x.skip(rows.start, plane).values,
                        weight,
                    ];
                    ops.blas.multiply(&ops.stream, product, at, [out.factor, kept])
                })?;
                kept = 1.0;
            }
        }
        Ok(())
    }
}
