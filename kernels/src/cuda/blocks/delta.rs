//! Linear attention by the gated delta rule.

use super::{Mixer, WorkingMemory};
use crate::cuda::blob::Vector;
use crate::cuda::driver::Address;
use crate::cuda::launch::{Argument, Kernel};
use crate::cuda::ops::{Ops, Output, ROW_STEP, row_kernel};
use crate::cuda::pass::Pass;
use crate::cuda::stage::{Builder, Norm, Projection, Stage, Work};
use crate::cuda::support::{Shape, VECTOR};
use crate::{GatedDeltaNet, Result, RmsNorm};

/// These mirror delta_rows.cu and delta.cu.
const CONVOLVED_ROWS: usize = 8;
pub const DELTA_STEP: usize = 32;
const STATE_COLUMNS: usize = 32;

/// Mirrors `DeltaLayout` in delta_rows.cu.
#[repr(C)]
struct Layout {
    key_heads: u32,
    value_heads: u32,
    key_dim: u32,
    value_dim: u32,
    z: u32,
    b: u32,
    a: u32,
    pitch: u32,
}

impl Argument for Layout {}

struct Weights {
    norm: Norm,
    /// q, k and v, then z, b and a.
    inputs: Projection,
    conv: Vector,
    a_log: Vector,
    dt_bias: Vector,
    out_norm: Norm,
    out: Projection,
    layout: Layout,
}

pub fn stage(mut builder: Builder, norm: &RmsNorm, block: &GatedDeltaNet) -> Stage {
    let GatedDeltaNet { key_heads, value_heads, key_dim, value_dim, .. } = *block;
    let z = 2 * key_heads * key_dim + value_heads * value_dim;
    let b = z + value_heads * value_dim;
    let a = b + value_heads.next_multiple_of(VECTOR);
    let [key_heads, value_heads, key_dim, value_dim, z, b, a, pitch] =
        [key_heads, value_heads, key_dim, value_dim, z, b, a, 2 * a - b].map(|n| n as u32);
    let weights = Weights {
        norm: builder.norm(norm),
        inputs: builder.joined(&[
            &block.in_proj_qkv[0],
            &block.in_proj_qkv[1],
            &block.in_proj_qkv[2],
            &block.in_proj_z,
            &block.in_proj_b,
            &block.in_proj_a,
        ]),
        conv: builder.blob.vector(&block.conv1d.weight),
        a_log: builder.blob.vector(&block.a_log),
        dt_bias: builder.blob.vector(&block.dt_bias),
        out_norm: builder.norm(&block.out_norm),
        out: builder.joined(&[&block.out_proj]),
        layout: Layout { key_heads, value_heads, key_dim, value_dim, z, b, a, pitch },
    };
    builder.finish(Work::Mixer(Box::new(weights)))
}

fn steps_kernel(shape: &Shape) -> Kernel {
    Kernel {
        name: c"delta_steps",
        threads: 128,
        shared: 2 * DELTA_STEP * shape.bytes(shape.delta_dim),
    }
}

fn rule_kernel(shape: &Shape) -> Kernel {
    // Mirrors `SharedStep` in delta.cu.
    let stage =
        DELTA_STEP * (shape.bytes(2 * shape.delta_dim + STATE_COLUMNS + 2 * DELTA_STEP) + 8);
    Kernel { name: c"delta_rule", threads: 192, shared: stage * (99 * 1024 / stage).min(4) }
}

impl Weights {
    fn value_heads(&self) -> usize {
        self.layout.value_heads as usize
    }

    /// The width of all heads of q, k and v, padded.
    fn mixed_width(&self, shape: &Shape) -> usize {
        (2 * self.layout.key_heads as usize + self.value_heads()) * shape.delta_dim
    }

    fn product_bytes(&self, shape: &Shape) -> usize {
        shape.bytes(self.inputs.matrix.outputs)
    }

    /// What one chunk hands to the next: a state, and the rows that the convolution looks back on.
    fn carried_bytes(&self, shape: &Shape) -> (usize, usize) {
        (
            4 * self.value_heads() * shape.delta_dim.pow(2),
            (shape.delta_taps - 1) * self.product_bytes(shape),
        )
    }

    fn row_bytes(&self, shape: &Shape) -> [usize; 5] {
        [
            shape.bytes(shape.hidden),
            shape.bytes(self.mixed_width(shape)),
            shape.bytes(2 * DELTA_STEP * self.value_heads()),
            8 * self.value_heads(),
            shape.bytes(self.out.matrix.inputs),
        ]
    }
}

impl Mixer for Weights {
    fn working_memory(&self, shape: &Shape) -> WorkingMemory {
        let (state, look_back) = self.carried_bytes(shape);
        let per_row = self.product_bytes(shape) + self.row_bytes(shape).iter().sum::<usize>();
        WorkingMemory { fixed: 2 * state + look_back, per_token: 0, per_row }
    }

    fn run(&self, ops: &mut Ops, pass: &Pass, base: Address) -> Result<()> {
        let (shape, layout, mut arena) = (ops.shape, &self.layout, pass.scratch);
        let (state, look_back) = self.carried_bytes(&shape);
        let mut states = arena.take_each(1, [state; 2])?;
        let earlier = arena.take(look_back + pass.largest_chunk() * self.product_bytes(&shape))?;
        let products = earlier + look_back as Address;
        let [normed, mixed, mixing, rates, gated] =
            arena.take_each(pass.largest_chunk(), self.row_bytes(&shape))?;
        let [conv, a_log, dt_bias, out_norm] =
            [self.conv, self.a_log, self.dt_bias, self.out_norm.weight]
                .map(|vector| vector.at(base));
        let value_width = self.value_heads() * shape.delta_dim;

        for chunk in &pass.chunks {
            let (hidden, rows) = (pass.hidden(chunk.rows.start), chunk.rows.len());
            let ((steps, step_count), (runs, run_count)) = (chunk.steps, chunk.runs);
            let normed = ops.operand(normed);
            ops.rms_norm(normed, hidden, 0, rows, self.norm, base)?;
            ops.multiply(Output::Products(products), normed, rows, &self.inputs.matrix, base)?;
            // SAFETY: these are the parameters of the kernels in delta_rows.cu and delta.cu.
            unsafe {
                ops.launch(
                    row_kernel(c"convolve"),
                    [rows.div_ceil(CONVOLVED_ROWS), self.mixed_width(&shape).div_ceil(ROW_STEP)],
                    [
                        &mixed,
                        &rates,
                        &products,
                        &chunk.positions,
                        &(rows as u32),
                        &conv,
                        &a_log,
                        &dt_bias,
                        layout,
                    ],
                )?;
                ops.launch(
                    steps_kernel(&shape),
                    [step_count, layout.key_heads as usize],
                    [&mixing, &rates, &mixed, &steps, layout],
                )?;
                ops.launch(
                    rule_kernel(&shape),
                    [value_width / STATE_COLUMNS, run_count],
                    [
                        &mixed,
                        &mixing,
                        &rates,
                        &runs,
                        &(rows as u32),
                        &states[0],
                        &states[1],
                        layout,
                    ],
                )?;
                ops.launch(
                    row_kernel(c"gate_outputs"),
                    [rows, value_width.div_ceil(ROW_STEP)],
                    [&gated, &mixed, &products, &out_norm, &self.out_norm.eps, layout],
                )?;
            }
            ops.add_projection(hidden, gated, rows, &self.out, base)?;

            if chunk.rows.end < pass.tokens {
                states.reverse();
                ops.stream.copy(
                    earlier,
                    earlier + (rows * self.product_bytes(&shape)) as Address,
                    look_back,
                )?;
            }
        }
        Ok(())
    }
}
