//! The SiLU-gated feed-forward network.

use std::ops::Range;

use super::{FeedForward, WorkingMemory};
use crate::cuda::blob::Form;
use crate::cuda::driver::Address;
use crate::cuda::launch::{Kernel, tensor_map};
use crate::cuda::ops::{Ops, Output};
use crate::cuda::pass::Pass;
use crate::cuda::stage::{Builder, Norm, Projection, Stage, Work};
use crate::cuda::support::Shape;
use crate::{Linear, Mlp, Result, RmsNorm};

/// The sizes of the fused kernel's tiles. These mirror swiglu_hopper.cu.
const MIN_TOKENS: usize = 96;
const MAX_TOKENS: usize = 160;

struct Weights {
    norm: Norm,
    gate_up: Projection,
    down: Projection,
}

pub fn stage(mut builder: Builder, norm: &RmsNorm, block: &Mlp) -> Stage {
    let weights = Weights {
        norm: builder.norm(norm),
        gate_up: builder.joined(&gate_and_up(block)),
        down: builder.joined(&[&block.down_proj]),
    };
    builder.finish(Work::FeedForward(Box::new(weights)))
}

pub fn gate_and_up(mlp: &Mlp) -> Vec<&Linear> {
    mlp.gate_proj.iter().chain([&mlp.up_proj]).collect()
}

impl Weights {
    fn row_bytes(&self, shape: &Shape) -> [usize; 3] {
        [shape.hidden, self.gate_up.matrix.outputs, self.down.matrix.inputs]
            .map(|width| shape.bytes(width))
    }

    /// Queues the kernel that gates as it multiplies, if it can do this block and has the rows to gain.
    fn fused(
        &self,
        ops: &Ops,
        out: Address,
        x: Address,
        rows: usize,
        base: Address,
    ) -> Result<bool> {
        let matrix = &self.gate_up.matrix;
        let plain = matches!(matrix.form, Form::Planes { .. }) && self.gate_up.bias(base) == 0;
        if !(ops.hopper_products && plain && rows >= 2 * MIN_TOKENS) {
            return Ok(false);
        }
        let (width, clusters) = (matrix.outputs / 2, ops.multiprocessors / 2);
        let pairs = |tile: usize| rows.div_ceil(2 * tile);
        let items = |tile: usize| width.div_ceil(128) * pairs(tile);
        // Each round also costs about as much as 16 more tokens would.
        let time = |tile: &usize| items(*tile).div_ceil(clusters) * (tile + 16);
        let tile = (MIN_TOKENS..=MAX_TOKENS).step_by(8).min_by_key(time).unwrap_or(MAX_TOKENS);

        let x = tensor_map(x, rows, matrix.inputs, tile as u32)?;
        let weights = tensor_map(ops.planes(matrix, base)?.0, matrix.outputs, matrix.inputs, 128)?;
        let kernel =
            Kernel { name: c"swiglu", threads: 384, shared: 4 * (256 + MAX_TOKENS) * 128 + 1024 };
        let grid = [2 * items(tile).min(clusters), 1];
        let [rows, width, tile, pairs] = [rows, width, tile, pairs(tile)].map(|n| n as u32);
        // SAFETY: these are the parameters of `swiglu` in swiglu_hopper.cu.
        unsafe { ops.launch(kernel, grid, [&out, &x, &weights, &rows, &width, &tile, &pairs])? };
        Ok(true)
    }
}

impl FeedForward for Weights {
    fn working_memory(&self, shape: &Shape) -> WorkingMemory {
        WorkingMemory { per_row: self.row_bytes(shape).iter().sum(), ..WorkingMemory::default() }
    }

    fn run(&self, ops: &mut Ops, pass: &Pass, rows: Range<usize>, base: Address) -> Result<()> {
        let (hidden, rows, mut arena) = (pass.hidden(rows.start), rows.len(), pass.scratch);
        let [normed, gate_up, gated] = arena.take_each(rows, self.row_bytes(&ops.shape))?;
        let normed = ops.operand(normed);
        ops.rms_norm(normed, hidden, 0, rows, self.norm, base)?;
        if !self.fused(ops, gated, normed.at, rows, base)? {
            ops.multiply(Output::Products(gate_up), normed, rows, &self.gate_up.matrix, base)?;
            ops.silu_gate(gated, gate_up, rows, &self.gate_up, base)?;
        }
        ops.add_projection(hidden, gated, rows, &self.down, base)
    }
}
