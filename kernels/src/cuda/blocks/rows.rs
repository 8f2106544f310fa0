//! Norms and sums of rows in fp32, and the way from products to operands.

use crate::cuda::blob::Vector;
use crate::cuda::buffer::{OperandBuffer, Operands, ProductBuffer, Products, Region, WideBuffer};
use crate::cuda::builder::Builder;
use crate::cuda::driver::Address;
use crate::cuda::kernel::{Kernel, ROW_STEP, Source};
use crate::cuda::mirror::mirrored;
use crate::cuda::ops::Ops;
use crate::{Result, RmsNorm, Rounding};

mirrored! {
    pub struct NormedRows {
        pub values: Address,
        pub weight: Address,
        pub eps: f32,
        pub pitch: u32,
        pub width: u32,
    }

    pub struct RoundRows for "round_rows" {
        pub out: Operands,
        pub from: NormedRows,
        pub picks: Address,
    }

    struct CoarsenRows for "coarsen_rows" {
        rows: Operands,
        width: u32,
        step: f32,
    }

    pub struct AddRows for "add_rows" {
        pub out: Address,
        pub from: NormedRows,
        pub kept: f32,
        pub factor: f32,
    }

    #[derive(Default)]
    pub struct JoinHeads for "join_heads" {
        pub out: Operands,
        pub first: Products,
        pub second: Operands,
        pub heads: u32,
        pub dim: u32,
        pub first_dim: u32,
        pub first_stride: u32,
        pub second_at: u32,
        pub second_dim: u32,
        pub second_stride: u32,
    }
}

/// Rows to which a branch adds its result, times `factor`.
pub struct Sum {
    pub rows: WideBuffer,
    pub factor: f32,
    /// Whether nothing has been added yet, so that the rows hold anything.
    pub is_empty: bool,
}

impl Sum {
    /// What the step that is being laid out must multiply the rows by, as it adds to them.
    pub fn kept(&mut self) -> f32 {
        f32::from(!std::mem::take(&mut self.is_empty))
    }
}

impl NormedRows {
    /// Rows without a norm.
    pub fn plain(values: Address, width: usize) -> Self {
        Self { values, weight: 0, eps: 0.0, pitch: width as u32, width: width as u32 }
    }
}

impl JoinHeads {
    pub fn launch(self, ops: &Ops, kernel: &Kernel<Self>, rows: usize) -> Result<()> {
        ops.launch(kernel, [rows, ((self.heads * self.dim) as usize).div_ceil(4 * ROW_STEP)], self)
    }
}

impl Builder {
    pub fn empty_sum(&mut self, region: Region, width: usize) -> Sum {
        Sum { rows: self.wide(region, width), factor: 1.0, is_empty: true }
    }

    pub fn normed(&mut self, rows: WideBuffer, norm: Option<&RmsNorm>) -> OperandBuffer {
        let out = self.operands(Region::Scratch, rows.width);
        self.round(out, rows, norm);
        self.coarsen(out, 1, |rounding| rounding.inputs);
        out
    }

    /// Rounds `x` in place, in a batch that asks for it. It has so many rows for each token.
    pub fn coarsen(&mut self, x: OperandBuffer, rows_each: usize, step_of: fn(Rounding) -> f32) {
        let kernel = self.kernels.on_rows(Source::Rows);
        self.step(move |ops, frame| match step_of(frame.rounding) {
            0.0 => Ok(()),
            step => {
                let all = CoarsenRows { rows: frame.operands(x), width: x.width as u32, step };
                ops.launch(&kernel, [frame.rows * rows_each, 1], all)
            }
        });
    }

    pub fn round(&mut self, out: OperandBuffer, rows: WideBuffer, norm: Option<&RmsNorm>) {
        let (kernel, (weight, eps)) = (self.kernels.on_rows(Source::Rows), self.norm(norm));
        self.on_rows(kernel, 1, move |frame| {
            let plain = NormedRows::plain(frame.at(rows.buffer), rows.width);
            let from = NormedRows { weight: frame.vector(weight), eps, ..plain };
            RoundRows { out: frame.operands(out), from, picks: 0 }
        });
    }

    pub fn add_normed(&mut self, sum: &mut Sum, rows: WideBuffer, norm: Option<&RmsNorm>) {
        let factors = [sum.kept(), sum.factor];
        self.combine(sum.rows, rows, norm, factors);
    }

    pub fn scale(&mut self, rows: WideBuffer, factor: f32) {
        if factor != 1.0 {
            self.combine(rows, rows, None, [0.0, factor]);
        }
    }

    /// `out = kept * out + factor * norm(rows)`.
    pub fn combine(
        &mut self,
        out: WideBuffer,
        rows: WideBuffer,
        norm: Option<&RmsNorm>,
        [kept, factor]: [f32; 2],
    ) {
        let (kernel, (weight, eps)) = (self.kernels.on_rows(Source::Rows), self.norm(norm));
        self.on_rows(kernel, 1, move |frame| {
            let plain = NormedRows::plain(frame.at(rows.buffer), rows.width);
            let from = NormedRows { weight: frame.vector(weight), eps, ..plain };
            AddRows { out: frame.at(out.buffer), from, kept, factor }
        });
    }

    pub fn add_bias(&mut self, sum: &mut Sum, bias: Vector) {
        let kernel = self.kernels.on_rows(Source::Rows);
        let (kept, rows, factor) = (sum.kept(), sum.rows, sum.factor);
        self.on_rows(kernel, 1, move |frame| {
            let from = NormedRows { pitch: 0, ..NormedRows::plain(frame.vector(bias), rows.width) };
            AddRows { out: frame.at(rows.buffer), from, kept, factor }
        });
    }

    /// The same values, for another product.
    pub fn operands_of(&mut self, region: Region, products: ProductBuffer) -> OperandBuffer {
        let is_whole = products.width == products.pitch && products.bias.is_none();
        if is_whole && region == Region::Scratch && !self.arithmetic.exact {
            return self.as_operands(products.buffer);
        }
        let (kernel, out) =
            (self.kernels.on_rows(Source::Rows), self.operands(region, products.width));
        self.step(move |ops, frame| {
            let (out, first, dim) =
                (frame.operands(out), frame.products(products), out.width as u32);
            let join =
                JoinHeads { out, first, heads: 1, dim, first_dim: dim, ..JoinHeads::default() };
            join.launch(ops, &kernel, frame.rows)
        });
        out
    }

    fn norm(&mut self, norm: Option<&RmsNorm>) -> (Option<Vector>, f32) {
        norm.map_or((None, 0.0), |norm| (Some(self.stage.blob.vector(&norm.weight)), norm.eps))
    }
}
