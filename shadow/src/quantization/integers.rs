//! Integers of four and eight bits, as compressed-tensors, GPTQ and AWQ pack them.

use plumbline_kernels::{Dtype, Layout, Scales, Tensor};

use super::{Parts, in_blocks};
use crate::Result;

const WORD_BITS: usize = 32;

impl Parts<'_> {
    /// compressed-tensors' `int-quantized`.
    pub(super) fn signed_bytes(&self, elements: &str) -> Result<(Tensor, Scales)> {
        let mut scales = Scales { groups: self.groups("weight_g_idx")?, ..self.scales()? };
        if self.has("weight_zero_point") {
            let zeros = self.checkpoint.integers(&self.name("weight_zero_point"))?;
            scales.zeros = Some(zeros.reshaped(scales.grid.shape())?);
        }
        let stored = self.checkpoint.shaped(&self.name(elements), &self.shape)?;
        Ok((stored.view(Dtype::I8, Layout::RowMajor, &self.shape)?, scales))
    }

    /// compressed-tensors' `pack-quantized`, which makes signed values unsigned by adding half
    /// their range. Its zero points have the same added.
    pub(super) fn packed_integers(&self, elements: &str) -> Result<(Tensor, Scales)> {
        let [rows, columns] = self.shape;
        let dtype = self.unsigned(elements, [rows, columns / 4]);
        let per_word = WORD_BITS / dtype.bits();
        let stored = self.checkpoint.shaped(&self.name(elements), &[rows, columns / per_word])?;
        let mut scales = Scales { groups: self.groups("weight_g_idx")?, ..self.scales()? };
        if self.has("weight_zero_point") {
            let grid = scales.grid.shape();
            let words = [grid[0].div_ceil(per_word), grid[1]];
            let zeros = self.checkpoint.shaped(&self.name("weight_zero_point"), &words)?;
            scales.zeros = Some(zeros.view(dtype, Layout::WordsAlongColumns, grid)?);
        } else {
            scales.zero = (1 << (dtype.bits() - 1)) as f32;
        }
        Ok((stored.view(dtype, Layout::RowMajor, &self.shape)?, scales))
    }

    /// Both store inputs first. GPTQ packs along them, and AWQ along the outputs.
    pub(super) fn gptq_or_awq(&self) -> Result<(Tensor, Scales)> {
        let [rows, columns] = self.shape;
        let name = self.name("qweight");
        let is_awq =
            self.checkpoint.info(&name).is_some_and(|it| it.shape.first() == Some(&columns));
        let dtype = self.unsigned("qweight", [columns / 4, rows]);
        let per_word = WORD_BITS / dtype.bits();
        // GPTQ stores each zero point less one.
        let (words, layout, zeros_layout, zero) = if is_awq {
            ([columns, rows / per_word], Layout::Awq, Layout::Awq, 0.0)
        } else {
            ([columns / per_word, rows], Layout::WordsAlongRows, Layout::ColumnMajor, 1.0)
        };
        let packed = self.checkpoint.shaped(&name, &words)?.view(dtype, layout, &self.shape)?;
        let grid = self.checkpoint.scales(&self.name("scales"))?.transposed()?;
        let zeros =
            self.checkpoint.shaped(&self.name("qzeros"), &[grid.shape()[1], rows / per_word])?;
        let zeros = Some(zeros.view(dtype, zeros_layout, grid.shape())?);
        let groups = self.groups("g_idx")?;
        Ok((packed, Scales { zero, zeros, groups, ..in_blocks(grid, self.shape) }))
    }

    /// Eight bits if the words have the shape that those would, and else four.
    fn unsigned(&self, suffix: &str, shape_of_eight: [usize; 2]) -> Dtype {
        let info = self.checkpoint.info(&self.name(suffix));
        if info.is_some_and(|info| info.shape == shape_of_eight) { Dtype::U8 } else { Dtype::U4 }
    }

    /// Each column's group, unless the columns come in the groups' own order.
    fn groups(&self, suffix: &str) -> Result<Option<Tensor>> {
        if !self.has(suffix) {
            return Ok(None);
        }
        let groups = self.checkpoint.integers(&self.name(suffix))?;
        let listed = groups.to_f32();
        let size = listed.iter().take_while(|&&group| group == 0.0).count();
        let in_order = (size.is_power_of_two() || size == self.shape[1])
            && listed.iter().enumerate().all(|(column, &group)| group == (column / size) as f32);
        Ok((!in_order).then_some(groups))
    }
}
