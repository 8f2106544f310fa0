//! How a memory budget is spent. Everything is allocated once, at load, so a batch can't exceed it.

use super::blocks::Needs;
use super::image::{self, ALIGNMENT, Image, Matrix};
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
    needs: Needs,
}

impl Footprint {
    fn new(stages: &[Stage], shape: &Shape) -> Self {
        // A readout's results take the place of a token's key and value.
        let head = Needs {
            fixed: 0,
            per_token: 8 * MAX_TOP + 512,
            per_row: shape.bytes(shape.hidden) + 4 * MIN_COLUMNS,
        };
        let mut needs = stages.iter().fold(head, |most, stage| match &stage.work {
            Work::Mixer(block) => most.max(block.needs(shape)),
            Work::FeedForward(block) => most.max(block.needs(shape)),
            Work::Head(_) => most,
        });
        let unpacked = stages.iter().map(|stage| stage.image.unpacked).max().unwrap_or(0);
        // Also the alignment of every buffer, and RoPE's frequencies.
        needs.fixed += unpacked + (16 << 10);
        // Also the residual stream, the token, its positions and at worst three tiles.
        needs.per_token += 4 * shape.hidden + 68;
        Self { unpacked, needs }
    }

    pub fn bytes(&self, tokens: usize, rows: usize) -> usize {
        self.needs.fixed + tokens * self.needs.per_token + rows * self.needs.per_row
    }

    /// The largest chunk that `bytes` hold beside a batch.
    pub fn max_rows(&self, bytes: usize, tokens: usize) -> usize {
        bytes.saturating_sub(self.bytes(tokens, 0)) / self.needs.per_row
    }
}

/// The embedding table's place.
pub enum Embedding {
    /// Rows are looked up on the host.
    Host,
    /// It is the head's matrix.
    Tied,
    /// It has memory of its own on the GPU.
    Resident(Image, Matrix),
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

/// Mixers have a lane to themselves, so that small stages and large ones never share.
pub fn lane_of(stage: &Stage) -> usize {
    usize::from(!matches!(stage.work, Work::Mixer(_)))
}

/// Bytes not yet spent.
struct Purse(usize);

impl Purse {
    fn take_up_to(&mut self, wanted: usize) -> usize {
        let taken = wanted.min(self.0) / ALIGNMENT * ALIGNMENT;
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
        let mut stages = stage::blocks(network, shape, usize::MAX);
        stages.extend(stage::head(network, shape, network.vocab())?);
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
        if image::is_packed(&network.embed_tokens) {
            plan.embedding = Embedding::Host;
        } else if std::ptr::eq(network.embed_tokens.bytes(), network.lm_head.bytes()) {
            plan.embedding = Embedding::Tied;
        } else if purse.take(image.len()) {
            plan.embedding = Embedding::Resident(image, table);
        }
        plan.activations += purse.take_up_to((MAX_ROWS - GOOD_ROWS) * footprint.needs.per_row);
        Ok(plan)
    }

    /// Spends in order of need: one stage in each lane, the longest prompt, a second stage in each
    /// lane so that copies hide behind work, larger chunks, and last, stages that need not be copied.
    pub fn streamed(network: &Network, shape: &Shape, room: usize) -> Result<Self> {
        let mut stages = stage::blocks(network, shape, room / 8);
        let largest_block = stages.iter().map(|stage| stage.image.len()).max().unwrap_or(0);
        let whole_head = stage::head(network, shape, network.vocab())?[0].image.len();
        let head_rows = largest_block / whole_head.div_ceil(network.vocab());
        stages.extend(stage::head(network, shape, (head_rows / 128).max(1) * 128)?);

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
        plan.activations += purse.take_up_to((MAX_ROWS / 2 - GOOD_ROWS) * footprint.needs.per_row);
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
        self.activations.saturating_sub(self.footprint.bytes(0, MIN_ROWS))
            / self.footprint.needs.per_token
    }
}
