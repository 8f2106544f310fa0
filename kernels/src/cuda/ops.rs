//! The operations that a pass is made of. Each queues its kernels and returns.
//!
//! Addresses are only ever followed on the GPU, where a wrong one is an error and not undefined
//! behaviour. `base` is always the address of the running stage's image.

use std::f32::consts::LOG2_E;
use std::sync::Arc;

use super::Cuda;
use super::blas::{Blas, Product};
use super::driver::{Address, Context, Stream};
use super::head::Summaries;
use super::image::{Matrix, Vector};
use super::launch::{Kernel, Module, tensor_map};
use super::stage::{AttentionWeights, Norm, Projection};
use super::support::{Shape, VECTOR};
use crate::Result;

const ROW_THREADS: u32 = 128;

/// Where a product goes.
#[derive(Clone, Copy)]
pub enum Output {
    /// Activations, in the precision's type.
    Products(Address),
    /// Added to the residual stream.
    Residual(Address),
    /// fp32, with rows padded to a multiple of [`VECTOR`].
    Logits(Address),
}

/// Attention's operands, for one chunk.
pub struct Heads {
    /// The chunk's.
    pub q: Address,
    /// The whole batch's.
    pub k: Address,
    pub v: Address,
    /// Where in the batch the chunk starts.
    pub first_row: usize,
    pub rows: usize,
}

/// RoPE's inputs, for the whole batch.
#[derive(Clone, Copy)]
pub struct Rotation {
    pub positions: Address,
    pub inv_freq: Address,
    pub attention_factor: f32,
}

pub struct Ops {
    pub shape: Shape,
    pub stream: Stream,
    blas: Blas,
    hopper: bool,
    multiprocessors: usize,
    embed: Kernel,
    add_bias: Kernel,
    rms_norm: Kernel,
    silu_gate: Kernel,
    split_heads: Kernel,
    attention: Kernel,
    fold_logits: Kernel,
    _module: Module,
}

fn or_null(vector: Option<Vector>, base: Address) -> Address {
    vector.map_or(0, |vector| vector.at(base))
}

impl Ops {
    pub fn new(cuda: &Cuda, context: &Arc<Context>, shape: Shape, image: &[u8]) -> Result<Self> {
        let module = Module::load(context, image, cuda.target.overlaps_launches())?;
        let hopper = cuda.target.has_hopper_attention(&shape);
        let attention = if hopper {
            module.kernel(c"attention", 384, 5 * 128 * 256 + 1024)?
        } else {
            let keys = if shape.padded_dim() <= 128 { 64 } else { 32 / shape.planes() };
            module.kernel(c"attention", 128, (64 + 2 * keys) * shape.bytes(shape.padded_dim()))?
        };
        Ok(Self {
            shape,
            stream: Stream::new(context)?,
            blas: Blas::new(cuda.cublas.clone(), context)?,
            hopper,
            multiprocessors: cuda.gpu.multiprocessors as usize,
            embed: module.kernel(c"embed", ROW_THREADS, 0)?,
            add_bias: module.kernel(c"add_bias", ROW_THREADS, 0)?,
            rms_norm: module.kernel(c"rms_norm", ROW_THREADS, 0)?,
            silu_gate: module.kernel(c"silu_gate", ROW_THREADS, 0)?,
            split_heads: module.kernel(c"split_heads", ROW_THREADS, 0)?,
            attention,
            fold_logits: module.kernel(c"fold_logits", 1024, 0)?,
            _module: module,
        })
    }

    /// The most queries in one of attention's tiles.
    pub fn tile_rows(&self) -> usize {
        if self.hopper { 128 } else { 64 }
    }

    pub fn embed(
        &self,
        hidden: Address,
        tokens: Address,
        rows: usize,
        table: &Matrix,
        base: Address,
    ) -> Result<()> {
        let (high, low) = (table.high(base), table.low(base).unwrap_or(0));
        // SAFETY: these are the parameters of `embed` in rows.cu.
        unsafe { self.embed.launch(&self.stream, [rows, 1], [&hidden, &tokens, &high, &low]) }
    }

    /// Reads the rows that `picks` lists, or if that is null, consecutive ones.
    pub fn rms_norm(
        &self,
        out: Address,
        hidden: Address,
        picks: Address,
        rows: usize,
        norm: Norm,
        base: Address,
    ) -> Result<()> {
        let weight = norm.weight.at(base);
        // SAFETY: these are the parameters of `rms_norm` in rows.cu.
        unsafe {
            self.rms_norm.launch(
                &self.stream,
                [rows, 1],
                [&out, &hidden, &picks, &weight, &norm.eps],
            )
        }
    }

    /// `x · matrixᵀ`, as a sum over the planes of both, smallest terms first. Low times low is
    /// below fp32's own rounding, and left out.
    pub fn multiply(
        &mut self,
        out: Output,
        x: Address,
        rows: usize,
        matrix: &Matrix,
        base: Address,
    ) -> Result<()> {
        let (out, wide, accumulate) = match out {
            Output::Products(out) => (out, self.shape.exact, false),
            Output::Residual(out) => (out, true, true),
            Output::Logits(out) => (out, true, false),
        };
        let Matrix { inputs, outputs, .. } = *matrix;
        let (x_pitch, out_pitch) = (self.shape.planes() * inputs, outputs.next_multiple_of(VECTOR));
        let mut product = Product { rows, inputs, outputs, x_pitch, out_pitch, wide, accumulate };
        let terms = [
            matrix.low(base).map(|low| (x, low)),
            self.shape.exact.then(|| (x + 2 * inputs as Address, matrix.high(base))),
            Some((x, matrix.high(base))),
        ];
        for (x, weight) in terms.into_iter().flatten() {
            self.blas.multiply(&self.stream, product, out, x, weight)?;
            product.accumulate = true;
        }
        Ok(())
    }

    /// `hidden += projection(x)`.
    pub fn add_projection(
        &mut self,
        hidden: Address,
        x: Address,
        rows: usize,
        projection: &Projection,
        base: Address,
    ) -> Result<()> {
        self.multiply(Output::Residual(hidden), x, rows, &projection.matrix, base)?;
        let Some(bias) = projection.bias else { return Ok(()) };
        // SAFETY: these are the parameters of `add_bias` in rows.cu.
        unsafe { self.add_bias.launch(&self.stream, [rows, 1], [&hidden, &bias.at(base)]) }
    }

    pub fn silu_gate(
        &self,
        out: Address,
        products: Address,
        rows: usize,
        gate_up: &Projection,
        base: Address,
    ) -> Result<()> {
        let (bias, width) = (or_null(gate_up.bias, base), gate_up.matrix.outputs / 2);
        let grid = [rows, width.div_ceil(2 * VECTOR * ROW_THREADS as usize)];
        // SAFETY: these are the parameters of `silu_gate` in rows.cu.
        unsafe {
            self.silu_gate.launch(&self.stream, grid, [&out, &products, &bias, &(width as u32)])
        }
    }

    pub fn split_heads(
        &self,
        to: &Heads,
        qkv: Address,
        rotation: Rotation,
        block: &AttentionWeights,
        base: Address,
    ) -> Result<()> {
        let skipped =
            (to.first_row * self.shape.bytes(block.kv_heads * self.shape.padded_dim())) as Address;
        let (k, v, bias) = (to.k + skipped, to.v + skipped, or_null(block.qkv.bias, base));
        let norm =
            |norm: Option<Norm>| norm.map_or((0, 0.0), |norm| (norm.weight.at(base), norm.eps));
        let ((q_norm, q_eps), (k_norm, k_eps)) = (norm(block.q_norm), norm(block.k_norm));
        let Rotation { positions, inv_freq, attention_factor } = rotation;
        let positions = positions + 4 * to.first_row as Address;
        let (heads, kv_heads) = (block.heads as u32, block.kv_heads as u32);
        // SAFETY: these are the parameters of `split_heads` in rope.cu.
        unsafe {
            self.split_heads.launch(
                &self.stream,
                [to.rows, 1],
                [
                    &to.q,
                    &k,
                    &v,
                    &qkv,
                    &bias,
                    &q_norm,
                    &q_eps,
                    &k_norm,
                    &k_eps,
                    &positions,
                    &inv_freq,
                    &attention_factor,
                    &heads,
                    &kv_heads,
                ],
            )
        }
    }

    pub fn attend(
        &self,
        out: Address,
        from: &Heads,
        tiles: Address,
        tile_count: usize,
        block: &AttentionWeights,
    ) -> Result<()> {
        let (heads, kv_heads) = (block.heads as u32, block.kv_heads as u32);
        let (window, scale) = (block.window as u32, block.scale * LOG2_E);
        let (Heads { q, k, v, .. }, items) = (from, tile_count * block.heads);
        if !self.hopper {
            // SAFETY: these are the parameters of `attention` in attention.cu.
            return unsafe {
                self.attention.launch(
                    &self.stream,
                    [items, 1],
                    [&out, q, k, v, &tiles, &heads, &kv_heads, &window, &scale],
                )
            };
        }
        // The maps end with the chunk: later rows are not yet written, and must read as zeros.
        let q = tensor_map(*q, from.rows, block.heads * 128, 128)?;
        let k = tensor_map(*k, from.first_row + from.rows, block.kv_heads * 128, 128)?;
        let v = tensor_map(*v, from.first_row + from.rows, block.kv_heads * 128, 128)?;
        // SAFETY: these are the parameters of `attention` in attention_hopper.cu.
        unsafe {
            self.attention.launch(
                &self.stream,
                [items.min(self.multiprocessors), 1],
                [
                    &out,
                    &q,
                    &k,
                    &v,
                    &tiles,
                    &(tile_count as u32),
                    &heads,
                    &kv_heads,
                    &window,
                    &scale,
                ],
            )
        }
    }

    pub fn fold_logits(
        &self,
        into: &Summaries,
        logits: Address,
        rows: usize,
        columns: usize,
        first_id: usize,
    ) -> Result<()> {
        let Summaries { sums, best, chosen_logits, queries, chosen_ids, top } = into;
        let [pitch, columns, first_id, top] =
            [columns.next_multiple_of(VECTOR), columns, first_id, *top].map(|n| n as u32);
        // SAFETY: these are the parameters of `fold_logits` in head.cu.
        unsafe {
            self.fold_logits.launch(
                &self.stream,
                [rows, 1],
                [
                    sums,
                    best,
                    chosen_logits,
                    &logits,
                    &pitch,
                    &columns,
                    &first_id,
                    queries,
                    chosen_ids,
                    &top,
                ],
            )
        }
    }
}
