//! How a memory budget is spent. Everything is allocated once, at load, so a batch can't exceed it.

use std::sync::Arc;

use super::blob::{self, ALIGNMENT, Blob, Matrix};
use super::blocks::{self, Program};
use super::buffer::{Region, Size};
use super::builder::Stage;
use super::compile::Arithmetic;
use super::head::{self, HeadSlice};
use super::pass;
use crate::{Network, Result};

/// A plan makes room for prompts this long before it spends anything on speed, and later for the longest.
const PROMPT_TOKENS: usize = 131_072;
const LONGEST_PROMPT: usize = 262_144;
/// Batches up to this size keep their residual stream on the GPU, if the budget allows.
const BATCH_TOKENS: usize = 32_768;
/// A longer one has at least this much of it there. Streamed weights cross the bus for each such part.
pub const MIN_WINDOW: usize = if cfg!(test) { 512 } else { 4096 };
/// A batch passes a stage in chunks of rows. These are the fewest worth running, enough to keep the
/// tensor cores busy, and the most that gain anything.
pub const MIN_ROWS: usize = 256;
const GOOD_ROWS: usize = 1024;
pub const MAX_ROWS: usize = 8192;

/// What a batch's activations take, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// For quantized weights while they are in use.
    pub unpacked: usize,
    /// These grow with the batch.
    pub cache: Size,
    pub shared: Size,
    spare: Size,
    /// These grow with the window.
    pub hidden: Size,
    pub kept: Size,
    /// These grow with a chunk, of any stage and of one that mixes tokens.
    run: Size,
    mixer_run: Size,
    /// Once, and again for each branch of the batch.
    pub carried: usize,
}

/// How one batch is cut.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The rows of the residual stream that are on the GPU at a time.
    pub window: usize,
    /// The most rows that mix tokens at a time.
    pub chunk: usize,
}

impl Footprint {
    fn new(program: &Program, head: &[HeadSlice], head_row: usize) -> Self {
        let stages = || program.stages.iter();
        let most = |of: fn(&Stage) -> Option<Size>| {
            stages().filter_map(of).fold(Size::default(), Size::max)
        };
        let blobs = stages().map(|stage| &stage.blob).chain(head.iter().map(|slice| &slice.blob));
        Self {
            unpacked: blobs.map(|blob| blob.unpacked).max().unwrap_or(0),
            cache: most(|stage| Some(stage.size(Region::Cache))),
            shared: program.shared,
            spare: most(|stage| Some(stage.spare)),
            hidden: Size { fixed: 0, per_row: program.hidden.buffer.row_bytes },
            kept: most(|stage| stage.is_part.then(|| stage.size(Region::Kept))),
            run: most(|stage| Some(stage.run_size())).max(Size { fixed: 0, per_row: head_row }),
            mixer_run: most(|stage| stage.mixes.then(|| stage.run_size())),
            carried: most(|stage| Some(stage.size(Region::Carried))).fixed,
        }
    }

    /// For a batch without branches.
    pub fn bytes(&self, tokens: usize, window: usize, rows: usize) -> usize {
        // With room for the alignment of what a pass uploads, and for RoPE's axes.
        let pass = Size { fixed: 16 << 10, per_row: pass::ROW_BYTES };
        let of_batch = [pass, self.cache, self.shared, self.spare].map(|size| size.bytes(tokens));
        let of_window = self.hidden.bytes(window) + self.kept.bytes(window);
        self.unpacked
            + self.carried
            + of_batch.iter().sum::<usize>()
            + of_window
            + self.run.bytes(rows)
    }

    /// `None` if the batch doesn't fit in `bytes`.
    pub fn sizes(&self, bytes: usize, tokens: usize, branches: usize) -> Option<Sizes> {
        let bytes = bytes.checked_sub(branches * self.carried)?;
        let least_window = tokens.min(MIN_WINDOW);
        let left = bytes.checked_sub(self.bytes(tokens, least_window, MIN_ROWS))?;
        let window = if self.bytes(tokens, tokens, GOOD_ROWS) <= bytes {
            tokens
        } else {
            // Up to half goes to larger chunks.
            let left = left - (left / 2).min(2 * GOOD_ROWS * self.run.per_row);
            let row = Size { fixed: 0, per_row: self.hidden.per_row + self.kept.per_row };
            tokens.min(least_window + row.rows_in(left))
        };
        let rows = self.mixer_run.rows_in(bytes + self.run.fixed - self.bytes(tokens, window, 0));
        // Copies to the host hide behind the work on a window's other chunks.
        let most = if window < tokens { (window / 4).clamp(MIN_ROWS, MAX_ROWS) } else { MAX_ROWS };
        Some(Sizes { window, chunk: rows.min(most) / 128 * 128 })
    }
}

/// The embedding table's place.
pub enum Embedding {
    /// Rows are looked up on the host.
    Host,
    /// It is the head's matrix.
    Tied,
    /// It has memory of its own on the GPU.
    Resident(Blob, Matrix),
}

/// What lies where.
pub struct MemoryPlan {
    pub program: Program,
    pub head: Vec<HeadSlice>,
    /// How many blobs, from the first on, stay on the GPU. The others are streamed.
    pub resident: usize,
    /// The bytes of the two stream buffers that streamed blobs pass through.
    pub buffers: [usize; 2],
    pub embedding: Embedding,
    pub footprint: Footprint,
    pub activations: usize,
}

/// Bytes not yet spent.
struct Budget(usize);

impl Budget {
    /// Makes `size` as near to `wanted` as it can.
    fn raise(&mut self, size: &mut usize, wanted: usize) {
        let taken = wanted
            .saturating_sub(*size)
            .next_multiple_of(ALIGNMENT)
            .min(self.0 / ALIGNMENT * ALIGNMENT);
        self.0 -= taken;
        *size += taken;
    }

    fn take(&mut self, bytes: usize) -> bool {
        self.0.checked_sub(bytes).map(|left| self.0 = left).is_some()
    }
}

impl MemoryPlan {
    /// Makes the best of `room` bytes. If they are too few, [`MemoryPlan::bytes`] says how many would do.
    pub fn new(network: &Network, arithmetic: Arithmetic, room: usize) -> Result<Self> {
        let resident = Self::resident(network, arithmetic, room)?;
        if resident.bytes() <= room {
            return Ok(resident);
        }
        Self::streamed(network, arithmetic, room)
    }

    /// With nothing resident, and the least that will do for activations.
    fn least(
        network: &Network,
        arithmetic: Arithmetic,
        program: Program,
        head: Vec<HeadSlice>,
    ) -> Self {
        let footprint = Footprint::new(&program, &head, head::row_bytes(network, arithmetic));
        let (activations, embedding) =
            (footprint.bytes(MIN_ROWS, MIN_ROWS, MIN_ROWS), Embedding::Host);
        Self { program, head, resident: 0, buffers: [0; 2], embedding, footprint, activations }
    }

    /// The activations for a usual batch and for a prompt of up to `longest`, in chunks of `rows`.
    fn wanted(&self, network: &Network, longest: usize, rows: usize) -> usize {
        let (longest, bytes) = (longest.min(network.context), |tokens, window| {
            self.footprint.bytes(tokens, window, rows)
        });
        bytes(BATCH_TOKENS, BATCH_TOKENS).max(bytes(longest, longest.min(BATCH_TOKENS / 2)))
    }

    fn resident(network: &Network, arithmetic: Arithmetic, room: usize) -> Result<Self> {
        let head = head::slices(network, arithmetic.exact, network.vocab())?;
        let mut plan = Self::least(
            network,
            arithmetic,
            blocks::lay_out(network, arithmetic, usize::MAX)?,
            head,
        );
        (plan.resident, plan.activations) =
            (plan.blobs().count(), plan.wanted(network, PROMPT_TOKENS, GOOD_ROWS));

        let mut budget = Budget(room.saturating_sub(plan.bytes()));
        let mut blob = Blob::default();
        let table = blob.matrix(&[(&network.embed_tokens, network.vocab())], arithmetic.exact);
        if blob::is_packed(&network.embed_tokens) {
            plan.embedding = Embedding::Host;
        } else if Arc::ptr_eq(&network.embed_tokens.stored, &network.lm_head.stored) {
            plan.embedding = Embedding::Tied;
        } else if budget.take(blob.len()) {
            plan.embedding = Embedding::Resident(blob, table);
        }
        let longest = network.context.clamp(BATCH_TOKENS, LONGEST_PROMPT);
        budget.raise(&mut plan.activations, plan.footprint.bytes(longest, longest, MAX_ROWS));
        Ok(plan)
    }

    /// Spends in order of need: one blob in each stream buffer, long prompts, a second blob in each stream
    /// buffer so that copies hide behind work, larger chunks and longer prompts, and last, blobs that need
    /// not be copied.
    pub fn streamed(network: &Network, arithmetic: Arithmetic, room: usize) -> Result<Self> {
        let (program, vocab) = (blocks::lay_out(network, arithmetic, room / 8)?, network.vocab());
        let largest = program.stages.iter().map(|stage| stage.blob.len()).max().unwrap_or(0);
        let head_row =
            head::slices(network, arithmetic.exact, vocab)?[0].blob.len().div_ceil(vocab);
        let head =
            head::slices(network, arithmetic.exact, (largest / head_row / 128).max(1) * 128)?;
        let mut plan = Self::least(network, arithmetic, program, head);
        let largest = |buffer| plan.blobs().filter(|it| it.1 == buffer).map(|it| it.0.len()).max();
        plan.buffers = [0, 1].map(|buffer| largest(buffer).unwrap_or(0));

        let mut budget = Budget(room.saturating_sub(plan.bytes()));
        let wanted = [(PROMPT_TOKENS, GOOD_ROWS), (LONGEST_PROMPT, MAX_ROWS / 2)];
        let wanted = wanted.map(|(tokens, rows)| plan.wanted(network, tokens, rows));
        budget.raise(&mut plan.activations, wanted[0]);
        plan.buffers.iter_mut().rev().for_each(|buffer| budget.raise(buffer, 2 * *buffer));
        budget.raise(&mut plan.activations, wanted[1]);
        plan.resident = plan.blobs().take_while(|(blob, _)| budget.take(blob.len())).count();
        Ok(plan)
    }

    /// The stages' and then the head's, each with its stream buffer. Stages that mix tokens have one to
    /// themselves, so that small blobs and large ones never share.
    pub fn blobs(&self) -> impl Iterator<Item = (&Blob, usize)> {
        let stages =
            self.program.stages.iter().map(|stage| (&stage.blob, usize::from(!stage.mixes)));
        stages.chain(self.head.iter().map(|slice| (&slice.blob, 1)))
    }

    /// The GPU memory for weights, resident or passing through.
    pub fn weight_bytes(&self) -> usize {
        let table = match &self.embedding {
            Embedding::Resident(blob, _) => blob.len(),
            Embedding::Host | Embedding::Tied => 0,
        };
        let resident: usize = self.blobs().take(self.resident).map(|it| it.0.len()).sum();
        table + resident + self.buffers[0] + self.buffers[1]
    }

    /// The weights that cross the bus for every batch.
    pub fn streamed_bytes(&self) -> usize {
        self.blobs().skip(self.resident).map(|it| it.0.len()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.weight_bytes() + self.activations
    }

    /// The most tokens that a batch without branches may have.
    pub fn max_tokens(&self) -> usize {
        let fits = |tokens| self.footprint.sizes(self.activations, tokens, 0).is_some();
        (0..24)
            .rev()
            .fold(0, |most, bit| if fits(most | 1 << bit) { most | 1 << bit } else { most })
    }
}
