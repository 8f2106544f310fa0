//! The gated delta rule and Mamba2, which is that rule without its correction.

use super::Sum;
use crate::cuda::blob::Vector;
use crate::cuda::buffer::{
    Buffer, Frame, OperandBuffer, Operands, ProductBuffer, Products, Region,
};
use crate::cuda::builder::{Builder, at_most, head_width};
use crate::cuda::driver::Address;
use crate::cuda::kernel::{ROW_STEP, ROW_THREADS, Source, Unit, VECTOR};
use crate::cuda::mirror::{Array, mirrored};
use crate::cuda::pacer::Work;
use crate::cuda::pass::Place;
use crate::cuda::tiles::Tile;
use crate::{Convolution, GatedDeltaNet, Linear, Mamba2, Result, RmsNorm, Tensor};

/// These mirror recurrence_rows.cu and recurrence.cu.
const CONVOLVED_ROWS: usize = 8;
pub const RECURRENCE_STEP: usize = 32;
const STATE_COLUMNS: usize = 32;

mirrored! {
    struct Mixed {
        rows: Operands,
        key_heads: u32,
        value_heads: u32,
        key_dim: u32,
        value_dim: u32,
    }

    struct Convolve for "convolve" {
        mixed: Mixed,
        rates: Address,
        channels: Products,
        steps: Products,
        betas: Products,
        places: Array<Place>,
        weight: Address,
        bias: Address,
        a_log: Address,
        dt_bias: Address,
        rows: u32,
        first_channels: [u32; 3],
    }

    struct PrepareSteps for "prepare_steps" {
        mixed: Mixed,
        mixing: Operands,
        rates: Address,
        steps: Array<Tile>,
        bypass: Address,
    }

    struct Recur for "recur" {
        mixed: Mixed,
        mixing: Operands,
        rates: Address,
        runs: Array<Tile>,
        carried: Address,
        to_carry: Address,
        rows: u32,
    }

    struct GateOutputs for "gate_outputs" {
        out: Operands,
        mixed: Mixed,
        z: Products,
        weight: Address,
        eps: f32,
        group_heads: u32,
    }
}

/// Either, in the delta rule's names.
struct Recurrence<'a> {
    /// How many heads of keys and of values there are, and their widths.
    heads: [usize; 2],
    dims: [usize; 2],
    channels: ProductBuffer,
    /// Of q, k and v.
    first_channels: [usize; 3],
    z: ProductBuffer,
    steps: ProductBuffer,
    rule: Rule<'a>,
    conv1d: &'a Convolution,
    a_log: &'a Tensor,
    dt_bias: &'a Tensor,
    out_norm: &'a RmsNorm,
    out_proj: &'a Linear,
}

enum Rule<'a> {
    Delta { betas: ProductBuffer },
    Mamba { d: &'a Tensor },
}

/// Every head of q, k and v after the convolution, and each value head's decay and beta.
#[derive(Clone, Copy)]
struct Convolved {
    rows: OperandBuffer,
    rates: Buffer,
    heads: [usize; 2],
    dims: [usize; 2],
}

impl Convolved {
    fn mixed(self, frame: &Frame) -> Mixed {
        let [[key_heads, value_heads], [key_dim, value_dim]] =
            [self.heads, self.dims].map(|pair| pair.map(|n| n as u32));
        Mixed { rows: frame.operands(self.rows), key_heads, value_heads, key_dim, value_dim }
    }
}

impl Builder {
    pub fn gated_delta_net(
        &mut self,
        x: OperandBuffer,
        block: &GatedDeltaNet,
        sum: &mut Sum,
    ) -> Result<()> {
        let GatedDeltaNet { in_proj_qkv: [q, k, v], conv1d, a_log, dt_bias, out_norm, .. } = block;
        head_width("linear_key_head_dim", block.key_dim, 256)?;
        head_width("linear_value_head_dim", block.value_dim, 256)?;
        let linears = [q, k, v, &block.in_proj_z, &block.in_proj_b, &block.in_proj_a];
        let products = self.project_looking_back(x, &linears, conv1d.taps() - 1);
        self.recurrence(
            sum,
            &Recurrence {
                heads: [block.key_heads, block.value_heads],
                dims: [block.key_dim, block.value_dim],
                channels: products[0],
                first_channels: [0, 1, 2].map(|part| products[part].column),
                z: products[3],
                steps: products[5],
                rule: Rule::Delta { betas: products[4] },
                conv1d,
                a_log,
                dt_bias,
                out_norm,
                out_proj: &block.out_proj,
            },
        )
    }

    pub fn mamba2(&mut self, x: OperandBuffer, block: &Mamba2, sum: &mut Sum) -> Result<()> {
        let Mamba2 { conv1d, a_log, d, dt_bias, out_norm, .. } = block;
        head_width("ssm_state_size", block.state_dim, 256)?;
        head_width("mamba_head_dim", block.head_dim, 256)?;
        let linears = [&block.in_proj_ubc, &block.in_proj_z, &block.in_proj_dt];
        let products = self.project_looking_back(x, &linears, conv1d.taps() - 1);
        let b = block.heads() * block.head_dim;
        self.recurrence(
            sum,
            &Recurrence {
                heads: [block.groups, block.heads()],
                dims: [block.state_dim, block.head_dim],
                channels: products[0],
                first_channels: [b + block.groups * block.state_dim, b, 0],
                z: products[1],
                steps: products[2],
                rule: Rule::Mamba { d },
                conv1d,
                a_log,
                dt_bias,
                out_norm,
                out_proj: &block.out_proj,
            },
        )
    }

    fn recurrence(&mut self, sum: &mut Sum, it: &Recurrence) -> Result<()> {
        at_most("a convolution's kernel size", it.conv1d.taps(), 8)?;
        let ([key_heads, value_heads], is_delta) =
            (it.heads, matches!(it.rule, Rule::Delta { .. }));
        let [key_width, value_width] =
            [it.dims[0].max(64), it.dims[1].max(32)].map(usize::next_power_of_two);
        let mixing = RECURRENCE_STEP * (1 + usize::from(is_delta));
        // Mirrors `SharedStep` in recurrence.cu. Two blocks fit Hopper's multiprocessor, and one any.
        let stage =
            RECURRENCE_STEP * (self.arithmetic.bytes(2 * key_width + STATE_COLUMNS + mixing) + 8);
        let stages = ((99 << 10) / stage).min(4);
        let group_heads = if is_delta { 1 } else { value_heads / key_heads };
        let gate_lanes = (group_heads * value_width / VECTOR).next_power_of_two().min(32);
        let unit = Source::Recurrence.with(&[
            ("DELTA", is_delta.into()),
            ("KEY_DIM", key_width),
            ("VALUE_DIM", value_width),
            ("TAPS", it.conv1d.taps()),
            ("STAGES", stages),
            ("GATE_LANES", gate_lanes),
        ]);

        let rows =
            self.operands(Region::Scratch, 2 * key_heads * key_width + value_heads * value_width);
        let rates = self.buffer(Region::Scratch, 8 * value_heads);
        let convolved = Convolved { rows, rates, heads: it.heads, dims: it.dims };
        self.convolve(&unit, it, convolved);

        let prepare = self.kernels.add(
            unit.clone(),
            128,
            2 * RECURRENCE_STEP * self.arithmetic.bytes(key_width),
        );
        let recur = self.kernels.add(unit.clone(), 192, stages * stage);
        let bypass =
            if let Rule::Mamba { d } = it.rule { Some(self.stage.blob.vector(d)) } else { None };
        let mixing = self.operands(Region::Scratch, value_heads * mixing);
        let state = 4 * value_heads * value_width * key_width;
        let (carried, to_carry) =
            (self.fixed(Region::Carried, state), self.fixed(Region::Scratch, state));
        self.step(move |ops, frame| {
            let (mixed, mixing, rates) =
                (convolved.mixed(frame), frame.operands(mixing), frame.at(rates));
            let (steps, runs) = (frame.chunk.tiles(RECURRENCE_STEP), frame.chunk.tiles(usize::MAX));
            let (bypass, carried, to_carry) =
                (frame.vector(bypass), frame.at(carried), frame.at(to_carry));
            // Steps follow each other, so this is far slower than its arithmetic.
            ops.admit(Work { flops: 8 * frame.rows * state * ops.arithmetic.flops(), bytes: 0 })?;
            ops.launch(
                &prepare,
                [steps.count, key_heads],
                PrepareSteps { mixed, mixing, rates, steps: steps.at, bypass },
            )?;
            let all = Recur {
                mixed,
                mixing,
                rates,
                runs: runs.at,
                carried,
                to_carry,
                rows: frame.rows as u32,
            };
            ops.launch(&recur, [value_heads * value_width / STATE_COLUMNS, runs.count], all)?;
            if frame.chunk.is_last { Ok(()) } else { ops.stream.copy(carried, to_carry, state) }
        });

        let (kernel, out) =
            (self.kernels.on_rows(unit), self.operands(Region::Scratch, it.z.width));
        let (z, weight, eps) = (it.z, self.stage.blob.vector(&it.out_norm.weight), it.out_norm.eps);
        let blocks = (value_heads / group_heads * gate_lanes).div_ceil(ROW_THREADS);
        self.on_rows(kernel, blocks, move |frame| GateOutputs {
            out: frame.operands(out),
            mixed: convolved.mixed(frame),
            z: frame.products(z),
            weight: frame.vector(weight),
            eps,
            group_heads: group_heads as u32,
        });
        self.add_projection(sum, out, it.out_proj);
        Ok(())
    }

    fn convolve(&mut self, unit: &Unit, it: &Recurrence, out: Convolved) {
        let (kernel, &Recurrence { channels, steps, first_channels, .. }) =
            (self.kernels.on_rows(unit.clone()), it);
        let betas = if let Rule::Delta { betas } = it.rule { betas } else { steps };
        let vectors: [Option<Vector>; 4] =
            [Some(&it.conv1d.weight), it.conv1d.bias.as_ref(), Some(it.a_log), Some(it.dt_bias)]
                .map(|tensor| Some(self.stage.blob.vector(tensor?)));
        self.step(move |ops, frame| {
            let [weight, bias, a_log, dt_bias] = vectors.map(|vector| frame.vector(vector));
            let all = Convolve {
                mixed: out.mixed(frame),
                rates: frame.at(out.rates),
                channels: frame.products(channels),
                steps: frame.products(steps),
                betas: frame.products(betas),
                places: frame.places,
                weight,
                bias,
                a_log,
                dt_bias,
                rows: frame.rows as u32,
                first_channels: first_channels.map(|channel| channel as u32),
            };
            ops.launch(
                &kernel,
                [frame.rows.div_ceil(CONVOLVED_ROWS), out.rows.width.div_ceil(ROW_STEP)],
                all,
            )
        });
    }
}
