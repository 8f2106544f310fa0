//! Random matrices in every format that checkpoints have.

use std::sync::Arc;

use super::Generator;
use crate::{Dtype, Layout, Scales, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Plain(Dtype),
    /// bf16 with the inputs first.
    Transposed,
    Fp8,
    TransposedFp8,
    Nvfp4,
    Mxfp4,
    /// As compressed-tensors packs it, with zero points.
    Int4,
    Int8,
    /// With columns out of their groups' order.
    Gptq,
    Awq,
}

impl Generator {
    pub(super) fn matrix(&mut self, rows: usize, columns: usize, deviation: f32) -> Tensor {
        let (shape, even) =
            ([rows, columns], if rows.is_multiple_of(2) { [48, 64] } else { [5, 12] });
        let format =
            self.spec.matrices.filter(|_| rows > 16).unwrap_or(Format::Plain(self.spec.dtype));
        let awq = if rows.is_multiple_of(8) { Layout::Awq } else { Layout::ColumnMajor };
        // The block, and the deviation of the stored elements.
        let (dtype, layout, block, spread) = match format {
            Format::Plain(dtype) => {
                return Tensor::from_f32(
                    &self.tensor(&shape, 0.0, deviation).to_f32(),
                    dtype,
                    &shape,
                )
                .unwrap();
            }
            Format::Transposed => {
                return self.tensor(&[columns, rows], 0.0, deviation).transposed().unwrap();
            }
            Format::Fp8 => (Dtype::Fp8, Layout::RowMajor, even, 100.0),
            Format::TransposedFp8 => (Dtype::Fp8, Layout::ColumnMajor, even, 100.0),
            Format::Nvfp4 => (Dtype::Fp4, Layout::RowMajor, [1, 16], 2.9),
            Format::Mxfp4 => (Dtype::Fp4, Layout::RowMajor, [1, 32], 2.9),
            Format::Int4 => (Dtype::U4, Layout::RowMajor, [1, 32], 6.5),
            Format::Int8 => (Dtype::I8, Layout::RowMajor, [1, columns], 74.0),
            Format::Gptq => (Dtype::U4, Layout::WordsAlongRows, [1, 32], 6.5),
            Format::Awq => (Dtype::U4, awq, [1, 32], 6.5),
        };
        let blocks = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
        let grid = match format {
            Format::Nvfp4 => self.packed(Dtype::Fp8, Layout::RowMajor, blocks, 0x30..=0x3d),
            Format::Mxfp4 => self.packed(Dtype::E8m0, Layout::RowMajor, blocks, 126..=127),
            _ => self.tensor(&[blocks[1], blocks[0]], 1.0, 0.3).transposed().unwrap(),
        };
        let zeros = match format {
            Format::Int4 => Some(Layout::WordsAlongColumns),
            Format::Gptq => Some(Layout::ColumnMajor),
            Format::Awq => Some(awq),
            _ => None,
        };
        let groups = (0..columns).flat_map(|_| self.random.i32(0..blocks[1] as i32).to_le_bytes());
        let groups =
            Tensor::new(Arc::new(groups.collect::<Vec<_>>()), 0, Dtype::I32, &[columns]).unwrap();
        let scales = Scales {
            multiplier: deviation,
            divisor: spread,
            zero: 0.25 * f32::from(format == Format::Gptq),
            zeros: zeros.map(|layout| self.packed(Dtype::U4, layout, blocks, 0..=255)),
            groups: Some(groups).filter(|_| format == Format::Gptq),
            ..Scales::new(grid, block)
        };
        self.packed(dtype, layout, shape, 0..=255).scaled(scales).unwrap()
    }

    fn packed(
        &mut self,
        dtype: Dtype,
        layout: Layout,
        shape: [usize; 2],
        bytes: std::ops::RangeInclusive<u8>,
    ) -> Tensor {
        let finite = |byte: u8| if dtype == Dtype::Fp8 && byte & 0x7f == 0x7f { 0 } else { byte };
        let count = (shape[0] + 8) * (shape[1] + 8);
        let bytes: Vec<u8> = (0..count).map(|_| finite(self.random.u8(bytes.clone()))).collect();
        Tensor::with_layout(Arc::new(bytes), 0, dtype, layout, &shape).unwrap()
    }
}
