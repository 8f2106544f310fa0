//! The SiLU-gated feed-forward network.

use std::ops::Range;

use super::{FeedForward, Needs};
use crate::cuda::driver::Address;
use crate::cuda::ops::{Ops, Output};
use crate::cuda::pass::Pass;
use crate::cuda::stage::{Builder, Norm, Projection, Stage, Work};
use crate::cuda::support::Shape;
use crate::{GatedMlp, Result};

struct Weights {
    norm: Norm,
    gate_up: Projection,
    down: Projection,
}

pub fn stage(mut builder: Builder, block: &GatedMlp) -> Stage {
    let weights = Weights {
        norm: builder.norm(&block.norm),
        gate_up: builder.joined(&[&block.gate_proj, &block.up_proj]),
        down: builder.joined(&[&block.down_proj]),
    };
    builder.finish(Work::FeedForward(Box::new(weights)))
}

impl Weights {
    fn row_bytes(&self, shape: &Shape) -> [usize; 3] {
        [shape.hidden, self.gate_up.matrix.outputs, self.down.matrix.inputs]
            .map(|width| shape.bytes(width))
    }
}

impl FeedForward for Weights {
    fn needs(&self, shape: &Shape) -> Needs {
        Needs { per_row: self.row_bytes(shape).iter().sum(), ..Needs::default() }
    }

    fn run(&self, ops: &mut Ops, pass: &Pass, rows: Range<usize>, base: Address) -> Result<()> {
        let (hidden, rows, mut arena) = (pass.hidden(rows.start), rows.len(), pass.scratch);
        let [normed, gate_up, gated] = arena.take_each(rows, self.row_bytes(&ops.shape))?;
        let normed = ops.operand(normed);
        ops.rms_norm(normed, hidden, 0, rows, self.norm, base)?;
        ops.multiply(Output::Products(gate_up), normed, rows, &self.gate_up.matrix, base)?;
        ops.silu_gate(gated, gate_up, rows, &self.gate_up, base)?;
        ops.add_projection(hidden, gated, rows, &self.down, base)
    }
}
