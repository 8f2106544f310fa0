//! How a memory budget is spent. Everything is allocated once, at load, so a batch can't exceed it.

use super::image::Image;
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
    /// For the whole pass: the residual stream, a token, its position and at worst a tile.
    per_token: usize,
    /// A token's key and value, or later a readout's results.
    per_token_lent: usize,
    /// Scratch, for each row of a chunk.
    per_row: usize,
}

impl Footprint {
    /// Covers the alignment of every buffer, and RoPE's frequencies.
    const SLACK: usize = 16 << 10;

    fn new(stages: &[Stage], shape: &Shape) -> Self {
        let mut footprint = Self {
            per_token: 4 * shape.hidden + 24,
            per_token_lent: 8 * MAX_TOP + 512,
            per_row: 0,
        };
        for stage in stages {
            let (lent, scratch) = match &stage.work {
                Work::Attention(block) => (
                    shape.bytes(2 * block.kv_heads * shape.padded_dim()),
                    shape.bytes(block.qkv.matrix.outputs + block.heads * shape.padded_dim()),
                ),
                Work::Mlp(block) => (0, shape.bytes(3 * block.down.matrix.inputs)),
                Work::Head(_) => (0, 4 * MIN_COLUMNS),
            };
            footprint.per_token_lent = footprint.per_token_lent.max(lent);
            footprint.per_row = footprint.per_row.max(shape.bytes(shape.hidden) + scratch);
        }
        footprint
    }

    pub fn bytes(&self, tokens: usize, rows: usize) -> usize {
        Self::SLACK + tokens * (self.per_token + self.per_token_lent) + rows * self.per_row
    }

    /// The largest batch that `bytes` hold.
    pub fn max_tokens(&self, bytes: usize) -> usize {
        bytes.saturating_sub(self.bytes(0, MIN_ROWS)) / (self.per_token + self.per_token_lent)
    }

    /// The largest chunk that `bytes` hold beside a batch.
    pub fn max_rows(&self, bytes: usize, tokens: usize) -> usize {
        bytes.saturating_sub(self.bytes(tokens, 0)) / self.per_row
    }
}

/// The embedding table's place.
pub enum Embedding {
    /// Rows are looked up on the host.
    Host,
    /// It is the head's matrix.
    Tied,
    /// It has memory of its own on the GPU.
    Resident(Image, super::image::Matrix),
}

/// What lies where.
pub struct Plan {
    pub stages: Vec<Stage>,
    /// How many stages, from the first on, stay on the GPU. The others are streamed.
    pub resident: usize,
    /// The bytes of the two lanes that streamed stages pass through.
    pub lanes: [usize; 2],
    pub embedding: Embedding,
    pub footprint: Footprint,
    pub activations: usize,
}

/// Attention has a lane to itself, so that small stages and large ones never share.
pub fn lane_of(stage: &Stage) -> usize {
    usize::from(!matches!(stage.work, Work::Attention(_)))
}

/// Bytes not yet spent.
struct Purse(usize);

impl Purse {
    fn take_up_to(&mut self, wanted: usize) -> usize {
        let taken = wanted.min(self.0) / super::image::ALIGNMENT * super::image::ALIGNMENT;
        self.0 -= taken;
        taken
    }

    fn take(&mut self, bytes: usize) -> bool {
        self.0.checked_sub(bytes).map(|left| self.0 = left).is_some()
    }
}

impl Plan {
    /// Makes the best of `room` bytes. If they are too few, [`Plan::bytes`] says how many would do.
    pub fn new(network: &Network, shape: &Shape, room: usize) -> Result<Self> {
        let resident = Self::resident(network, shape, room)?;
        if resident.bytes() <= room {
            return Ok(resident);
        }
        Self::streamed(network, shape, room)
    }

    fn resident(network: &Network, shape: &Shape, room: usize) -> Result<Self> {
        let stages = stage::stages(network, shape, network.vocab())?;
        let footprint = Footprint::new(&stages, shape);
        let mut plan = Self {
            resident: stages.len(),
            stages,
            lanes: [0; 2],
            embedding: Embedding::Host,
            footprint,
            activations: footprint.bytes(PROMPT_TOKENS, GOOD_ROWS),
        };
        let mut purse = Purse(room.saturating_sub(plan.bytes()));
        let mut image = Image::default();
        let table = image.matrix(&[(&network.embed_tokens, network.vocab())], shape.exact);
        if std::ptr::eq(network.embed_tokens.bytes(), network.lm_head.bytes()) {
            plan.embedding = Embedding::Tied;
        } else if purse.take(image.len()) {
            plan.embedding = Embedding::Resident(image, table);
        }
        plan.activations += purse.take_up_to((MAX_ROWS - GOOD_ROWS) * footprint.per_row);
        Ok(plan)
    }

    /// Spends in order of need: one stage in each lane, the longest prompt, a second stage in each
    /// lane so that copies hide behind work, larger chunks, and last, stages that need not be copied.
    pub fn streamed(network: &Network, shape: &Shape, room: usize) -> Result<Self> {
        let whole = stage::stages(network, shape, network.vocab())?;
        let (blocks, head) = whole.split_at(network.blocks.len());
        let largest_block = blocks.iter().map(|stage| stage.image.len()).max().unwrap_or(0);
        let head_rows = largest_block / head[0].image.len().div_ceil(network.vocab());
        let stages = stage::stages(network, shape, (head_rows / 128).max(1) * 128)?;

        let footprint = Footprint::new(&stages, shape);
        let mut lanes = [0; 2];
        for stage in &stages {
            lanes[lane_of(stage)] = lanes[lane_of(stage)].max(stage.image.len());
        }
        let least = footprint.bytes(MIN_ROWS, MIN_ROWS);
        let mut plan = Self {
            stages,
            resident: 0,
            lanes,
            embedding: Embedding::Host,
            footprint,
            activations: least,
        };

        let mut purse = Purse(room.saturating_sub(plan.bytes()));
        plan.activations += purse.take_up_to(footprint.bytes(PROMPT_TOKENS, GOOD_ROWS) - least);
        for lane in plan.lanes.iter_mut().rev() {
            *lane += purse.take_up_to(*lane);
        }
        plan.activations += purse.take_up_to((MAX_ROWS / 2 - GOOD_ROWS) * footprint.per_row);
        plan.resident =
            plan.stages.iter().take_while(|stage| purse.take(stage.image.len())).count();
        Ok(plan)
    }

    /// The GPU memory for weights, resident or passing through.
    pub fn weight_bytes(&self) -> usize {
        let table = match &self.embedding {
            Embedding::Resident(image, _) => image.len(),
            Embedding::Host | Embedding::Tied => 0,
        };
        let resident: usize =
            self.stages[..self.resident].iter().map(|stage| stage.image.len()).sum();
        table + resident + self.lanes[0] + self.lanes[1]
    }

    /// The weights that cross the bus for every batch.
    pub fn streamed_bytes(&self) -> usize {
        self.stages[self.resident..].iter().map(|stage| stage.image.len()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.weight_bytes() + self.activations
    }

    pub fn max_tokens(&self) -> usize {
        self.footprint.max_tokens(self.activations)
    }
}
