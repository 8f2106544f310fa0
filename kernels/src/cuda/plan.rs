//! How a memory budget is spent. Everything is allocated once, at load, so a batch can't exceed it.

use std::sync::Arc;

use super::blob::{self, ALIGNMENT, Blob, Matrix};
use super::blocks::WorkingMemory;
use super::stage::{self, Stage, Work};
use super::support::Shape;
use crate::{MAX_TOP, Network, Result};

/// The longest prompt that a plan makes room for before it spends anything on speed.
const PROMPT_TOKENS: usize = 32_768;
/// A batch passes a block in chunks of rows. These are the fewest worth running, enough to keep the
/// tensor cores busy, and the most that gain anything.
pub const MIN_ROWS: usize = 256;
const GOOD_ROWS: usize = 1024;
pub const MAX_ROWS: usize = 8192;
/// The narrowest slice of logits that the head works on.
pub const MIN_COLUMNS: usize = 1024;

/// What a batch's activations take, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// For quantized weights while they are in use.
    pub unpacked: usize,
    working_memory: WorkingMemory,
}

impl Footprint {
    fn new(stages: &[Stage], shape: &Shape) -> Self {
        // A readout's results take the place of a token's key and value.
        let head = WorkingMemory {
            fixed: 0,
            per_token: 8 * MAX_TOP + 512,
            per_row: shape.bytes(shape.hidden) + 4 * MIN_COLUMNS,
        };
        let mut working_memory = stages.iter().fold(head, |most, stage| match &stage.work {
            Work::Mixer(block) => most.max(block.working_memory(shape)),
            Work::FeedForward(block) => most.max(block.working_memory(shape)),
            Work::Head(_) => most,
        });
        let unpacked = stages.iter().map(|stage| stage.blob.unpacked).max().unwrap_or(0);
        // Also the alignment of every buffer, and RoPE's frequencies.
        working_memory.fixed += unpacked + (16 << 10);
        // Also the residual stream, the token, its positions and at worst three tiles.
        working_memory.per_token += 4 * shape.hidden + 68;
        Self { unpacked, working_memory }
    }

    pub fn bytes(&self, tokens: usize, rows: usize) -> usize {
        self.working_memory.fixed
            + tokens * self.working_memory.per_token
            + rows * self.working_memory.per_row
    }

    /// The largest chunk that `bytes` hold beside a batch.
    pub fn max_rows(&self, bytes: usize, tokens: usize) -> usize {
        bytes.saturating_sub(self.bytes(tokens, 0)) / self.working_memory.per_row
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
    pub stages: Vec<Stage>,
    /// How many stages, from the first on, stay on the GPU. The others are streamed.
    pub resident: usize,
    /// The bytes of the two stream buffers that streamed stages pass through.
    pub buffers: [usize; 2],
    pub embedding: Embedding,
    pub footprint: Footprint,
    pub activations: usize,
}

/// Mixers have a stream buffer to themselves, so that small stages and large ones never share.
pub fn buffer_of(stage: &Stage) -> usize {
    usize::from(!matches!(stage.work, Work::Mixer(_)))
}

/// Bytes not yet spent.
struct Budget(usize);

impl Budget {
    fn take_up_to(&mut self, wanted: usize) -> usize {
        let taken = wanted.min(self.0) / ALIGNMENT * ALIGNMENT;
        self.0 -= taken;
        taken
    }

    fn take(&mut self, bytes: usize) -> bool {
        self.0.checked_sub(bytes).map(|left| self.0 = left).is_some()
    }
}

impl MemoryPlan {
    /// Makes the best of `room` bytes. If they are too few, [`MemoryPlan::bytes`] says how many would do.
    pub fn new(network: &Network, shape: &Shape, room: usize) -> Result<Self> {
        let resident = Self::resident(network, shape, room)?;
        if resident.bytes() <= room {
            return Ok(resident);
        }
        Self::streamed(network, shape, room)
    }

    fn resident(network: &Network, shape: &Shape, room: usize) -> Result<Self> {
        let mut stages = stage::blocks(network, shape, usize::MAX);
        stages.extend(stage::head(network, shape, network.vocab())?);
        let footprint = Footprint::new(&stages, shape);
        let mut plan = Self {
            resident: stages.len(),
            stages,
            buffers: [0; 2],
            embedding: Embedding::Host,
            footprint,
            activations: footprint.bytes(PROMPT_TOKENS, GOOD_ROWS),
        };
        let mut budget = Budget(room.saturating_sub(plan.bytes()));
        let mut blob = Blob::default();
        let table = blob.matrix(&[(&network.embed_tokens, network.vocab())], shape.exact);
        if blob::is_packed(&network.embed_tokens) {
            plan.embedding = Embedding::Host;
        } else if Arc::ptr_eq(&network.embed_tokens.stored, &network.lm_head.stored) {
            plan.embedding = Embedding::Tied;
        } else if budget.take(blob.len()) {
            plan.embedding = Embedding::Resident(blob, table);
        }
        plan.activations +=
            budget.take_up_to((MAX_ROWS - GOOD_ROWS) * footprint.working_memory.per_row);
        Ok(plan)
    }

    /// Spends in order of need: one stage in each stream buffer, the longest prompt, a second stage in each
    /// stream buffer so that copies hide behind work, larger chunks, and last, stages that need not be copied.
    pub fn streamed(network: &Network, shape: &Shape, room: usize) -> Result<Self> {
        let mut stages = stage::blocks(network, shape, room / 8);
        let largest_block = stages.iter().map(|stage| stage.blob.len()).max().unwrap_or(0);
        let whole_head = stage::head(network, shape, network.vocab())?[0].blob.len();
        let head_rows = largest_block / whole_head.div_ceil(network.vocab());
        stages.extend(stage::head(network, shape, (head_rows / 128).max(1) * 128)?);

        let footprint = Footprint::new(&stages, shape);
        let mut buffers = [0; 2];
        for stage in &stages {
            buffers[buffer_of(stage)] = buffers[buffer_of(stage)].max(stage.blob.len());
        }
        let least = footprint.bytes(MIN_ROWS, MIN_ROWS);
        let mut plan = Self {
            stages,
            resident: 0,
            buffers,
            embedding: Embedding::Host,
            footprint,
            activations: least,
        };

        let mut budget = Budget(room.saturating_sub(plan.bytes()));
        plan.activations += budget.take_up_to(footprint.bytes(PROMPT_TOKENS, GOOD_ROWS) - least);
        for buffer in plan.buffers.iter_mut().rev() {
            *buffer += budget.take_up_to(*buffer);
        }
        plan.activations +=
            budget.take_up_to((MAX_ROWS / 2 - GOOD_ROWS) * footprint.working_memory.per_row);
        plan.resident =
            plan.stages.iter().take_while(|stage| budget.take(stage.blob.len())).count();
        Ok(plan)
    }

    /// The GPU memory for weights, resident or passing through.
    pub fn weight_bytes(&self) -> usize {
        let table = match &self.embedding {
            Embedding::Resident(blob, _) => blob.len(),
            Embedding::Host | Embedding::Tied => 0,
        };
        let resident: usize =
            self.stages[..self.resident].iter().map(|stage| stage.blob.len()).sum();
        table + resident + self.buffers[0] + self.buffers[1]
    }

    /// The weights that cross the bus for every batch.
    pub fn streamed_bytes(&self) -> usize {
        self.stages[self.resident..].iter().map(|stage| stage.blob.len()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.weight_bytes() + self.activations
    }

    pub fn max_tokens(&self) -> usize {
        self.activations.saturating_sub(self.footprint.bytes(0, MIN_ROWS))
            / self.footprint.working_memory.per_token
    }
}
