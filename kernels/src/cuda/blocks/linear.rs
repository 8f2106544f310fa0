//! Projections. Those of the same input become one product.

use super::Sum;
use crate::Linear;
use crate::cuda::blob::{Matrix, Vector};
use crate::cuda::buffer::{
    Buffer, Frame, OperandBuffer, Operands, PairedRows, ProductBuffer, Region,
};
use crate::cuda::builder::Builder;
use crate::cuda::kernel::VECTOR;
use crate::cuda::ops::{Groups, Output};

/// Projections one above the other, each padded to a multiple of [`VECTOR`].
#[derive(Clone, Copy)]
pub struct Projection {
    pub matrix: Matrix,
    pub bias: Option<Vector>,
}

/// A product that is exact at either precision.
#[derive(Clone, Copy)]
pub struct ExactProduct {
    buffer: Buffer,
    projection: Projection,
}

impl ExactProduct {
    pub fn rows(self, frame: &Frame) -> PairedRows {
        let Projection { matrix, bias } = self.projection;
        let pitch = matrix.outputs as u32;
        PairedRows { values: frame.at(self.buffer), bias: frame.vector(bias), pitch }
    }
}

pub fn padded_outputs(linear: &Linear) -> usize {
    linear.outputs().next_multiple_of(VECTOR)
}

impl Builder {
    pub fn projection(&mut self, linears: &[&Linear]) -> Projection {
        self.stack(linears, self.arithmetic.exact)
    }

    /// Gives the products of each.
    pub fn project(&mut self, x: OperandBuffer, linears: &[&Linear]) -> Vec<ProductBuffer> {
        let projection = self.projection(linears);
        let out = self.products(projection.matrix.outputs);
        parts(self.multiply(out, x, projection), linears)
    }

    /// The same, after the products of the `rows` rows before.
    pub fn project_looking_back(
        &mut self,
        x: OperandBuffer,
        linears: &[&Linear],
        rows: usize,
    ) -> Vec<ProductBuffer> {
        let projection = self.projection(linears);
        let row_bytes = self.arithmetic.bytes(projection.matrix.outputs);
        self.with_look_back(row_bytes, rows, |builder, buffer| {
            parts(builder.multiply(builder.as_products(buffer), x, projection), linears)
        })
    }

    pub fn multiply(
        &mut self,
        out: ProductBuffer,
        x: OperandBuffer,
        by: Projection,
    ) -> ProductBuffer {
        self.step(move |ops, frame| {
            let out = Output::new(frame.at(out.buffer), out.pitch, ops.arithmetic.exact);
            ops.multiply(out, frame.operands(x), frame.rows, &by.matrix, frame.base)
        });
        ProductBuffer { bias: by.bias, ..out }
    }

    /// Gives each group's products, side by side and without a bias.
    pub fn multiply_groups(
        &mut self,
        x: OperandBuffer,
        by: Matrix,
        groups: Groups,
    ) -> ProductBuffer {
        self.stage.blob.unpack_whole(&by.rows(0, by.outputs / groups.count));
        let outputs = if groups.transposed { by.inputs } else { groups.rows.len() };
        let out = self.products(groups.count * outputs);
        self.step(move |ops, frame| {
            let out = Output::new(frame.at(out.buffer), out.pitch, ops.arithmetic.exact);
            ops.multiply_groups(out, frame.operands(x), frame.rows, &by, &groups, frame.base)
        });
        out
    }

    /// For a few outputs of `x`, which has two planes. Those are multiplied at once, as rows of their own.
    pub fn project_exactly(&mut self, x: OperandBuffer, linears: &[&Linear]) -> ExactProduct {
        let projection @ Projection { matrix, .. } = self.stack(linears, true);
        let buffer = self.buffer(Region::Scratch, 8 * matrix.outputs);
        self.step(move |ops, frame| {
            let out = Output::new(frame.at(buffer), matrix.outputs, true);
            let planes = Operands::new(frame.at(x.buffer), x.width, 1);
            ops.multiply(out, planes, 2 * frame.rows, &matrix, frame.base)
        });
        ExactProduct { buffer, projection }
    }

    pub fn add_projection(&mut self, sum: &mut Sum, x: OperandBuffer, linear: &Linear) {
        self.coarsen(x, 1, |rounding| rounding.inputs);
        let Projection { matrix, bias } = self.projection(&[linear]);
        let (kept, rows, factor) = (sum.kept(), sum.rows, sum.factor);
        self.step(move |ops, frame| {
            let out =
                Output { at: frame.at(rows.buffer), pitch: rows.width, wide: true, factor, kept };
            ops.multiply(out, frame.operands(x), frame.rows, &matrix, frame.base)
        });
        bias.into_iter().for_each(|bias| self.add_bias(sum, bias));
    }

    fn stack(&mut self, linears: &[&Linear], exact: bool) -> Projection {
        let weights: Vec<_> = linears.iter().map(|it| (&it.weight, padded_outputs(it))).collect();
        let biases: Vec<_> =
            linears.iter().map(|it| (it.bias.as_ref(), padded_outputs(it))).collect();
        let (blob, has_bias) =
            (&mut self.stage.blob, biases.iter().any(|(bias, _)| bias.is_some()));
        Projection {
            matrix: blob.matrix(&weights, exact),
            bias: has_bias.then(|| blob.vectors(&biases)),
        }
    }
}

/// The columns of each projection.
pub fn parts(all: ProductBuffer, linears: &[&Linear]) -> Vec<ProductBuffer> {
    let mut end = 0;
    let part = |linear: &&Linear| {
        let (column, width) = (end, padded_outputs(linear));
        end += width;
        ProductBuffer { column, width, ..all }
    };
    linears.iter().map(part).collect()
}
