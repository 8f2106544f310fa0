//! FP8 and FP4, with scales by tensor, row or block: block FP8, NVFP4, MXFP4 and MXFP8.

use plumbline_kernels::{Dtype, Layout, Scales, Tensor};
use safetensors::Dtype as Stored;

use super::{Parts, in_blocks, scaled};
use crate::Result;
use crate::checkpoint::{Checkpoint, bad};

/// Elements that share a scale in MXFP4.
const MX_BLOCK: usize = 32;

impl Parts<'_> {
    pub(super) fn small_floats(&self, elements: &str) -> Result<(Tensor, Scales)> {
        self.refuse(&["weight_g_idx", "weight_zero_point"])?;
        let [rows, columns] = self.shape;
        let is_fp8 = self.dtype(elements) == Some(Stored::F8_E4M3);
        let (dtype, bytes) = if is_fp8 { (Dtype::Fp8, columns) } else { (Dtype::Fp4, columns / 2) };
        let stored = self.checkpoint.shaped(&self.name(elements), &[rows, bytes])?;
        let mut scales = self.scales()?;
        // Scales in FP8 are too coarse to stand alone, and NVFP4 adds one for the whole matrix.
        if !is_fp8 && scales.grid.dtype() != Dtype::E8m0 {
            match elements {
                "weight" => scales.multiplier = self.single("weight_scale_2")?,
                _ => scales.divisor = self.single("weight_global_scale")?,
            }
        }
        Ok((stored.view(dtype, Layout::RowMajor, &self.shape)?, scales))
    }

    fn single(&self, suffix: &str) -> Result<f32> {
        let name = self.name(suffix);
        let value = self.checkpoint.scales(&name)?.reshaped(&[1]);
        Ok(value.map_err(|_| bad(&name, "is not a single number"))?.to_f32()[0])
    }
}

/// The `count` matrices of `[outputs, inputs]` that are fused into one tensor, each of which may be
/// stored with its inputs first.
pub fn stack(
    checkpoint: &Checkpoint,
    name: &str,
    [count, outputs, inputs]: [usize; 3],
    inputs_first: bool,
) -> Result<Vec<Tensor>> {
    let (shape, blocks) = ([count, outputs, inputs], format!("{name}_blocks"));
    let grid = ["_scale_inv", "_scale", "_scales"].map(|suffix| format!("{name}{suffix}"));
    let grid = grid.iter().find(|grid| checkpoint.info(grid).is_some()).unwrap_or(&grid[0]);
    let stored_shape = if inputs_first { [count, inputs, outputs] } else { shape };
    let (all, inputs_first) = match checkpoint.info(name).map(|info| info.dtype) {
        None if checkpoint.info(&blocks).is_some() => {
            let stored = [count, outputs, inputs / MX_BLOCK, MX_BLOCK / 2];
            (
                checkpoint.shaped(&blocks, &stored)?.view(Dtype::Fp4, Layout::RowMajor, &shape)?,
                false,
            )
        }
        Some(Stored::F8_E4M3) => {
            let stored = checkpoint.shaped(name, &stored_shape)?;
            (stored.view(Dtype::Fp8, Layout::RowMajor, &stored_shape)?, inputs_first)
        }
        _ if checkpoint.info(grid).is_some() => return Err(bad(grid, "scales no known format")),
        _ => (checkpoint.tensor(name, &stored_shape)?, inputs_first),
    };
    let matrices = (0..count).map(|index| nth(&all, index, inputs_first));
    if all.dtype().is_wide_float() {
        return matrices.collect();
    }
    let grids = checkpoint.scales(grid)?;
    if !matches!(*grids.shape(), [stacked, _, _] if stacked == count) {
        return Err(bad(
            grid,
            format!("has shape {:?}, not a grid for each expert", grids.shape()),
        ));
    }
    let with_scales = |(index, matrix): (usize, Result<Tensor>)| {
        scaled(name, matrix?, in_blocks(nth(&grids, index, inputs_first)?, [outputs, inputs]))
    };
    matrices.enumerate().map(with_scales).collect()
}

fn nth(stack: &Tensor, index: usize, transposed: bool) -> Result<Tensor> {
    let (height, width) = (stack.shape()[1], stack.shape()[2]);
    let matrix = stack.rows(index * height..(index + 1) * height)?.reshaped(&[height, width])?;
    Ok(if transposed { matrix.transposed()? } else { matrix })
}
