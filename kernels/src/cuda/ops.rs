//! The operations that blocks share. Each queues its kernels and returns.
//!
//! Addresses are only ever followed on the GPU, where a wrong one is an error and not undefined
//! behaviour. `base` is always the address of the running stage's blob.

use std::ffi::CStr;
use std::sync::Arc;

use super::Cuda;
use super::blas::{Blas, Product};
use super::blob::{Form, Matrix};
use super::compile::{Nvrtc, Target};
use super::driver::{Address, Context, Stream};
use super::launch::{Argument, Kernel, Module};
use super::stage::{Norm, Projection};
use super::support::{Shape, VECTOR};
use crate::Result;

/// The columns that a block of a row kernel covers at once.
pub const ROW_STEP: usize = 128 * VECTOR;

/// A kernel with `ROW_THREADS` threads.
pub fn row_kernel(name: &'static CStr) -> Kernel {
    Kernel { name, threads: 128, shared: 0 }
}

/// Activations that go into a product.
#[derive(Clone, Copy)]
pub struct Operand {
    pub at: Address,
    /// How many each row has.
    pub planes: usize,
    /// Whether the second is to be used.
    pub split: bool,
}

/// Where a product goes.
#[derive(Clone, Copy)]
pub enum Output {
    /// Activations, in the precision's type.
    Products(Address),
    /// Added to the residual stream.
    Residual(Address),
    /// fp32, with rows padded to a multiple of [`VECTOR`].
    Logits(Address),
}

pub struct Ops {
    pub shape: Shape,
    pub stream: Stream,
    pub hopper_attention: bool,
    pub hopper_products: bool,
    pub multiprocessors: usize,
    /// Where quantized weights are unpacked.
    pub unpacked: Address,
    blas: Blas,
    module: Module,
    nvrtc: Arc<Nvrtc>,
    target: Target,
}

impl Ops {
    pub fn new(cuda: &Cuda, context: &Arc<Context>, shape: Shape, binary: &[u8]) -> Result<Self> {
        Ok(Self {
            shape,
            stream: Stream::new(context)?,
            hopper_attention: cuda.target.has_hopper_attention(&shape),
            hopper_products: cuda.target.has_hopper_products(&shape),
            multiprocessors: cuda.gpu.multiprocessors as usize,
            unpacked: 0,
            blas: Blas::new(cuda.cublas.clone(), context)?,
            module: Module::load(context, binary, cuda.target.overlaps_launches())?,
            nvrtc: cuda.nvrtc.clone(),
            target: cuda.target,
        })
    }

    /// Compiles and loads the kernels again, for other widths.
    pub fn another_module(&self, context: &Arc<Context>, shape: &Shape) -> Result<Module> {
        let binary = self.nvrtc.compile(self.target, shape)?;
        Module::load(context, &binary, self.target.overlaps_launches())
    }

    /// # Safety
    /// The arguments must match the kernel's parameters in number and type.
    pub unsafe fn launch<const N: usize>(
        &self,
        kernel: Kernel,
        grid: [usize; 2],
        arguments: [&dyn Argument; N],
    ) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { self.module.launch(&self.stream, kernel, grid, arguments) }
    }

    /// Activations as the precision keeps them.
    pub fn operand(&self, at: Address) -> Operand {
        Operand { at, planes: self.shape.planes(), split: self.shape.exact }
    }

    pub fn embed(
        &self,
        hidden: Address,
        tokens: Address,
        rows: usize,
        table: &Matrix,
        base: Address,
    ) -> Result<()> {
        let (high, low) = self.planes(table, base)?;
        // SAFETY: these are the parameters of `embed` in rows.cu.
        unsafe {
            self.launch(
                row_kernel(c"embed"),
                [rows, 1],
                [&hidden, &tokens, &high, &low.unwrap_or(0)],
            )
        }
    }

    /// Reads the rows that `picks` lists, or if that is null, consecutive ones.
    pub fn rms_norm(
        &self,
        out: Operand,
        hidden: Address,
        picks: Address,
        rows: usize,
        norm: Norm,
        base: Address,
    ) -> Result<()> {
        let (planes, weight) = (out.planes as u32, norm.weight.at(base));
        // SAFETY: these are the parameters of `rms_norm` in rows.cu.
        unsafe {
            self.launch(
                row_kernel(c"rms_norm"),
                [rows, 1],
                [&out.at, &planes, &hidden, &picks, &weight, &norm.eps],
            )
        }
    }

    /// A matrix's bf16 planes. Those of a quantized one last until the next is asked for.
    pub fn planes(&self, matrix: &Matrix, base: Address) -> Result<(Address, Option<Address>)> {
        let at = |offset: usize| base + offset as Address;
        match matrix.form {
            Form::Planes { high, low } => Ok((at(high), low.map(at))),
            Form::Packed { parts, count, first_row, split } => {
                let high = self.unpacked;
                let low = split.then(|| high + (2 * matrix.outputs * matrix.inputs) as Address);
                let [width, first_row, count] = [matrix.inputs, first_row, count].map(|n| n as u32);
                let (kernel, grid) = (row_kernel(c"unpack"), [matrix.outputs, 1]);
                // SAFETY: these are the parameters of `unpack` in unpack.cu.
                unsafe {
                    self.launch(
                        kernel,
                        grid,
                        [&high, &low.unwrap_or(0), &width, &first_row, &base, &at(parts), &count],
                    )?
                };
                Ok((high, low))
            }
        }
    }

    /// `x · matrixᵀ`, as a sum over the planes of both, smallest terms first. Low times low is
    /// less than what the planes themselves lose, and is left out.
    pub fn multiply(
        &mut self,
        out: Output,
        x: Operand,
        rows: usize,
        matrix: &Matrix,
        base: Address,
    ) -> Result<()> {
        let (out, wide, accumulate) = match out {
            Output::Products(out) => (out, self.shape.exact, false),
            Output::Residual(out) => (out, true, true),
            Output::Logits(out) => (out, true, false),
        };
        let (inputs, step) = (matrix.inputs, matrix.rows_at_once());
        let (x_pitch, out_pitch) = (x.planes * inputs, matrix.outputs.next_multiple_of(VECTOR));
        for first in (0..matrix.outputs).step_by(step) {
            let outputs = step.min(matrix.outputs - first);
            let (high, low) = self.planes(&matrix.rows(first, outputs), base)?;
            let out = out + (first * if wide { 4 } else { 2 }) as Address;
            let mut product =
                Product { rows, inputs, outputs, x_pitch, out_pitch, wide, accumulate };
            let terms = [
                low.map(|low| (x.at, low)),
                x.split.then(|| (x.at + 2 * inputs as Address, high)),
                Some((x.at, high)),
            ];
            for (x, weight) in terms.into_iter().flatten() {
                self.blas.multiply(&self.stream, product, out, x, weight)?;
                product.accumulate = true;
            }
        }
        Ok(())
    }

    /// `hidden += projection(x)`.
    pub fn add_projection(
        &mut self,
        hidden: Address,
        x: Address,
        rows: usize,
        projection: &Projection,
        base: Address,
    ) -> Result<()> {
        self.multiply(Output::Residual(hidden), self.operand(x), rows, &projection.matrix, base)?;
        match projection.bias(base) {
            0 => Ok(()),
            bias => self.add_rows(hidden, bias, 0, rows),
        }
    }

    /// Adds fp32 rows that lie `pitch` elements apart.
    pub fn add_rows(
        &self,
        hidden: Address,
        terms: Address,
        pitch: usize,
        rows: usize,
    ) -> Result<()> {
        // SAFETY: these are the parameters of `add_rows` in rows.cu.
        unsafe {
            self.launch(row_kernel(c"add_rows"), [rows, 1], [&hidden, &terms, &(pitch as u32)])
        }
    }

    pub fn silu_gate(
        &self,
        out: Address,
        products: Address,
        rows: usize,
        gate_up: &Projection,
        base: Address,
    ) -> Result<()> {
        let (bias, width) = (gate_up.bias(base), gate_up.matrix.outputs / 2);
        let grid = [rows, width.div_ceil(2 * ROW_STEP)];
        // SAFETY: these are the parameters of `silu_gate` in rows.cu.
        unsafe {
            self.launch(row_kernel(c"silu_gate"), grid, [&out, &products, &bias, &(width as u32)])
        }
    }
}
