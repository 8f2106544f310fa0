//! One device interface for the reference model, on the CPU and on CUDA.
//!
//! A model family turns a checkpoint into a [`Network`]: its weights, arranged in the [`Block`]s
//! that transformers' modules would hold. A [`Device`] loads that into a [`Model`], which scores
//! [`Batch`]es of prompts.
//!
//! A family describes blocks rather than calling operations one by one. A device that sees the
//! whole network can fuse across operations, cut a long prompt into pieces that fit its memory, and
//! copy the next weights in while it works on these, and no family has to know. A device that
//! lacks something in the description refuses the network when it loads.

mod batch;
mod cpu;
mod cuda;
mod error;
mod network;
mod os;
#[cfg(test)]
mod random;
mod rounding;
mod routes;
mod tensor;
mod vision;

use std::ops::ControlFlow;

pub use batch::{Batch, MAX_TOP, Readout, Scores, Sequence};
pub use cpu::Cpu;
pub use cuda::{Cuda, CudaOptions};
pub use error::{Error, Result};
pub use network::{
    Activation, Attention, Block, BlockIndexer, Branch, Choice, CompressedAttention, Compressor,
    Convolution, ExpertGroups, GatedDeltaNet, HeadStep, Heads, HyperConnection, Indexer,
    LatentAttention, Layer, Linear, Mamba2, Mlp, Moe, Network, Nonlinearity, Operation, Pairing,
    PerLayerInput, Residual, RmsNorm, Rope, Router, Scoring, Selection, StreamWeights,
};
pub use os::{map_weights, run_when_idle};
pub use rounding::Rounding;
pub use routes::Routes;
pub use tensor::{Dtype, Layout, Scales, Storage, Tensor};
pub use vision::{
    Encoder, Features, Images, LayerNorm, Merger, Mrope, Patches, VisionLayer, VisionTower,
};

/// How much rounding a device may trade for speed. Sums and the residual stream are always fp32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Matrix products may round their operands to bf16.
    Fast,
    /// Results are as good as fp32's.
    Exact,
}

/// Is told the part of a batch that is done, from 0 to 1. To break makes it [`Error::Cancelled`].
pub type Progress<'a> = &'a dyn Fn(f32) -> ControlFlow<()>;

/// Somewhere to run networks.
pub trait Device: Send + Sync {
    /// What to call it in a log line, such as `cpu` or `cuda (NVIDIA H200)`.
    fn name(&self) -> String;

    /// Checks that the network's shapes agree, and makes it ready to run.
    fn load(&self, network: Network, precision: Precision) -> Result<Box<dyn Model>>;

    /// The same for a vision tower. A device with a memory budget has [`Model::load_tower`] instead.
    fn load_tower(&self, _tower: VisionTower, _precision: Precision) -> Result<Box<dyn Encoder>> {
        Err(Error::Unsupported("a vision tower on this device".into()))
    }
}

/// A network on a device. Calls from several threads may take turns.
pub trait Model: Send + Sync {
    /// Runs one prefill over the batch, and returns for each sequence the scores of its readouts.
    fn score(&self, batch: &Batch) -> Result<Vec<Vec<Scores>>> {
        self.score_with(batch, &|_| ControlFlow::Continue(()))
    }

    /// The same, asking `progress` now and then whether to go on.
    fn score_with(&self, batch: &Batch, progress: Progress) -> Result<Vec<Vec<Scores>>>;

    /// The most tokens that one batch may hold, over all its sequences.
    fn max_batch_tokens(&self) -> usize {
        usize::MAX
    }

    /// How many tokens a batch of these would cost, or `None` if it is too large. A device may
    /// compute a prefix that they share only once.
    fn tokens_to_compute(&self, prompts: &[&[u32]]) -> Option<usize> {
        let tokens = prompts.iter().map(|prompt| prompt.len()).sum();
        (tokens <= self.max_batch_tokens()).then_some(tokens)
    }

    /// The host memory that the residual stream of so many tokens takes.
    fn host_bytes(&self, _tokens: usize) -> usize {
        0
    }

    /// Waits until a device that keeps to a share of its time would start the next batch at once.
    fn rest(&self) {}

    /// Loads a vision tower that works in this model's memory and precision, between its batches.
    ///
    /// An image that doesn't fit there is [`Error::Unsupported`]. The memory stays until both are dropped.
    fn load_tower(&self, _tower: VisionTower) -> Result<Box<dyn Encoder>> {
        Err(Error::Unsupported("a vision tower beside this model".into()))
    }

    /// Starts an empty sequence with a KV cache, for generation.
    fn decoder(&self) -> Result<Box<dyn Decoder>> {
        Err(Error::Unsupported("generation on this device".into()))
    }
}

/// One growing sequence and its KV cache.
pub trait Decoder: Send {
    /// Appends at least one token, and returns every logit of the token that would follow.
    fn extend(&mut self, tokens: &[u32]) -> Result<Vec<f32>>;
}
