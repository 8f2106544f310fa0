//! Feed-forward networks, and their activations.

use super::Sum;
use super::linear::parts;
use crate::cuda::blob::{Form, Matrix};
use crate::cuda::buffer::{OperandBuffer, Operands, ProductBuffer, Products, Region, WideBuffer};
use crate::cuda::builder::{Builder, Step, whole_vectors};
use crate::cuda::driver::Address;
use crate::cuda::kernel::{ROW_STEP, Source, Unit};
use crate::cuda::launch::{TensorMap, tensor_map};
use crate::cuda::mirror::mirrored;
use crate::cuda::pacer::Work;
use crate::{Activation, Linear, Mlp, Nonlinearity, PerLayerInput, Result, Tensor};

/// These mirror products_hopper.cu.
pub const MAX_TOKENS: usize = 160;
pub const HOPPER_SHARED: usize = 4 * (256 + MAX_TOKENS) * 128 + 1024;
/// The narrowest tile of the fused kernel.
const MIN_TOKENS: usize = 96;

mirrored! {
    pub struct ActivationConstants {
        alpha: f32,
        limit: f32,
        up_offset: f32,
    }

    struct Activate for "activate" {
        out: Operands,
        gate: Products,
        up: Products,
        factors: Address,
        activation: ActivationConstants,
        width: u32,
    }

    struct MultiplyAndGate for "multiply_and_gate" {
        x: TensorMap,
        weights: TensorMap,
        out: Address,
        activation: ActivationConstants,
        rows: u32,
        inputs: u32,
        width: u32,
        tile_tokens: u32,
        pairs: u32,
    }
}

/// An activation as activation.cu has it.
#[derive(Clone, Copy)]
pub struct Function {
    index: usize,
    pub constants: ActivationConstants,
}

impl Function {
    /// By the error function, as a vision tower's merger has it.
    pub const GELU: Self = Self {
        index: 3,
        constants: ActivationConstants { alpha: 1.0, limit: f32::INFINITY, up_offset: 0.0 },
    };

    pub fn of(Activation { function, limit, up_offset }: Activation) -> Self {
        let (index, alpha) = match function {
            Nonlinearity::Swish(alpha) => (0, alpha),
            Nonlinearity::GeluTanh => (1, 1.0),
            Nonlinearity::ReluSquared => (2, 1.0),
        };
        Self { index, constants: ActivationConstants { alpha, limit, up_offset } }
    }

    /// A source that includes activation.cu.
    pub fn unit(self, source: Source, others: &[(&'static str, usize)]) -> Unit {
        let limited = self.constants.limit.is_finite() || self.constants.up_offset != 0.0;
        source.with(&[&[("FUNCTION", self.index), ("LIMITED", limited.into())], others].concat())
    }
}

pub fn gate_and_up(mlp: &Mlp) -> Vec<&Linear> {
    mlp.gate_proj.iter().chain([&mlp.up_proj]).collect()
}

impl Builder {
    pub fn mlp(&mut self, x: OperandBuffer, mlp: &Mlp, sum: &mut Sum) {
        let activated = self.mlp_activations(x, mlp);
        self.add_projection(sum, activated, &mlp.down_proj);
    }

    /// What `down_proj` takes.
    pub fn mlp_activations(&mut self, x: OperandBuffer, mlp: &Mlp) -> OperandBuffer {
        let (linears, function, first_step) =
            (gate_and_up(mlp), Function::of(mlp.activation), self.stage.steps.len());
        let projection = self.projection(&linears);
        let products = self.products(projection.matrix.outputs);
        let products = parts(self.multiply(products, x, projection), &linears);
        let out = self.activate(&products, function, None);

        let is_plain =
            matches!(projection.matrix.form, Form::Planes { .. }) && projection.bias.is_none();
        if self.arithmetic.is_on_hopper()
            && !self.arithmetic.exact
            && is_plain
            && linears.len() == 2
        {
            let apart = self.stage.steps.split_off(first_step);
            self.multiply_and_gate(out, x, projection.matrix, function, apart);
        }
        out
    }

    /// Of one projection's products, or of a gate's and its values'.
    pub fn activate(
        &mut self,
        products: &[ProductBuffer],
        function: Function,
        factors: Option<WideBuffer>,
    ) -> OperandBuffer {
        let (gate, up, width) = (products[0], products.get(1).copied(), products[0].width);
        let kernel = self.kernels.on_rows(function.unit(Source::Activate, &[]));
        let out = self.operands(Region::Scratch, width);
        self.on_rows(kernel, width.div_ceil(2 * ROW_STEP), move |frame| Activate {
            out: frame.operands(out),
            gate: frame.products(gate),
            up: up.map(|up| frame.products(up)).unwrap_or_default(),
            factors: factors.map_or(0, |factors| frame.at(factors.buffer)),
            activation: function.constants,
            width: width as u32,
        });
        out
    }

    /// Gates as it multiplies, if there are the rows to gain by that, and else takes the steps `apart`.
    fn multiply_and_gate(
        &mut self,
        out: OperandBuffer,
        x: OperandBuffer,
        matrix: Matrix,
        function: Function,
        apart: Vec<Step>,
    ) {
        let unit =
            function.unit(Source::HopperMlp, &[("MIN_TOKENS", MIN_TOKENS), ("TOKEN_STEP", 8)]);
        let kernel = self.kernels.add(unit, 384, HOPPER_SHARED);
        self.step(move |ops, frame| {
            let (rows, width, clusters) = (frame.rows, out.width, ops.multiprocessors / 2);
            if rows < 2 * MIN_TOKENS {
                return apart.iter().try_for_each(|step| step(ops, frame));
            }
            let ([weights, _], bytes) =
                (ops.planes(&matrix, frame.base)?, 2 * matrix.outputs * matrix.inputs);
            let weights = tensor_map(weights, matrix.outputs, matrix.inputs, 128)?;
            ops.in_pieces(rows, Work { flops: rows * bytes, bytes }, |ops, rows| {
                let pairs = |tile: usize| rows.len().div_ceil(2 * tile);
                let items = |tile: usize| width.div_ceil(128) * pairs(tile);
                // Each round also costs about as much as 16 more tokens would.
                let time = |tile: &usize| items(*tile).div_ceil(clusters) * (tile + 16);
                let tile =
                    (MIN_TOKENS..=MAX_TOKENS).step_by(8).min_by_key(time).unwrap_or(MAX_TOKENS);
                let [x, out] = [x, out].map(|it| frame.operands(it).skip(rows.start, 0));
                let all = MultiplyAndGate {
                    x: tensor_map(x.values, rows.len(), x.pitch as usize, tile)?,
                    weights,
                    out: out.values,
                    activation: function.constants,
                    rows: rows.len() as u32,
                    inputs: matrix.inputs as u32,
                    width: width as u32,
                    tile_tokens: tile as u32,
                    pairs: pairs(tile) as u32,
                };
                ops.launch(&kernel, [2 * items(tile).min(clusters), 1], all)
            })
        });
    }

    pub fn per_layer_input(
        &mut self,
        x: OperandBuffer,
        block: &PerLayerInput,
        embed_tokens: &Tensor,
        sum: &mut Sum,
    ) -> Result<()> {
        let width = block.gate_proj.outputs();
        whole_vectors("hidden_size_per_layer_input", width)?;
        let (embeddings, input) = (self.look_up(embed_tokens), self.look_up(&block.table));
        let (embeddings, mut projected) =
            (self.normed(embeddings, None), self.empty_sum(Region::Scratch, width));
        self.add_projection(&mut projected, embeddings, &block.embedding_proj);
        self.combine(
            input,
            projected.rows,
            Some(&block.norm),
            [block.table_scale * block.scale, block.scale],
        );
        let gates = self.project(x, &[&block.gate_proj]);
        let gated =
            self.activate(&gates, Function::of(Activation::of(block.function)), Some(input));
        self.add_projection(sum, gated, &block.out_proj);
        Ok(())
    }

    /// Each token's row of a table that stays on the host.
    pub fn look_up(&mut self, table: &Tensor) -> WideBuffer {
        let (out, table) = (self.wide(Region::Scratch, table.shape()[1]), table.clone());
        self.step(move |ops, frame| {
            ops.staging.send_rows(&ops.stream, frame.at(out.buffer), &table, frame.tokens)
        });
        out
    }
}
