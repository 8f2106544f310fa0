//! One image's way through a tower.

use std::f32::consts::LOG2_E;
use std::ffi::CStr;
use std::ops::Range;

use super::{Mlp, Norm, Step, Tower};
use crate::cuda::arena::Arena;
use crate::cuda::blob::Vector;
use crate::cuda::blocks::{ENDLESS, portable_attention};
use crate::cuda::driver::{Address, Stream};
use crate::cuda::engine::State;
use crate::cuda::launch::{Argument, Module};
use crate::cuda::ops::{Output, row_kernel};
use crate::cuda::stage::Projection;
use crate::cuda::support::VECTOR;
use crate::cuda::tiles::{self, Tile};
use crate::{Error, Patches, Result};

/// Patches pass a step in chunks of about this many.
const CHUNK_ROWS: usize = 1024;

pub struct Run<'a> {
    tower: &'a Tower,
    module: &'a Module,
    state: &'a mut State,
    patches: Patches<'a>,
    at: Buffers,
}

#[derive(Clone, Copy)]
struct Buffers {
    /// The running step's blob.
    base: Address,
    unpacked: Address,
    frequencies: Address,
    /// A row for each patch.
    hidden: Address,
    qkv: [Address; 3],
    /// A row for each patch of a chunk.
    operands: Address,
    products: Address,
}

struct Chunk {
    /// Whole squares, so that each chunk can be merged alone.
    rows: Range<usize>,
    places: Address,
    tiles: (Address, usize),
}

/// Takes all that an image needs, so that one that is too large is refused before any work.
fn lay_out(
    Tower { tower, shape, steps, .. }: &Tower,
    patches: &Patches,
    mut arena: Arena,
    stream: &Stream,
) -> Result<(Buffers, Vec<Chunk>)> {
    let (count, square) = (patches.rows * patches.columns, tower.merge_size.pow(2));
    let height = CHUNK_ROWS.next_multiple_of(square).min(count);
    let inner = tower.layers.iter().map(|layer| layer.fc1.weight.shape()[0]);
    let merged = tower.merger.fc2.weight.shape()[0].div_ceil(square);
    let widest = inner.fold(merged.max(tower.patch_values()).max(3 * shape.hidden), usize::max);
    let [operands, products] = arena.take_each(height, [4 * widest.next_multiple_of(VECTOR); 2])?;

    let frequencies = [0, 1]
        .into_iter()
        .flat_map(|axis| tower.inv_freq.iter().flat_map(move |radians| [radians.to_bits(), axis]));
    let buffers = Buffers {
        base: arena.take(steps.iter().map(|(blob, _)| blob.len()).fold(0, usize::max))?,
        unpacked: arena.take(steps.iter().map(|(blob, _)| blob.unpacked).fold(0, usize::max))?,
        hidden: arena.take(count * 4 * shape.hidden)?,
        qkv: arena.take_each(count, [shape.bytes(tower.heads * shape.padded_dim()); 3])?,
        frequencies: arena.put(stream, frequencies)?,
        operands,
        products,
    };
    let chunk = |start: usize| {
        let rows = start..count.min(start + height);
        let places = rows.clone().map(|index| patches.place(index, tower.merge_size));
        let places = places.flat_map(|[row, column]| [row as u32, column as u32, 0]);
        let tiles = tiles::seeing_all(rows.len(), count, 64);
        Ok(Chunk {
            rows,
            places: arena.put(stream, places)?,
            tiles: (arena.put(stream, tiles.iter().flat_map(Tile::words))?, tiles.len()),
        })
    };
    Ok((buffers, (0..count).step_by(height).map(chunk).collect::<Result<_>>()?))
}

impl<'a> Run<'a> {
    /// Returns what each merger makes.
    pub fn all_steps(
        tower: &'a Tower,
        module: &'a Module,
        state: &'a mut State,
        patches: Patches<'a>,
    ) -> Result<Vec<Vec<f32>>> {
        let Patches { rows, columns, .. } = patches;
        let (at, chunks) = lay_out(tower, &patches, state.arena(), &state.ops.stream).map_err(
            |error| match error {
                Error::Invalid(_) => Error::Unsupported(format!(
                    "a vision tower on {rows}×{columns} patches within the GPU memory budget"
                )),
                other => other,
            },
        )?;
        state.ops.unpacked = at.unpacked;

        let (mut run, mut merged) = (Self { tower, module, state, patches, at }, Vec::new());
        for (blob, step) in &tower.steps {
            run.state.weights.send_blob(&run.state.ops.stream, at.base, blob)?;
            let mut each = chunks.iter();
            match step {
                Step::Embed { projection, positions } => {
                    each.try_for_each(|chunk| run.embed(chunk, projection, *positions))?;
                }
                Step::Attention { norm, qkv, out } => {
                    each.clone().try_for_each(|chunk| run.split_heads(chunk, norm, qkv))?;
                    each.try_for_each(|chunk| run.attend(chunk, out))?;
                }
                Step::Mlp(mlp) => each.try_for_each(|chunk| run.mlp(chunk, mlp))?,
                Step::Merge(mlp) => {
                    let parts = each.map(|chunk| run.merge(chunk, mlp));
                    merged.push(parts.collect::<Result<Vec<_>>>()?.concat());
                }
            }
        }
        Ok(merged)
    }

    fn embed(&mut self, chunk: &Chunk, projection: &Projection, positions: Vector) -> Result<()> {
        let (Buffers { base, operands, products, .. }, tower) = (self.at, &self.tower.tower);
        let (hidden, count, width) = (self.hidden(chunk), chunk.rows.len(), tower.patch_values());
        let values = &self.patches.values[chunk.rows.start * width..chunk.rows.end * width];
        self.state.weights.send_values(&self.state.ops.stream, products, values)?;
        let Patches { rows, columns, .. } = self.patches;
        let [width, padded, side, rows, columns] =
            [width, projection.matrix.inputs, tower.side(), rows, columns].map(|n| n as u32);
        let (table, places) = (positions.at(base), chunk.places);
        // SAFETY: these are the parameters of the two kernels in tower.cu.
        unsafe {
            self.on_rows(c"pad_patches", count, [&operands, &products, &width, &padded])?;
            self.on_rows(
                c"embed_places",
                count,
                [&hidden, &table, &places, &side, &rows, &columns],
            )?;
        }
        self.project(Output::Residual, hidden, count, projection)
    }

    fn split_heads(&mut self, chunk: &Chunk, norm: &Norm, qkv: &Projection) -> Result<()> {
        let (Buffers { base, frequencies, products, .. }, rows) = (self.at, chunk.rows.len());
        self.layer_norm(chunk, norm, qkv.matrix.inputs)?;
        self.multiply(Output::Products(products), rows, qkv)?;
        let [q, k, v] = self.heads(chunk);
        let (bias, heads, places) = (qkv.bias(base), self.tower.tower.heads as u32, chunk.places);
        let (no_norm, eps, factor, no): (Address, f32, f32, u32) = (0, 0.0, 1.0, 0);
        // SAFETY: these are the parameters of `split_heads` in rope.cu.
        unsafe {
            self.on_rows(
                c"split_heads",
                rows,
                [
                    &q,
                    &k,
                    &v,
                    &products,
                    &bias,
                    &no_norm,
                    &eps,
                    &no_norm,
                    &eps,
                    &places,
                    &frequencies,
                    &factor,
                    &heads,
                    &heads,
                    &no,
                    &no,
                ],
            )
        }
    }

    fn attend(&mut self, chunk: &Chunk, out: &Projection) -> Result<()> {
        let (Buffers { qkv: [_, k, v], operands, .. }, [q, ..]) = (self.at, self.heads(chunk));
        let (shape, (tiles, tile_count)) = (&self.tower.shape, chunk.tiles);
        let grid = [tile_count * self.tower.tower.heads, 1];
        let (heads, window) = (self.tower.tower.heads as u32, ENDLESS as u32);
        let scale = LOG2_E / (shape.head_dim as f32).sqrt();
        // SAFETY: these are the parameters of `attention` in attention.cu.
        unsafe {
            self.module.launch(
                &self.state.ops.stream,
                portable_attention(shape),
                grid,
                [&operands, &q, &k, &v, &tiles, &heads, &heads, &window, &scale],
            )?;
        }
        self.project(Output::Residual, self.hidden(chunk), chunk.rows.len(), out)
    }

    fn mlp(&mut self, chunk: &Chunk, mlp: &Mlp) -> Result<()> {
        let rows = self.activate(chunk, mlp, true)?;
        self.project(Output::Residual, self.hidden(chunk), rows, &mlp.fc2)
    }

    fn merge(&mut self, chunk: &Chunk, mlp: &Mlp) -> Result<Vec<f32>> {
        let (rows, out) = (self.activate(chunk, mlp, false)?, self.at.products);
        self.project(Output::Logits, out, rows, &mlp.fc2)?;
        let words = self.state.ops.stream.download(out, rows * mlp.fc2.matrix.outputs)?;
        Ok(words.into_iter().map(f32::from_bits).collect())
    }

    /// Leaves what `fc2` takes in `operands`, and returns its number of rows.
    fn activate(&mut self, chunk: &Chunk, mlp: &Mlp, by_tanh: bool) -> Result<usize> {
        let Buffers { base, operands, products, .. } = self.at;
        let inputs = mlp.fc1.as_ref().unwrap_or(&mlp.fc2).matrix.inputs;
        let rows = chunk.rows.len() * self.tower.shape.hidden / inputs;
        self.layer_norm(chunk, &mlp.norm, inputs)?;
        if let Some(fc1) = &mlp.fc1 {
            self.multiply(Output::Products(products), rows, fc1)?;
            let (bias, width, by_tanh) =
                (fc1.bias(base), fc1.matrix.outputs as u32, u32::from(by_tanh));
            // SAFETY: these are the parameters of `gelu` in tower.cu.
            unsafe {
                self.on_rows(c"gelu", rows, [&operands, &products, &bias, &width, &by_tanh])?
            };
        }
        Ok(rows)
    }

    /// Writes `operands`, in rows of `inputs`.
    fn layer_norm(&self, chunk: &Chunk, norm: &Norm, inputs: usize) -> Result<()> {
        let (Buffers { base, operands, .. }, hidden) = (self.at, self.hidden(chunk));
        let rows = chunk.rows.len() * self.tower.shape.hidden / norm.width;
        let (weight, bias) = (norm.weight.at(base), norm.bias.at(base));
        let (width, joined) = (norm.width as u32, (inputs / norm.width) as u32);
        // SAFETY: these are the parameters of `layer_norm` in tower.cu.
        unsafe {
            self.on_rows(
                c"layer_norm",
                rows,
                [&operands, &hidden, &weight, &bias, &norm.eps, &width, &joined],
            )
        }
    }

    /// Multiplies `operands`, and leaves the bias out.
    fn multiply(&mut self, out: Output, rows: usize, by: &Projection) -> Result<()> {
        let ops = &mut self.state.ops;
        ops.multiply(out, ops.operand(self.at.operands), rows, &by.matrix, self.at.base)
    }

    /// The same with the bias, for a `kind` of output that is fp32.
    fn project(
        &mut self,
        kind: fn(Address) -> Output,
        out: Address,
        rows: usize,
        by: &Projection,
    ) -> Result<()> {
        self.multiply(kind(out), rows, by)?;
        let width = by.matrix.outputs as u32;
        match by.bias(self.at.base) {
            0 => Ok(()),
            // SAFETY: these are the parameters of `add_bias` in tower.cu.
            bias => unsafe { self.on_rows(c"add_bias", rows, [&out, &bias, &width]) },
        }
    }

    fn hidden(&self, chunk: &Chunk) -> Address {
        self.at.hidden + (chunk.rows.start * 4 * self.tower.shape.hidden) as Address
    }

    /// A chunk's queries, keys and values.
    fn heads(&self, chunk: &Chunk) -> [Address; 3] {
        let Tower { tower, shape, .. } = self.tower;
        let skipped = chunk.rows.start * shape.bytes(tower.heads * shape.padded_dim());
        self.at.qkv.map(|start| start + skipped as Address)
    }

    /// # Safety
    /// The arguments must match the kernel's parameters in number and type.
    unsafe fn on_rows<const N: usize>(
        &self,
        name: &'static CStr,
        rows: usize,
        arguments: [&dyn Argument; N],
    ) -> Result<()> {
        // SAFETY: the caller's.
        unsafe {
            self.module.launch(&self.state.ops.stream, row_kernel(name), [rows, 1], arguments)
        }
    }
}
