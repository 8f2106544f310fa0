//! The experts' own products. Choices are sorted by expert, so that each one's weights are read once.

use std::ops::Range;

use super::linear::Projection;
use super::mlp::{ActivationConstants, HOPPER_SHARED, MAX_TOKENS, gate_and_up};
use super::{Function, Sum};
use crate::Mlp;
use crate::cuda::blob::UNPACKED_BYTES;
use crate::cuda::buffer::{
    Buffer, Frame, OperandBuffer, Operands, ProductBuffer, Products, Region,
};
use crate::cuda::builder::Builder;
use crate::cuda::driver::Address;
use crate::cuda::kernel::{Kernel, ROW_STEP, Source};
use crate::cuda::launch::{TensorMap, tensor_map};
use crate::cuda::mirror::mirrored;
use crate::cuda::pacer::Work;
use crate::cuda::tiles;

/// The size of `ExpertTile` in choices.cu.
const TILE_BYTES: usize = 16;
/// A power of two.
const SORTING_BLOCKS: usize = 32;

mirrored! {
    struct ExpertGroup {
        choices: Address,
        ranks: Address,
        top_k: u32,
        first: u32,
        experts: u32,
    }

    struct SortChoices for "sort_choices" {
        group: ExpertGroup,
        order: Address,
        tiles: Address,
        rows: u32,
        tile_size: u32,
    }

    struct ExpertJob {
        out: Address,
        x: Operands,
        order: Address,
        tiles: Address,
        high: Address,
        low: Address,
        bias: Address,
        inputs: u32,
        outputs: u32,
    }

    struct MultiplyExperts for "multiply_experts" {
        job: ExpertJob,
        activation: ActivationConstants,
    }

    struct MultiplyExpertsOnHopper for "multiply_experts_on_hopper" {
        high: TensorMap,
        low: TensorMap,
        job: ExpertJob,
        activation: ActivationConstants,
        has_single_tiles: u32,
    }

    struct AddExperts for "add_experts" {
        out: Address,
        outputs: Products,
        group: ExpertGroup,
        factor: f32,
        width: u32,
        accumulate: u32,
    }
}

/// Each row's experts, with their weights.
#[derive(Clone, Copy)]
pub struct Choices {
    pub buffer: Buffer,
    pub top_k: usize,
    /// Whether a row may have an expert twice.
    pub may_repeat: bool,
}

impl Choices {
    fn of(self, frame: &Frame, ranks: Option<Buffer>, group: &Range<usize>) -> ExpertGroup {
        ExpertGroup {
            choices: frame.at(self.buffer),
            ranks: ranks.map_or(0, |ranks| frame.at(ranks)),
            top_k: self.top_k as u32,
            first: group.start as u32,
            experts: group.len() as u32,
        }
    }
}

/// Mirrors `ExpertResult` in choices.cu.
#[derive(Clone, Copy, PartialEq)]
enum ExpertResult {
    Gated,
    Activated,
    Plain,
}

/// The choices that go to a group of experts.
#[derive(Clone, Copy)]
struct Sorted {
    tiles: Buffer,
    tile_size: usize,
    experts: usize,
    /// How many a row has at most, and on average.
    most: usize,
    mean: f64,
}

enum Variant {
    Portable(Kernel<MultiplyExperts>),
    Hopper(Kernel<MultiplyExpertsOnHopper>),
}

impl Builder {
    /// Adds all experts' results, in groups that are no larger than a stage should be.
    pub fn experts(&mut self, x: OperandBuffer, experts: &[Mlp], choices: Choices, sum: &mut Sum) {
        let mut one = Self::new(self.arithmetic, 0);
        one.stack_experts(&experts[..1]);
        let blob = one.stage.blob;
        let unpackable = (2 * UNPACKED_BYTES).checked_div(blob.unpacked).unwrap_or(usize::MAX);
        let most = (self.stage_bytes / blob.len()).min(unpackable).max(1);
        let size = experts.len().div_ceil(experts.len().div_ceil(most));
        for group in tiles::steps(0..experts.len(), size) {
            if size < experts.len() {
                self.next_stage();
            }
            self.expert_group(x, experts, group, choices, sum);
        }
    }

    /// Their first products, and their second.
    fn stack_experts(&mut self, experts: &[Mlp]) -> [Projection; 2] {
        let first: Vec<_> = experts.iter().flat_map(gate_and_up).collect();
        let second: Vec<_> = experts.iter().map(|expert| &expert.down_proj).collect();
        [first, second].map(|linears| {
            let projection = self.projection(&linears);
            self.stage.blob.unpack_whole(&projection.matrix);
            projection
        })
    }

    fn expert_group(
        &mut self,
        x: OperandBuffer,
        all: &[Mlp],
        group: Range<usize>,
        choices: Choices,
        sum: &mut Sum,
    ) {
        let ([up, down], top_k) = (self.stack_experts(&all[group.clone()]), choices.top_k);
        let most = if choices.may_repeat { top_k } else { top_k.min(group.len()) };
        let (ranks, order) =
            (self.buffer(Region::Scratch, 4 * top_k), self.buffer(Region::Scratch, 4 * most));
        let tile_size = if self.arithmetic.is_on_hopper() { MAX_TOKENS } else { 128 };
        let sizes = &mut self.stage.sizes[Region::Scratch as usize];
        let tiles = sizes.push(
            Region::Scratch,
            (most * TILE_BYTES).div_ceil(tile_size),
            [0, TILE_BYTES * group.len()],
        );
        let mean = (top_k * group.len()) as f64 / all.len() as f64;
        let sorted = Sorted { tiles, tile_size, experts: group.len(), most, mean };
        let (sort, own) = (self.kernels.add(Source::Route.into(), 1024, 0), group.clone());
        self.step(move |ops, frame| {
            let (order, tiles, group) =
                (frame.at(order), frame.at(tiles), choices.of(frame, Some(ranks), &own));
            ops.launch(
                &sort,
                [SORTING_BLOCKS, 1],
                SortChoices {
                    group,
                    order,
                    tiles,
                    rows: frame.rows as u32,
                    tile_size: tile_size as u32,
                },
            )
        });

        let [activated, outputs] = [down.matrix.inputs, x.width].map(|width| {
            let row_bytes = self.arithmetic.bytes(width);
            self.buffer(Region::Scratch, most * row_bytes).with_row_bytes(row_bytes)
        });
        let first =
            if all[0].gate_proj.is_some() { ExpertResult::Gated } else { ExpertResult::Activated };
        let function = Function::of(all[0].activation);
        self.multiply_experts(activated, (x, Some(order)), up, (first, function), sorted);
        let activated = (self.as_operands(activated), None);
        self.coarsen(activated.0, most, |rounding| rounding.inputs);
        self.multiply_experts(outputs, activated, down, (ExpertResult::Plain, function), sorted);
        self.add_experts(sum, self.as_products(outputs), choices, Some(ranks), group);
    }

    /// `x` comes with the row for each sorted choice, unless it is sorted itself.
    fn multiply_experts(
        &mut self,
        out: Buffer,
        (x, order): (OperandBuffer, Option<Buffer>),
        Projection { matrix, bias }: Projection,
        (result, function): (ExpertResult, Function),
        sorted: Sorted,
    ) {
        let constants = [("RESULT", result as usize), ("MIN_TOKENS", 16), ("TOKEN_STEP", 16)];
        let kernel = if self.arithmetic.is_on_hopper() {
            Variant::Hopper(self.kernels.add(
                function.unit(Source::HopperExperts, &constants),
                384,
                HOPPER_SHARED,
            ))
        } else {
            Variant::Portable(self.kernels.add(
                function.unit(Source::Experts, &constants),
                128,
                6 * 128 * 128,
            ))
        };
        let (outputs, activation) = (out.row_bytes / self.arithmetic.bytes(1), function.constants);
        self.step(move |ops, frame| {
            let ([high, low], bytes) =
                (ops.planes(&matrix, frame.base)?, 2 * matrix.outputs * matrix.inputs);
            let each = (frame.rows as f64 * sorted.mean) as usize / sorted.experts;
            let terms = ops.arithmetic.planes() + usize::from(low != 0);
            ops.admit(Work { flops: terms * each * bytes, bytes })?;
            let job = ExpertJob {
                out: frame.at(out),
                x: frame.operands(x),
                order: order.map_or(0, |order| frame.at(order)),
                tiles: frame.at(sorted.tiles),
                high,
                low,
                bias: frame.vector(bias),
                inputs: matrix.inputs as u32,
                outputs: outputs as u32,
            };
            match &kernel {
                Variant::Portable(kernel) => {
                    let tiles = frame.rows * sorted.most / sorted.tile_size + sorted.experts;
                    let grid = [(matrix.outputs / sorted.experts).div_ceil(128), tiles];
                    ops.launch(kernel, grid, MultiplyExperts { job, activation })
                }
                Variant::Hopper(kernel) => {
                    let map = |plane| tensor_map(plane, matrix.outputs, matrix.inputs, 128);
                    let (high, low) = (map(high)?, map(if low == 0 { high } else { low })?);
                    let has_single_tiles = (terms == 1 && each < 128).into();
                    let all =
                        MultiplyExpertsOnHopper { high, low, job, activation, has_single_tiles };
                    ops.launch(kernel, [ops.multiprocessors, 1], all)
                }
            }
        });
    }

    /// Adds the `outputs` of the choices that went to a group. `ranks` says which row each has.
    pub fn add_experts(
        &mut self,
        sum: &mut Sum,
        outputs: ProductBuffer,
        choices: Choices,
        ranks: Option<Buffer>,
        group: Range<usize>,
    ) {
        let (kernel, accumulate) = (self.kernels.on_rows(Source::Route), sum.kept() as u32);
        let Sum { rows, factor, .. } = *sum;
        self.on_rows(kernel, rows.width.div_ceil(ROW_STEP), move |frame| AddExperts {
            out: frame.at(rows.buffer),
            outputs: frame.products(outputs),
            group: choices.of(frame, ranks, &group),
            factor,
            width: rows.width as u32,
            accumulate,
        });
    }
}
