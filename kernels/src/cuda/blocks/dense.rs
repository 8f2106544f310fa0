//! The core of attention to consecutive keys.

use std::f32::consts::LOG2_E;

use super::heads::clamped;
use crate::cuda::blob::Vector;
use crate::cuda::buffer::{Frame, Operands};
use crate::cuda::builder::Builder;
use crate::cuda::driver::Address;
use crate::cuda::kernel::{Kernel, Source};
use crate::cuda::launch::{TensorMap, tensor_map};
use crate::cuda::mirror::{Array, mirrored};
use crate::cuda::ops::Ops;
use crate::cuda::pacer::Work;
use crate::cuda::tiles::Tile;
use crate::{Result, Tensor};

/// The most keys that a kernel takes at a time.
pub const MAX_KEYS: usize = 128;

mirrored! {
    struct DenseJob {
        out: Operands,
        q: Operands,
        k: Operands,
        v: Operands,
        tiles: Array<Tile>,
        sinks: Address,
        tile_count: u32,
        heads: u32,
        kv_heads: u32,
        out_dim: u32,
        first_key: i32,
        window: u32,
        scale: f32,
    }

    struct Attend for "attend" {
        job: DenseJob,
    }

    struct AttendOnHopper for "attend_on_hopper" {
        q: TensorMap,
        k: TensorMap,
        v: TensorMap,
        job: DenseJob,
    }
}

/// The widths of a head, and what its softmax is taken over.
#[derive(Clone, Copy)]
pub struct Softmax<'a> {
    pub key_dim: usize,
    pub value_dim: usize,
    pub scale: f32,
    pub sinks: Option<&'a Tensor>,
    pub window: Option<usize>,
}

/// Heads are padded to [`key_width`] in `q` and `k`, to [`value_width`] in `v`, and not in `out`.
pub struct DenseHeads {
    pub out: Operands,
    pub q: Operands,
    pub k: Operands,
    pub v: Operands,
    pub heads: usize,
    pub kv_heads: usize,
    /// The row of the cache with which `k` and `v` start.
    pub first_key: isize,
}

pub struct DenseAttention {
    kernel: Variant,
    /// How many blocks share a head's values.
    slices: usize,
    /// For each pair of a query and a key.
    flops: usize,
    sinks: Option<Vector>,
    out_dim: u32,
    window: u32,
    scale: f32,
}

enum Variant {
    Portable(Kernel<Attend>),
    /// With the keys that it takes at a time.
    Hopper(Kernel<AttendOnHopper>, usize),
}

pub fn key_width(dim: usize) -> usize {
    dim.next_multiple_of(64)
}

pub fn value_width(dim: usize) -> usize {
    dim.next_power_of_two().max(64)
}

impl Builder {
    /// Unless it is `causal`, each query sees all the keys that its tile's last one does.
    pub fn dense_attention(&mut self, softmax: Softmax, causal: bool) -> DenseAttention {
        let widths = [key_width(softmax.key_dim), value_width(softmax.value_dim)];
        let on_hopper = (causal && self.arithmetic.is_on_hopper()).then(|| self.on_hopper(widths));
        let (kernel, slice) = on_hopper.flatten().unwrap_or_else(|| self.portable(widths, causal));
        DenseAttention {
            kernel,
            slices: widths[1] / slice,
            flops: self.arithmetic.flops() * (widths[0] * widths[1] / slice + widths[1]),
            sinks: softmax.sinks.map(|sinks| self.stage.blob.vector(sinks)),
            out_dim: softmax.value_dim as u32,
            window: clamped(softmax.window.unwrap_or(usize::MAX)),
            scale: softmax.scale * LOG2_E,
        }
    }

    /// With as many keys at a time as shared memory and the registers hold, if they hold any.
    fn on_hopper(&mut self, [key_dim, value_dim]: [usize; 2]) -> Option<(Variant, usize)> {
        let (arithmetic, planes) = (self.arithmetic, self.arithmetic.planes());
        let slice = value_dim.min(256 / planes);
        let shared = |keys| arithmetic.bytes(128 * key_dim + 2 * keys * (key_dim + slice)) + 1024;
        let registers = |keys: usize| keys / 2 + planes * (slice / 2 + keys / 4);
        let fits =
            |&keys: &usize| shared(keys) < arithmetic.shared_memory() && registers(keys) <= 192;
        let keys = [MAX_KEYS, 64, 32].into_iter().find(fits)?;
        let constants =
            [("KEY_DIM", key_dim), ("VALUE_DIM", value_dim), ("SLICE", slice), ("KEYS", keys)];
        let kernel = self.kernels.add(Source::HopperAttention.with(&constants), 384, shared(keys));
        Some((Variant::Hopper(kernel, keys), slice))
    }

    fn portable(&mut self, [key_dim, value_dim]: [usize; 2], causal: bool) -> (Variant, usize) {
        let (arithmetic, slice) = (self.arithmetic, value_dim.min(256));
        let slab = [key_dim, 128].into_iter().find(|&it| it <= 256 && key_dim.is_multiple_of(it));
        let slab = slab.unwrap_or(64);
        let shared = |keys: usize| arithmetic.bytes((64 + keys) * slab + keys * slice);
        let fits = |&keys: &usize| shared(keys) <= 96 << 10 && keys * slice <= 64 * 128;
        let keys = [64, 32].into_iter().find(fits).unwrap_or(16);
        let unit = Source::Attention.with(&[
            ("KEY_DIM", key_dim),
            ("VALUE_DIM", value_dim),
            ("SLICE", slice),
            ("SLAB", slab),
            ("KEYS", keys),
            ("CAUSAL", causal.into()),
        ]);
        (Variant::Portable(self.kernels.add(unit, 128, shared(keys))), slice)
    }
}

impl DenseAttention {
    pub fn run(&self, ops: &mut Ops, frame: &Frame, of: DenseHeads) -> Result<()> {
        let DenseHeads { out, q, k, v, heads, kv_heads, first_key } = of;
        let tile_rows = if matches!(self.kernel, Variant::Hopper(..)) { 128 } else { 64 };
        let tiles = frame.chunk.tiles(tile_rows);
        let flops = tiles.count
            * tile_rows
            * heads
            * tiles.most_keys.min(self.window as usize)
            * self.flops;
        ops.in_pieces(tiles.count, Work { flops, bytes: 0 }, |ops, some| {
            let job = DenseJob {
                out,
                q,
                k,
                v,
                tiles: tiles.at.skip(some.start),
                sinks: frame.vector(self.sinks),
                tile_count: some.len() as u32,
                heads: heads as u32,
                kv_heads: kv_heads as u32,
                out_dim: self.out_dim,
                first_key: first_key as i32,
                window: self.window,
                scale: self.scale,
            };
            let items = some.len() * heads * self.slices;
            match &self.kernel {
                Variant::Portable(kernel) => ops.launch(kernel, [items, 1], Attend { job }),
                Variant::Hopper(kernel, keys) => {
                    // The maps end with the chunk: later rows are not yet written, and must read as zeros.
                    let rows = frame.chunk.keys.end.saturating_add_signed(-first_key);
                    let map = |of: Operands, rows, step| {
                        tensor_map(of.values, rows, of.pitch as usize, step)
                    };
                    let (q, k, v) =
                        (map(q, frame.rows, 128)?, map(k, rows, *keys)?, map(v, rows, *keys)?);
                    ops.launch(
                        kernel,
                        [items.min(ops.multiprocessors), 1],
                        AttendOnHopper { q, k, v, job },
                    )
                }
            }
        })
    }
}
