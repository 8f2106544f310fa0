//! A mixture of experts.
//!
//! A layer of experts can be larger than the whole budget, so it may be cut into several stages.
//! The first one routes, and leaves every token's normed row and choices for the others.

use std::ffi::CStr;
use std::ops::Range;

use super::mlp::gate_and_up;
use super::{FeedForward, WorkingMemory};
use crate::cuda::blob::{Matrix, UNPACKED_BYTES};
use crate::cuda::driver::Address;
use crate::cuda::launch::Kernel;
use crate::cuda::ops::{Operand, Ops, Output, ROW_STEP, row_kernel};
use crate::cuda::pass::Pass;
use crate::cuda::stage::{Builder, Norm, Projection, Stage, Work};
use crate::cuda::support::{Shape, VECTOR};
use crate::{Mlp, Moe, Result, RmsNorm};

/// Mirrors `TILE_CHOICES` in route.cu.
const TILE_CHOICES: usize = 128;

/// Some of a layer's experts.
struct Group {
    /// In the layer's first group.
    router: Option<Router>,
    experts: Range<usize>,
    top_k: usize,
    gate_up: Matrix,
    down: Matrix,
}

struct Router {
    norm: Norm,
    /// The experts' logits, and then the shared expert's gate.
    logits: Projection,
    experts: usize,
    normalize: bool,
    gated: bool,
    /// Its `gate_up` and `down`.
    shared: Option<(Projection, Matrix)>,
}

/// The choices that go to a group, sorted by expert.
struct Sorted {
    order: Address,
    tiles: Address,
    max_tiles: usize,
}

pub fn stages(shape: &Shape, norm: &RmsNorm, block: &Moe, stage_bytes: usize) -> Vec<Stage> {
    let mut one = Builder::new(shape);
    stack(&mut one, &block.experts[..1]);
    let unpackable = (2 * UNPACKED_BYTES).checked_div(one.blob.unpacked).unwrap_or(usize::MAX);
    let most = (stage_bytes / one.blob.len()).min(unpackable).max(1);
    let size = block.experts.len().div_ceil(block.experts.len().div_ceil(most));

    let group = |(index, experts): (usize, &[Mlp])| {
        let mut builder = Builder::new(shape);
        let router = (index == 0).then(|| Router::new(&mut builder, norm, block));
        let (gate_up, down) = stack(&mut builder, experts);
        let experts = index * size..index * size + experts.len();
        builder.finish(Work::FeedForward(Box::new(Group {
            router,
            experts,
            top_k: block.router.top_k,
            gate_up,
            down,
        })))
    };
    block.experts.chunks(size).enumerate().map(group).collect()
}

fn stack(builder: &mut Builder, experts: &[Mlp]) -> (Matrix, Matrix) {
    let gate_up: Vec<_> = experts.iter().flat_map(gate_and_up).collect();
    let down: Vec<_> = experts.iter().map(|expert| &expert.down_proj).collect();
    let (gate_up, down) = (builder.joined(&gate_up).matrix, builder.joined(&down).matrix);
    builder.blob.unpack_whole(&gate_up);
    builder.blob.unpack_whole(&down);
    (gate_up, down)
}

impl Router {
    fn new(builder: &mut Builder, norm: &RmsNorm, block: &Moe) -> Self {
        let linears: Vec<_> =
            [&block.router.linear].into_iter().chain(&block.shared_expert_gate).collect();
        Self {
            norm: builder.norm(norm),
            logits: builder.joined_exactly(&linears),
            experts: block.experts.len(),
            normalize: block.router.normalize,
            gated: block.shared_expert_gate.is_some(),
            shared: block.shared_expert.as_ref().map(|expert| {
                (builder.joined(&gate_and_up(expert)), builder.joined(&[&expert.down_proj]).matrix)
            }),
        }
    }

    fn row_bytes(&self, shape: &Shape) -> [usize; 5] {
        let (width, hidden) =
            self.shared.as_ref().map_or((0, 0), |(_, down)| (down.inputs, down.outputs));
        [
            4 * self.logits.matrix.outputs,
            4,
            shape.bytes(2 * width),
            shape.bytes(width),
            shape.bytes(hidden),
        ]
    }

    fn route(
        &self,
        ops: &Ops,
        rows: usize,
        top_k: usize,
        [choices, shared_weights, logits]: [Address; 3],
        base: Address,
    ) -> Result<()> {
        let gate = if self.gated { self.experts.next_multiple_of(VECTOR) } else { 0 };
        let [pitch, experts, gate, top_k, normalize] =
            [self.logits.matrix.outputs, self.experts, gate, top_k, self.normalize.into()]
                .map(|n| n as u32);
        // SAFETY: these are the parameters of `route` in route.cu.
        unsafe {
            ops.launch(
                Kernel { name: c"route", threads: 32, shared: 0 },
                [rows, 1],
                [
                    &choices,
                    &shared_weights,
                    &logits,
                    &self.logits.bias(base),
                    &pitch,
                    &experts,
                    &gate,
                    &top_k,
                    &normalize,
                ],
            )
        }
    }
}

impl FeedForward for Group {
    fn working_memory(&self, shape: &Shape) -> WorkingMemory {
        let routing = self.router.iter().flat_map(|router| router.row_bytes(shape));
        WorkingMemory {
            fixed: 16 * self.experts.len(),
            per_token: self.token_bytes(shape).iter().sum(),
            // The last is for tiles.
            per_row: routing.chain(self.row_bytes(shape)).chain([self.top_k]).sum(),
        }
    }

    fn run(&self, ops: &mut Ops, pass: &Pass, rows: Range<usize>, base: Address) -> Result<()> {
        let (shape, mut arena) = (ops.shape, pass.scratch);
        let token_bytes = self.token_bytes(&shape);
        let kept = arena.take_each(pass.tokens, token_bytes)?;
        let [normed, choices] = [0, 1].map(|i| kept[i] + (rows.start * token_bytes[i]) as Address);
        // Routing reads both planes at either precision.
        let routed = Operand { at: normed, planes: 2, split: true };
        let normed = Operand { split: shape.exact, ..routed };
        let (hidden, rows) = (pass.hidden(rows.start), rows.len());

        let (mut shared, mut shared_weights) = (0, 0);
        if let Some(router) = &self.router {
            let [logits, weights, products, gated, output] =
                arena.take_each(rows, router.row_bytes(&shape))?;
            ops.rms_norm(routed, hidden, 0, rows, router.norm, base)?;
            ops.multiply(Output::Logits(logits), routed, rows, &router.logits.matrix, base)?;
            router.route(ops, rows, self.top_k, [choices, weights, logits], base)?;
            if let Some((gate_up, down)) = &router.shared {
                ops.multiply(Output::Products(products), normed, rows, &gate_up.matrix, base)?;
                ops.silu_gate(gated, products, rows, gate_up, base)?;
                ops.multiply(Output::Products(output), ops.operand(gated), rows, down, base)?;
                (shared, shared_weights) = (output, weights);
            }
        }

        let count = rows * self.top_k;
        let [order, gated, outputs] = arena.take_each(rows, self.row_bytes(&shape))?;
        let max_tiles = count / TILE_CHOICES + self.experts.len().min(count);
        let sorted = Sorted { order, tiles: arena.take(16 * max_tiles)?, max_tiles };
        let [first, experts, top_k, count, max_tiles] =
            [self.experts.start, self.experts.len(), self.top_k, count, max_tiles]
                .map(|n| n as u32);
        let sort = Kernel { name: c"sort_choices", threads: 1024, shared: 0 };
        // SAFETY: these are the parameters of `sort_choices` in route.cu.
        unsafe {
            ops.launch(
                sort,
                [1, 1],
                [&order, &sorted.tiles, &max_tiles, &choices, &count, &first, &experts],
            )?
        };
        self.multiply(ops, Step::GateUp, gated, normed, &sorted, base)?;
        self.multiply(ops, Step::Down, outputs, ops.operand(gated), &sorted, base)?;
        // SAFETY: these are the parameters of `add_experts` in route.cu.
        unsafe {
            ops.launch(
                row_kernel(c"add_experts"),
                [rows, shape.hidden.div_ceil(ROW_STEP)],
                [&hidden, &outputs, &choices, &top_k, &first, &experts, &shared, &shared_weights],
            )
        }
    }
}

enum Step {
    GateUp,
    Down,
}

impl Group {
    /// A normed row in two planes, and its choices.
    fn token_bytes(&self, shape: &Shape) -> [usize; 2] {
        [4 * shape.hidden, 8 * self.top_k]
    }

    fn row_bytes(&self, shape: &Shape) -> [usize; 3] {
        [4, shape.bytes(self.down.inputs), shape.bytes(shape.hidden)]
            .map(|bytes| self.top_k * bytes)
    }

    fn multiply(
        &self,
        ops: &Ops,
        step: Step,
        out: Address,
        x: Operand,
        sorted: &Sorted,
        base: Address,
    ) -> Result<()> {
        let (name, matrix, outputs, per_block, sharing): (&CStr, _, _, _, _) = match step {
            Step::GateUp => (c"experts_gate_up", &self.gate_up, self.down.inputs, 64, self.top_k),
            Step::Down => (c"experts_down", &self.down, ops.shape.hidden, 128, 1),
        };
        let grid = [outputs.div_ceil(per_block), sorted.max_tiles];
        let (high, low) = ops.planes(matrix, base)?;
        let [x_pitch, sharing, inputs, outputs] =
            [x.planes * matrix.inputs, sharing, matrix.inputs, outputs].map(|n| n as u32);
        // SAFETY: these are the parameters of both kernels in experts.cu.
        unsafe {
            ops.launch(
                Kernel { name, threads: 128, shared: 3 * 2 * 128 * 128 + 1024 },
                grid,
                [
                    &out,
                    &x.at,
                    &x_pitch,
                    &sharing,
                    &high,
                    &low.unwrap_or(0),
                    &inputs,
                    &outputs,
                    &sorted.order,
                    &sorted.tiles,
                ],
            )
        }
    }
}
