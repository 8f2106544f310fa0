//! Quantized matrices, which lie on the GPU as their checkpoint has them, with a table that tells
//! the `unpack` kernel how to read each tensor.

use std::ops::Range;

use super::{Blob, Encoding, Form};
use crate::tensor::{Rows, Stored};
use crate::{Layout, Tensor};

/// The size of `Source` in unpack.cu.
const SOURCE_BYTES: usize = 40;

pub fn is_packed(tensor: &Tensor) -> bool {
    !tensor.dtype().is_wide_float()
}

impl Blob {
    pub(super) fn packed(&mut self, matrices: &[(&Tensor, usize)], split: bool) -> Form {
        let (mut table, mut first_row) = (Vec::new(), 0);
        for &(tensor, height) in matrices {
            self.describe(&mut table, tensor, first_row);
            first_row += height;
        }
        let parts = self.raw(Tensor::from_bytes(table));
        Form::Packed { parts, count: matrices.len(), first_row: 0, split }
    }

    /// Adds a tensor's bytes to the blob, and its `Packed`, of unpack.cu, to the table.
    fn describe(&mut self, table: &mut Vec<u8>, tensor: &Tensor, first_row: usize) {
        let (height, scales) = (tensor.shape()[0], tensor.stored.scales.as_ref());
        // A block as large as the tensor may be given as any larger size.
        let block = scales.map_or([1, 8], |scales| scales.block.map(|side| side.min(1 << 30)));
        let blocks =
            tensor.rows.stored(0) / block[0]..tensor.rows.stored(height - 1) / block[0] + 1;
        for (source, rows) in [
            (Some(tensor), 0..height),
            (scales.map(|scales| &scales.grid), blocks.clone()),
            (scales.and_then(|scales| scales.zeros.as_ref()), blocks),
            (scales.and_then(|scales| scales.groups.as_ref()), 0..1),
        ] {
            match source {
                Some(source) => self.source(table, source, rows),
                None => table.extend([0; SOURCE_BYTES]),
            }
        }
        let factors = scales.map_or([1.0, 1.0, 0.0], |it| [it.multiplier, it.divisor, it.zero]);
        let words = [first_row, height, block[0], block[1]].map(|word| word as u32);
        let words = words.into_iter().chain(factors.map(f32::to_bits)).chain([0]);
        table.extend(words.flat_map(u32::to_le_bytes));
    }

    /// Adds the bytes behind `rows` of a tensor. Interleaved projections then share all of theirs.
    fn source(&mut self, table: &mut Vec<u8>, tensor: &Tensor, rows: Range<usize>) {
        let Stored { dtype, layout, size: [height, width], .. } = *tensor.stored;
        let Rows { first, run, period, skipped } = tensor.rows;
        let bytes = if layout == Layout::RowMajor && run == period {
            let [start, end] = [rows.start, rows.end].map(|row| tensor.rows.stored(row) * width);
            start * dtype.bits() / 8..dtype.bytes(end)
        } else {
            0..tensor.stored.bytes().len()
        };
        let start = bytes.start as u64;
        let at = self.raw(tensor.stored_bytes(bytes)) as u64;
        table.extend(at.wrapping_sub(start).to_le_bytes());
        let words = [dtype as usize, layout as usize, height, width, first, run, period, skipped];
        table.extend(words.into_iter().flat_map(|word| (word as u32).to_le_bytes()));
    }

    fn raw(&mut self, tensor: Tensor) -> usize {
        let bytes = tensor.stored.bytes();
        let (start, key) = (self.len(), (bytes.as_ptr().addr(), bytes.len()));
        if let Some(&earlier) = self.raw_offsets.get(&key) {
            return earlier;
        }
        self.raw_offsets.insert(key, start);
        self.len = start;
        self.push(&tensor, Encoding::Raw, [1, key.1], key.1);
        self.len += key.1;
        start
    }
}
