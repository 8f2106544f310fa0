//! Causal self-attention.

use std::f32::consts::LOG2_E;

use super::{Mixer, WorkingMemory};
use crate::cuda::driver::Address;
use crate::cuda::launch::{Kernel, tensor_map};
use crate::cuda::ops::{Ops, Output, ROW_STEP, row_kernel};
use crate::cuda::pass::{Chunk, Pass};
use crate::cuda::stage::{Builder, Norm, Projection, Stage, Work};
use crate::cuda::support::Shape;
use crate::{Attention, HeadStep, Result, RmsNorm};

/// Stands for "no window" in the kernels.
pub const ENDLESS: usize = 1 << 30;

struct Weights {
    norm: Norm,
    qkv: Projection,
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    out: Projection,
    heads: usize,
    kv_heads: usize,
    window: usize,
    scale: f32,
    gated: bool,
    norm_after_rope: bool,
}

/// Attention's operands: a chunk's queries, and the whole batch's keys and values.
struct Heads {
    q: Address,
    k: Address,
    v: Address,
}

pub fn stage(mut builder: Builder, norm: &RmsNorm, block: &Attention) -> Stage {
    let inputs = [&block.q.proj, &block.k.proj, &block.v.proj].into_iter().chain(&block.gate_proj);
    let (norm, qkv) = (builder.norm(norm), builder.joined(&inputs.collect::<Vec<_>>()));
    let [q_norm, k_norm] = [&block.q, &block.k].map(|heads| {
        heads.steps.iter().find_map(|step| match step {
            HeadStep::Norm(norm) => Some(builder.norm(norm)),
            _ => None,
        })
    });
    let weights = Weights {
        norm,
        qkv,
        q_norm,
        k_norm,
        out: builder.joined(&[&block.o_proj]),
        heads: block.q.count(),
        kv_heads: block.k.count(),
        window: block.sliding_window.map_or(ENDLESS, |window| window.min(ENDLESS)),
        scale: block.scale,
        gated: block.gate_proj.is_some(),
        norm_after_rope: matches!(block.q.steps[0], HeadStep::Rope(_)),
    };
    builder.finish(Work::Mixer(Box::new(weights)))
}

/// The kernel in attention.cu.
pub fn portable_attention(shape: &Shape) -> Kernel {
    let keys = if shape.padded_dim() <= 128 { 64 } else { 32 / shape.planes() };
    let shared = (64 + 2 * keys) * shape.bytes(shape.padded_dim());
    Kernel { name: c"attention", threads: 128, shared }
}

impl Mixer for Weights {
    fn working_memory(&self, shape: &Shape) -> WorkingMemory {
        WorkingMemory {
            fixed: 0,
            per_token: 2 * shape.bytes(self.kv_heads * shape.padded_dim()),
            per_row: self.row_bytes(shape).iter().sum(),
        }
    }

    fn run(&self, ops: &mut Ops, pass: &Pass, base: Address) -> Result<()> {
        let mut arena = pass.scratch;
        let [normed, qkv, q, attended] =
            arena.take_each(pass.largest_chunk(), self.row_bytes(&ops.shape))?;
        let [k, v] =
            arena.take_each(pass.tokens, [self.working_memory(&ops.shape).per_token / 2; 2])?;
        let heads = Heads { q, k, v };

        for chunk in &pass.chunks {
            let (hidden, rows) = (pass.hidden(chunk.rows.start), chunk.rows.len());
            let normed = ops.operand(normed);
            ops.rms_norm(normed, hidden, 0, rows, self.norm, base)?;
            ops.multiply(Output::Products(qkv), normed, rows, &self.qkv.matrix, base)?;
            self.split_heads(ops, pass, chunk, &heads, qkv, base)?;
            self.attend(ops, chunk, attended, &heads)?;
            if self.gated {
                self.gate(ops, rows, attended, qkv, base)?;
            }
            ops.add_projection(hidden, attended, rows, &self.out, base)?;
        }
        Ok(())
    }
}

impl Weights {
    fn row_bytes(&self, shape: &Shape) -> [usize; 4] {
        let widths = [
            shape.hidden,
            self.qkv.matrix.outputs,
            self.heads * shape.padded_dim(),
            self.out.matrix.inputs,
        ];
        widths.map(|width| shape.bytes(width))
    }

    fn split_heads(
        &self,
        ops: &Ops,
        pass: &Pass,
        chunk: &Chunk,
        to: &Heads,
        qkv: Address,
        base: Address,
    ) -> Result<()> {
        let skipped = (chunk.rows.start * self.working_memory(&ops.shape).per_token / 2) as Address;
        let (k, v, bias) = (to.k + skipped, to.v + skipped, self.qkv.bias(base));
        let norm =
            |norm: Option<Norm>| norm.map_or((0, 0.0), |norm| (norm.weight.at(base), norm.eps));
        let ((q_norm, q_eps), (k_norm, k_eps)) = (norm(self.q_norm), norm(self.k_norm));
        let (heads, kv_heads) = (self.heads as u32, self.kv_heads as u32);
        let (gated, late_norm) = (u32::from(self.gated), u32::from(self.norm_after_rope));
        // SAFETY: these are the parameters of `split_heads` in rope.cu.
        unsafe {
            ops.launch(
                row_kernel(c"split_heads"),
                [chunk.rows.len(), 1],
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
                    &chunk.places,
                    &pass.frequencies,
                    &pass.attention_factor,
                    &heads,
                    &kv_heads,
                    &gated,
                    &late_norm,
                ],
            )
        }
    }

    fn attend(&self, ops: &Ops, chunk: &Chunk, out: Address, from: &Heads) -> Result<()> {
        let (heads, kv_heads) = (self.heads as u32, self.kv_heads as u32);
        let (window, scale) = (self.window as u32, self.scale * LOG2_E);
        let (Heads { q, k, v }, (tiles, tile_count), shape) = (from, chunk.tiles, ops.shape);
        let items = tile_count * self.heads;
        if !ops.hopper_attention {
            let kernel = portable_attention(&shape);
            // SAFETY: these are the parameters of `attention` in attention.cu.
            return unsafe {
                ops.launch(
                    kernel,
                    [items, 1],
                    [&out, q, k, v, &tiles, &heads, &kv_heads, &window, &scale],
                )
            };
        }
        // The maps end with the chunk: later rows are not yet written, and must read as zeros.
        let q = tensor_map(*q, chunk.rows.len(), self.heads * 128, 128)?;
        let k = tensor_map(*k, chunk.rows.end, self.kv_heads * 128, 128)?;
        let v = tensor_map(*v, chunk.rows.end, self.kv_heads * 128, 128)?;
        // SAFETY: these are the parameters of `attention` in attention_hopper.cu.
        unsafe {
            ops.launch(
                Kernel { name: c"attention", threads: 384, shared: 5 * 128 * 256 + 1024 },
                [items.min(ops.multiprocessors), 1],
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

    fn gate(
        &self,
        ops: &Ops,
        rows: usize,
        attended: Address,
        qkv: Address,
        base: Address,
    ) -> Result<()> {
        let grid = [rows, self.out.matrix.inputs.div_ceil(ROW_STEP)];
        let (bias, heads, kv_heads) =
            (self.qkv.bias(base), self.heads as u32, self.kv_heads as u32);
        // SAFETY: these are the parameters of `gate_heads` in rope.cu.
        unsafe {
            ops.launch(row_kernel(c"gate_heads"), grid, [&attended, &qkv, &bias, &heads, &kv_heads])
        }
    }
}
