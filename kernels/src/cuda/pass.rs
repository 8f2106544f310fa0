//! One batch's way through the blocks.
//!
//! The whole batch passes a block before any of it meets the next, so that streamed weights are
//! copied once. Within a block it goes in chunks of rows, so that only the residual stream and one
//! layer's keys and values grow with its length.

use std::ops::Range;

use super::arena::Arena;
use super::driver::Address;
use super::ops::{Heads, Ops, Output, Rotation};
use super::stage::{AttentionWeights, MlpWeights};
use super::tiles::{self, Tile};
use crate::{Batch, Result, Rope};

struct Chunk {
    rows: Range<usize>,
    /// Its part of the batch's tiles.
    tiles: Range<usize>,
}

pub struct Pass {
    /// The residual stream, in fp32.
    pub hidden: Address,
    /// For each block to use as it likes.
    pub scratch: Arena,
    rotation: Rotation,
    tiles: Address,
    chunks: Vec<Chunk>,
    tokens: usize,
    max_rows: usize,
}

impl Pass {
    pub fn new(
        ops: &Ops,
        mut arena: Arena,
        batch: &Batch,
        rope: &Rope,
        max_rows: usize,
    ) -> Result<Self> {
        let mut tokens = 0;
        let mut sequences = Vec::new();
        for sequence in &batch.sequences {
            sequences.push(tokens..tokens + sequence.tokens.len());
            tokens += sequence.tokens.len();
        }
        let (mut all_tiles, mut chunks) = (Vec::new(), Vec::new());
        for rows in tiles::chunks(0..tokens, max_rows) {
            let first = all_tiles.len();
            all_tiles.extend(tiles::tiles(&sequences, &rows, ops.tile_rows()));
            chunks.push(Chunk { rows, tiles: first..all_tiles.len() });
        }
        let inv_freq = rope.inv_freq.iter().take(ops.shape.rotary_pairs);
        let rotation = Rotation {
            positions: arena
                .put(&ops.stream, sequences.iter().flat_map(|rows| 0..rows.len() as u32))?,
            inv_freq: arena.put(&ops.stream, inv_freq.map(|frequency| frequency.to_bits()))?,
            attention_factor: rope.attention_factor,
        };
        let tiles = arena.put(&ops.stream, all_tiles.iter().flat_map(Tile::words))?;
        let hidden = arena.take(tokens * 4 * ops.shape.hidden)?;
        Ok(Self { hidden, scratch: arena, rotation, tiles, chunks, tokens, max_rows })
    }

    fn row(&self, ops: &Ops, row: usize) -> Address {
        self.hidden + (row * 4 * ops.shape.hidden) as Address
    }

    pub fn attention(&self, ops: &mut Ops, block: &AttentionWeights, base: Address) -> Result<()> {
        let (shape, mut arena) = (ops.shape, self.scratch);
        let mut take = |rows: usize, width: usize| arena.take(rows * shape.bytes(width));
        let most = self.chunks[0].rows.len();
        let normed = take(most, shape.hidden)?;
        let qkv = take(most, block.qkv.matrix.outputs)?;
        let q = take(most, block.heads * shape.padded_dim())?;
        let k = take(self.tokens, block.kv_heads * shape.padded_dim())?;
        let v = take(self.tokens, block.kv_heads * shape.padded_dim())?;
        // The joint product is spent by the time attention writes.
        let attended = qkv;

        for Chunk { rows, tiles } in &self.chunks {
            let (hidden, first_row, rows) = (self.row(ops, rows.start), rows.start, rows.len());
            let heads = Heads { q, k, v, first_row, rows };
            ops.rms_norm(normed, hidden, 0, rows, block.norm, base)?;
            ops.multiply(Output::Products(qkv), normed, rows, &block.qkv.matrix, base)?;
            ops.split_heads(&heads, qkv, self.rotation, block, base)?;
            ops.attend(
                attended,
                &heads,
                self.tiles + 16 * tiles.start as Address,
                tiles.len(),
                block,
            )?;
            ops.add_projection(hidden, attended, rows, &block.out, base)?;
        }
        Ok(())
    }

    pub fn mlp(
        &self,
        ops: &mut Ops,
        rows: Range<usize>,
        block: &MlpWeights,
        base: Address,
    ) -> Result<()> {
        for chunk in tiles::chunks(rows, self.max_rows) {
            let (hidden, rows, shape) = (self.row(ops, chunk.start), chunk.len(), ops.shape);
            let mut arena = self.scratch;
            let normed = arena.take(rows * shape.bytes(shape.hidden))?;
            let gate_up = arena.take(rows * shape.bytes(block.gate_up.matrix.outputs))?;
            let gated = arena.take(rows * shape.bytes(block.down.matrix.inputs))?;

            ops.rms_norm(normed, hidden, 0, rows, block.norm, base)?;
            ops.multiply(Output::Products(gate_up), normed, rows, &block.gate_up.matrix, base)?;
            ops.silu_gate(gated, gate_up, rows, &block.gate_up, base)?;
            ops.add_projection(hidden, gated, rows, &block.down, base)?;
        }
        Ok(())
    }
}
