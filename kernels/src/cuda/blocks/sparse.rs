//! The core of attention in which each token has a list of keys of its own.

use std::f32::consts::LOG2_E;

use super::heads::clamped;
use super::indexer::Lists;
use super::{Softmax, key_width, value_width};
use crate::Result;
use crate::cuda::buffer::{OperandBuffer, Operands, Region};
use crate::cuda::builder::{Builder, require};
use crate::cuda::driver::Address;
use crate::cuda::kernel::{Kernel, Source};
use crate::cuda::mirror::{Array, mirrored};
use crate::cuda::pacer::Work;
use crate::cuda::pass::Place;

/// The size of `Handover` in sparse_hopper.cu.
const HANDOVER_BYTES: usize = 9 << 10;

mirrored! {
    struct AttendSparsely for "attend_sparsely" {
        out: Operands,
        q: Operands,
        recent: Operands,
        keys: Operands,
        values: Operands,
        places: Array<Place>,
        lists: Address,
        sinks: Address,
        rows: u32,
        heads: u32,
        kv_heads: u32,
        out_dim: u32,
        window: u32,
        rate: u32,
        block: u32,
        top_k: u32,
        scale: f32,
    }

    struct AttendSparselyOnHopper for "attend_sparsely_on_hopper" {
        job: AttendSparsely,
    }
}

enum Variant {
    Portable(Kernel<AttendSparsely>),
    Hopper(Kernel<AttendSparselyOnHopper>),
}

/// The caches that a token looks into. Unless there are `values`, a key's first columns are its value.
#[derive(Clone, Copy, Default)]
pub struct Entries {
    /// A key for each token. Those in the softmax's window are seen.
    pub recent: Option<OperandBuffer>,
    /// A key for each run of so many tokens. Those that are complete are seen, if they are in `lists`.
    pub keys: Option<(OperandBuffer, usize)>,
    pub values: Option<OperandBuffer>,
    pub lists: Option<Lists>,
}

impl Builder {
    pub fn sparse_attention(
        &mut self,
        q: OperandBuffer,
        [heads, kv_heads]: [usize; 2],
        entries: Entries,
        softmax: Softmax,
    ) -> Result<OperandBuffer> {
        let Entries { recent, keys, values, lists } = entries;
        let widths = [key_width(softmax.key_dim), value_width(softmax.value_dim)];
        let (kernel, at_once) =
            match values.is_none().then(|| self.sparse_on_hopper(widths)).flatten() {
                Some(kernel) => (Variant::Hopper(kernel), 64),
                None => self.sparse_kernel(widths, heads / kv_heads, values.is_some())?,
            };
        let out = self.operands(Region::Scratch, heads * softmax.value_dim);
        let sinks = softmax.sinks.map(|sinks| self.stage.blob.vector(sinks));
        let (window, rate) = (softmax.window.unwrap_or(0), keys.map_or(usize::MAX, |keys| keys.1));
        let (block, top_k) = lists.map_or((1, usize::MAX), |lists| (lists.block, lists.top_k));
        let (out_dim, scale) = (softmax.value_dim as u32, softmax.scale * LOG2_E);
        let blocks = kv_heads * (heads / kv_heads).div_ceil(at_once);
        // It reaches about half the speed of a plain product.
        let pair = 2 * self.arithmetic.flops() * blocks * at_once * (widths[0] + widths[1]);

        self.step(move |ops, frame| {
            let cache = |it: Option<_>| it.map(|it| frame.all_operands(it)).unwrap_or_default();
            let tokens = frame.chunk.tiles(64).most_keys;
            let seen = window.min(tokens) + (tokens / rate).min(top_k.saturating_mul(block));
            ops.in_pieces(
                frame.rows,
                Work { flops: frame.rows * seen * pair, bytes: 0 },
                |ops, rows| {
                    let all = AttendSparsely {
                        out: frame.operands(out).skip(rows.start, 0),
                        q: frame.operands(q).skip(rows.start, 0),
                        recent: cache(recent),
                        keys: cache(keys.map(|keys| keys.0).or(recent)),
                        values: cache(values),
                        places: frame.places.skip(rows.start),
                        lists: lists.map_or(0, |lists| lists.at(frame, rows.start)),
                        sinks: frame.vector(sinks),
                        rows: rows.len() as u32,
                        heads: heads as u32,
                        kv_heads: kv_heads as u32,
                        out_dim,
                        window: clamped(window),
                        rate: clamped(rate),
                        block: clamped(block),
                        top_k: clamped(top_k),
                        scale,
                    };
                    match &kernel {
                        Variant::Portable(kernel) => ops.launch(kernel, [rows.len(), blocks], all),
                        Variant::Hopper(kernel) => ops.launch(
                            kernel,
                            [ops.multiprocessors, 1],
                            AttendSparselyOnHopper { job: all },
                        ),
                    }
                },
            )
        });
        Ok(out)
    }

    fn sparse_on_hopper(
        &mut self,
        [key_dim, value_dim]: [usize; 2],
    ) -> Option<Kernel<AttendSparselyOnHopper>> {
        let (arithmetic, shared) = (self.arithmetic, 3 * 64 * 2 * key_dim + 1024);
        let fits = (128..=key_dim).contains(&value_dim)
            && shared + HANDOVER_BYTES < arithmetic.shared_memory();
        let unit = Source::HopperSparse.with(&[
            ("KEY_DIM", key_dim),
            ("SLICE", value_dim / 2),
            ("KEYS", 64),
        ]);
        (fits && arithmetic.is_on_hopper() && !arithmetic.exact)
            .then(|| self.kernels.add(unit, 384, shared))
    }

    /// The portable one with the largest tiles that fit shared memory, and how many heads it takes at once.
    fn sparse_kernel(
        &mut self,
        [key_dim, value_dim]: [usize; 2],
        group: usize,
        separate: bool,
    ) -> Result<(Variant, usize)> {
        let (arithmetic, entry) = (self.arithmetic, key_dim + usize::from(separate) * value_dim);
        let parts = |heads: usize| if heads == 64 { 2 } else { 4 };
        let shared = |[heads, keys, stages]: [usize; 3]| {
            arithmetic.bytes(heads * key_dim + stages * keys * entry)
        };
        let fits = |tiles @ &[heads, keys, _]: &[usize; 3]| {
            let partial_scores = 4 * heads * keys * parts(heads);
            heads <= group.next_power_of_two().max(16)
                && shared(*tiles) + partial_scores <= arithmetic.shared_memory()
        };
        let all = [
            [64, 32, 3],
            [64, 32, 2],
            [32, 32, 2],
            [32, 16, 3],
            [32, 16, 2],
            [16, 32, 2],
            [16, 16, 2],
        ];
        let tiles @ [heads, keys, stages] = all.into_iter().find(fits).unwrap_or([16, 16, 1]);
        require(
            fits(&tiles) && (separate || value_dim <= key_dim),
            format_args!("sparse attention {key_dim} wide"),
        )?;
        let unit = Source::Sparse.with(&[
            ("KEY_DIM", key_dim),
            ("VALUE_DIM", value_dim),
            ("SEPARATE", separate.into()),
            ("HEADS", heads),
            ("KEYS", keys),
            ("STAGES", stages),
            ("PARTS", parts(heads)),
        ]);
        Ok((
            Variant::Portable(self.kernels.add(unit, 2 * heads * parts(heads), shared(tiles))),
            heads,
        ))
    }
}
