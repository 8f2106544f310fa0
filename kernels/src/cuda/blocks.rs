//! The kinds of block, a file each: how its weights lie, what memory it needs, and its kernels.
//!
//! Throughout, `base` is the address of the running stage's blob.

mod attention;
mod delta;
mod mlp;
mod moe;

use std::ops::Range;

pub use self::attention::{ENDLESS, portable_attention};
pub use self::delta::DELTA_STEP;
use super::driver::Address;
use super::ops::Ops;
use super::pass::Pass;
use super::stage::{Builder, Stage};
use super::support::Shape;
use crate::{Block, Operation, Result};

/// The memory that a block works in, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkingMemory {
    pub fixed: usize,
    /// For each token of the batch.
    pub per_token: usize,
    /// For each row of a chunk.
    pub per_row: usize,
}

impl WorkingMemory {
    pub fn max(self, other: Self) -> Self {
        Self {
            fixed: self.fixed.max(other.fixed),
            per_token: self.per_token.max(other.per_token),
            per_row: self.per_row.max(other.per_row),
        }
    }
}

/// A block in which tokens see earlier ones.
pub trait Mixer: Send + Sync {
    fn working_memory(&self, shape: &Shape) -> WorkingMemory;

    /// Queues the block for the whole batch.
    fn run(&self, ops: &mut Ops, pass: &Pass, base: Address) -> Result<()>;
}

/// A block, or a part of one, that treats each token alone.
pub trait FeedForward: Send + Sync {
    fn working_memory(&self, shape: &Shape) -> WorkingMemory;

    /// Queues the block for one chunk of rows.
    fn run(&self, ops: &mut Ops, pass: &Pass, rows: Range<usize>, base: Address) -> Result<()>;
}

/// Lays a block out. One that can be cut is, into stages of about `stage_bytes`.
pub fn stages(block: &Block, shape: &Shape, stage_bytes: usize) -> Vec<Stage> {
    let builder = Builder::new(shape);
    match (&block.branch.norm, &block.branch.operation) {
        (Some(norm), Operation::Attention(it)) => vec![attention::stage(builder, norm, it)],
        (Some(norm), Operation::GatedDeltaNet(it)) => vec![delta::stage(builder, norm, it)],
        (Some(norm), Operation::Mlp(it)) => vec![mlp::stage(builder, norm, it)],
        (Some(norm), Operation::Moe(it)) => moe::stages(shape, norm, it, stage_bytes),
        _ => unreachable!("`supported` refuses all other blocks"),
    }
}
