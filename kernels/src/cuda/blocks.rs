//! A network's layers as stages. Each operation has a file, which reads like its twin in `cpu/`.

mod attention;
mod compressed;
mod dense;
mod experts;
mod heads;
mod indexer;
mod latent;
mod linear;
mod mlp;
mod moe;
mod recurrence;
mod rows;
mod sparse;
mod streams;

use std::ops::Range;

pub use self::dense::{DenseHeads, Softmax, key_width, value_width};
pub use self::heads::HeadJob;
pub use self::mlp::Function;
pub use self::recurrence::RECURRENCE_STEP;
pub use self::rows::{AddRows, NormedRows, RoundRows, Sum};
use super::buffer::{Region, Size, WideBuffer};
use super::builder::{Builder, Stage, whole_vectors};
use super::compile::Arithmetic;
use super::embedding::EmbeddingKernels;
use super::head::HeadKernels;
use super::kernel::Kernels;
use crate::{Block, Branch, Network, Operation, Residual, Result, RmsNorm};

/// All of a network between its embeddings and its head.
pub struct Program {
    pub stages: Vec<Stage>,
    /// Each one's stages.
    pub layers: Vec<Range<usize>>,
    pub hidden: WideBuffer,
    pub shared: Size,
    pub kernels: Kernels,
    pub embedding: EmbeddingKernels,
    pub head: HeadKernels,
}

/// Blocks that can be cut are, into stages of about `stage_bytes`.
pub fn lay_out(network: &Network, arithmetic: Arithmetic, stage_bytes: usize) -> Result<Program> {
    whole_vectors("hidden_size", network.hidden())?;
    let mut builder = Builder::new(arithmetic, stage_bytes);
    let layers = network.layers.iter().enumerate();
    builder.last_users =
        layers.filter_map(|(user, layer)| Some((layer.mixer()?.source_layer()?, user))).collect();
    let hidden = builder.wide(Region::Hidden, network.streams() * network.hidden());

    let mut layers = Vec::new();
    for (index, layer) in network.layers.iter().enumerate() {
        let first = builder.stages.len();
        builder.layer = index;
        for (nth, block) in layer.blocks.iter().enumerate() {
            if nth > 0 {
                builder.end_block();
            }
            builder.block(hidden, block, network)?;
        }
        builder.scale(hidden, layer.scale);
        builder.end_block();
        layers.push(first..builder.stages.len());
    }
    if let Some(weights) = &network.join_streams {
        builder.join_streams(hidden, weights, network.streams())?;
        builder.end_block();
        layers.push(builder.stages.len() - 1..builder.stages.len());
    }
    let Builder { stages, shared_size: shared, mut kernels, .. } = builder;
    let (embedding, head) = (EmbeddingKernels::new(&mut kernels), HeadKernels::new(&mut kernels));
    Ok(Program { stages, layers, hidden, shared, kernels, embedding, head })
}

impl Builder {
    fn block(&mut self, hidden: WideBuffer, block: &Block, network: &Network) -> Result<()> {
        let branch = &block.branch;
        self.stage.mixes = branch.operation.mixes_tokens();
        match &block.residual {
            &Residual::Add(factor) => {
                let mut sum = Sum { rows: hidden, factor, is_empty: false };
                self.branch(hidden, branch, &mut sum, network)
            }
            Residual::Streams(connection) => {
                self.hyper_connection(hidden, connection, network.streams(), |builder, x, sum| {
                    builder.branch(x, branch, sum, network)
                })
            }
        }
    }

    /// Adds a branch's result to `sum`, which may be its input.
    fn branch(
        &mut self,
        input: WideBuffer,
        branch: &Branch,
        sum: &mut Sum,
        network: &Network,
    ) -> Result<()> {
        let Branch { norm, operation, post_norm } = branch;
        if post_norm.is_none() && !matches!(operation, Operation::Sum(_)) {
            return self.operation(input, norm.as_ref(), operation, sum, network);
        }
        let mut own = self.empty_sum(Region::Kept, input.width);
        self.operation(input, norm.as_ref(), operation, &mut own, network)?;
        if !own.is_empty {
            self.add_normed(sum, own.rows, post_norm.as_ref());
        }
        Ok(())
    }

    fn operation(
        &mut self,
        input: WideBuffer,
        norm: Option<&RmsNorm>,
        operation: &Operation,
        sum: &mut Sum,
        network: &Network,
    ) -> Result<()> {
        let x = |builder: &mut Self| builder.normed(input, norm);
        match operation {
            Operation::Attention(it) => {
                let x = x(self);
                self.attention(x, it, sum)
            }
            Operation::LatentAttention(it) => {
                let x = x(self);
                self.latent_attention(x, it, sum)
            }
            Operation::CompressedAttention(it) => {
                let x = x(self);
                self.compressed_attention(x, it, sum)
            }
            Operation::GatedDeltaNet(it) => {
                let x = x(self);
                self.gated_delta_net(x, it, sum)
            }
            Operation::Mamba2(it) => {
                let x = x(self);
                self.mamba2(x, it, sum)
            }
            Operation::Mlp(it) => {
                let x = x(self);
                self.mlp(x, it, sum);
                Ok(())
            }
            Operation::PerLayerInput(it) => {
                let x = x(self);
                self.per_layer_input(x, it, &network.embed_tokens, sum)
            }
            Operation::Moe(it) => self.moe(input, norm, it, sum),
            Operation::Sum(branches) => {
                let mut x = input;
                if norm.is_some() {
                    let mut normed = self.empty_sum(Region::Kept, input.width);
                    self.add_normed(&mut normed, input, norm);
                    x = normed.rows;
                }
                branches.iter().try_for_each(|branch| self.branch(x, branch, sum, network))
            }
        }
    }
}
