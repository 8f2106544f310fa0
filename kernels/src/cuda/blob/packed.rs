//! Quantized matrices, which lie on the GPU as their checkpoint has them, with a table that tells
//! the `unpack` kernel how to read each tensor.

use super::{Blob, Encoding, Form};
use crate::{Dtype, Tensor};

/// Mirrors `Format` in unpack.cu.
fn format(dtype: Dtype) -> usize {
    match dtype {
        Dtype::Bf16 => 0,
        Dtype::F16 => 1,
        Dtype::F32 => 2,
        Dtype::Fp8 => 3,
        Dtype::Fp4 => 4,
    }
}

pub fn is_packed(tensor: &Tensor) -> bool {
    tensor.dtype().bits() < 16
}

impl Blob {
    pub(super) fn packed(&mut self, matrices: &[(&Tensor, usize)], split: bool) -> Form {
        let (mut table, mut first_row) = (Vec::new(), 0);
        for &(tensor, height) in matrices {
            self.describe(&mut table, tensor, first_row);
            first_row += height;
        }
        let parts = self.raw(&Tensor::from_bytes(table));
        Form::Packed { parts, count: matrices.len(), first_row: 0, split }
    }

    /// Adds a tensor's bytes to the blob, and its `Packed`, of unpack.cu, to the table.
    fn describe(&mut self, table: &mut Vec<u8>, tensor: &Tensor, first_row: usize) {
        let (rows, columns) = (tensor.shape()[0], tensor.shape()[1]);
        let values = self.raw(tensor);
        let (mut grid_at, mut grid_words, mut factors) = (0, [0, 0, 1, 8, 0], [1.0f32; 2]);
        if let Some((scales, skipped_rows)) = tensor.own_scales() {
            // A block as large as the tensor may be given as any larger size.
            let [height, width] = scales.block.map(|extent| extent.min(1 << 30));
            grid_at = self.raw(&scales.grid);
            grid_words =
                [format(scales.grid.dtype()), scales.grid.shape()[1], height, width, skipped_rows];
            factors = [scales.multiplier, scales.divisor];
        }
        table.extend([values, grid_at].iter().flat_map(|&offset| (offset as u64).to_le_bytes()));
        let words =
            [first_row, rows, columns, format(tensor.dtype())].into_iter().chain(grid_words);
        let words = words.map(|word| word as u32).chain(factors.map(f32::to_bits)).chain([0]);
        table.extend(words.flat_map(u32::to_le_bytes));
    }

    fn raw(&mut self, tensor: &Tensor) -> usize {
        let (start, len) = (self.len(), tensor.bytes().len());
        self.len = start;
        self.push(tensor, Encoding::Raw, [1, len], len);
        self.len += len;
        start
    }
}
