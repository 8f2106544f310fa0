//! A network as a family describes it. Fields are named after transformers' modules.
//!
//! What differs between models is data here: where the norms and scales are, the activation, the
//! router, RoPE, sinks and the projections. Only a new kind of [`Operation`] needs device code.

mod attention;
mod compressed;
mod delta;
mod heads;
mod latent;
mod linear;
mod mamba;
mod mlp;
mod moe;
mod streams;

use crate::{Error, Result, Tensor};
pub use attention::{Attention, BlockIndexer};
pub use compressed::{CompressedAttention, Compressor};
pub use delta::GatedDeltaNet;
pub use heads::{HeadStep, Heads, Pairing, Rope};
pub use latent::{Indexer, LatentAttention, Selection};
pub(crate) use linear::expect;
pub use linear::{Convolution, Linear, RmsNorm};
pub use mamba::Mamba2;
pub use mlp::{Activation, Mlp, Nonlinearity, PerLayerInput};
pub use moe::{Choice, ExpertGroups, Moe, Router, Scoring};
pub use streams::{HyperConnection, StreamWeights};

/// A decoder-only language model: `lm_head(norm(layers(embed_tokens[ids])))`.
#[derive(Clone, Debug)]
pub struct Network {
    /// `[vocab, hidden]`.
    pub embed_tokens: Tensor,
    /// Multiplies the embeddings.
    pub embed_scale: f32,
    /// Applied in order.
    pub layers: Vec<Layer>,
    /// Under hyper-connections, each stream starts as the embedding, and this joins them at the end.
    pub join_streams: Option<StreamWeights>,
    /// The norm before the head.
    pub norm: RmsNorm,
    /// `[vocab, hidden]`. With tied embeddings, a clone of `embed_tokens`.
    pub lm_head: Tensor,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// With a cap `c`, a logit then becomes `c * tanh(logit / c)`.
    pub logit_softcap: Option<f32>,
    /// The longest sequence that it is meant for. A device sets no memory aside for longer ones.
    pub context: usize,
}

/// Blocks of which at most one lets tokens see each other. Llama has attention, then an MLP.
#[derive(Clone, Debug)]
pub struct Layer {
    /// Applied in order.
    pub blocks: Vec<Block>,
    /// Multiplies the residual stream after them.
    pub scale: f32,
}

/// One step along the residual stream.
#[derive(Clone, Debug)]
pub struct Block {
    /// What is computed from the stream.
    pub branch: Branch,
    /// How the result gets back into it.
    pub residual: Residual,
}

/// `post_norm(operation(norm(x)))`.
#[derive(Clone, Debug)]
pub struct Branch {
    /// Such as `input_layernorm`.
    pub norm: Option<RmsNorm>,
    /// What lies between the norms.
    pub operation: Operation,
    /// Gemma has one.
    pub post_norm: Option<RmsNorm>,
}

/// How a branch is connected to the residual stream.
#[derive(Clone, Debug)]
pub enum Residual {
    /// `hidden += factor * branch(hidden)`.
    Add(f32),
    /// The branch reads and writes several streams.
    Streams(Box<HyperConnection>),
}

/// A function from rows of the hidden width to such rows.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a network holds a few hundred, built once")]
pub enum Operation {
    /// Grouped-query attention.
    Attention(Attention),
    /// Attention whose keys and values come from one narrow vector.
    LatentAttention(LatentAttention),
    /// Attention to recent tokens, and to summaries of all.
    CompressedAttention(CompressedAttention),
    /// Linear attention.
    GatedDeltaNet(GatedDeltaNet),
    /// A state-space model.
    Mamba2(Mamba2),
    /// A feed-forward network.
    Mlp(Mlp),
    /// A mixture of such networks.
    Moe(Moe),
    /// A second look at the token itself.
    PerLayerInput(PerLayerInput),
    /// Branches side by side, each of which treats every token alone.
    Sum(Vec<Branch>),
}

impl Network {
    /// A network that scales nothing and has one residual stream.
    pub fn new(embed_tokens: Tensor, layers: Vec<Layer>, norm: RmsNorm, lm_head: Tensor) -> Self {
        Self {
            embed_tokens,
            embed_scale: 1.0,
            layers,
            join_streams: None,
            norm,
            lm_head,
            logit_scale: 1.0,
            logit_softcap: None,
            context: usize::MAX,
        }
    }

    /// How many tokens there are.
    pub fn vocab(&self) -> usize {
        self.embed_tokens.shape().first().copied().unwrap_or(0)
    }

    /// The width of one residual stream.
    pub fn hidden(&self) -> usize {
        self.embed_tokens.shape().get(1).copied().unwrap_or(0)
    }

    /// How many residual streams there are.
    pub fn streams(&self) -> usize {
        self.join_streams.as_ref().map_or(1, |join| join.linear.outputs())
    }

    /// Every block, in order.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.layers.iter().flat_map(|layer| &layer.blocks)
    }

    /// The rotary embeddings of its attention, wherever they are used.
    pub fn ropes(&self) -> impl Iterator<Item = &Rope> {
        let steps = self.layers.iter().filter_map(Layer::mixer).flat_map(Operation::head_steps);
        steps.filter_map(|step| if let HeadStep::Rope(rope) = step { Some(rope) } else { None })
    }

    /// Whether a layer attends to an earlier one's keys and values.
    pub(crate) fn shares_keys(&self) -> bool {
        let mut mixers = self.layers.iter().filter_map(Layer::mixer);
        mixers.any(|mixer| matches!(mixer, Operation::Attention(it) if it.kv_layer.is_some()))
    }

    /// Checks that all shapes agree and none is empty, so that a device can index without checks.
    pub fn validate(&self) -> Result<()> {
        let (vocab, hidden) = (self.vocab(), self.hidden());
        expect("embed_tokens", &self.embed_tokens, &[vocab, hidden])?;
        expect("norm", &self.norm.weight, &[hidden])?;
        expect("lm_head", &self.lm_head, &[vocab, hidden])?;
        self.join_streams.iter().try_for_each(|join| join.validate_join(hidden))?;
        self.layers.iter().enumerate().try_for_each(|(index, layer)| {
            self.validate_layer(layer, &self.layers[..index])
                .map_err(|error| Error::Invalid(format!("layer {index}: {error}")))
        })
    }

    fn validate_layer(&self, layer: &Layer, earlier: &[Layer]) -> Result<()> {
        let mixers = layer.blocks.iter().filter(|block| block.branch.operation.mixes_tokens());
        require(mixers.count() <= 1, "more than one block mixes tokens")?;
        layer.blocks.iter().try_for_each(|block| {
            match &block.residual {
                Residual::Add(_) => require(self.streams() == 1, "a block knows only one stream")?,
                Residual::Streams(connection) => {
                    connection.validate(self.streams(), self.hidden())?;
                }
            }
            self.validate_branch(&block.branch, earlier)
        })
    }

    fn validate_branch(&self, branch: &Branch, earlier: &[Layer]) -> Result<()> {
        let (vocab, hidden) = (self.vocab(), self.hidden());
        let mut norms = branch.norm.iter().chain(&branch.post_norm);
        norms.try_for_each(|norm| expect("a norm", &norm.weight, &[hidden]))?;
        let source = branch.operation.source_layer().and_then(|layer| earlier.get(layer)?.mixer());
        match &branch.operation {
            Operation::Attention(attention) => attention.validate(hidden, source),
            Operation::LatentAttention(attention) => attention.validate(hidden, source),
            Operation::CompressedAttention(attention) => attention.validate(hidden),
            Operation::GatedDeltaNet(delta) => delta.validate(hidden),
            Operation::Mamba2(mamba) => mamba.validate(hidden),
            Operation::Mlp(mlp) => mlp.validate(hidden),
            Operation::Moe(moe) => moe.validate(vocab, hidden),
            Operation::PerLayerInput(input) => input.validate(vocab, hidden),
            Operation::Sum(branches) => branches.iter().try_for_each(|branch| {
                require(!branch.operation.mixes_tokens(), "a sum's branch mixes tokens")?;
                self.validate_branch(branch, earlier)
            }),
        }
    }
}

impl Layer {
    /// The operation in which tokens see each other.
    pub fn mixer(&self) -> Option<&Operation> {
        self.blocks.iter().map(|block| &block.branch.operation).find(|it| it.mixes_tokens())
    }
}

impl<const N: usize> From<[Block; N]> for Layer {
    fn from(blocks: [Block; N]) -> Self {
        Self { blocks: blocks.into(), scale: 1.0 }
    }
}

impl Block {
    /// The usual block: `hidden += operation(norm(hidden))`.
    pub fn new(norm: RmsNorm, operation: Operation) -> Self {
        Branch { norm: Some(norm), operation, post_norm: None }.into()
    }
}

impl From<Branch> for Block {
    fn from(branch: Branch) -> Self {
        Self { branch, residual: Residual::Add(1.0) }
    }
}

impl Operation {
    /// Whether a token's result depends on the tokens before it.
    pub(crate) fn mixes_tokens(&self) -> bool {
        !matches!(self, Self::Mlp(_) | Self::Moe(_) | Self::PerLayerInput(_) | Self::Sum(_))
    }

    fn head_steps(&self) -> Vec<&HeadStep> {
        let mut heads = Vec::new();
        let mut steps = Vec::new();
        match self {
            Self::Attention(Attention { q, k, v, indexer, .. }) => {
                heads.extend([q, k, v]);
                heads.extend(indexer.iter().flat_map(|indexer| [&indexer.q, &indexer.k]));
            }
            Self::LatentAttention(it) => {
                heads.extend(it.q_latent.iter().chain([&it.q, &it.latent, &it.k_rope]));
                if let Selection::Indexer(indexer) = &it.selection {
                    heads.extend([&indexer.q, &indexer.k]);
                }
            }
            Self::CompressedAttention(it) => {
                heads.extend([&it.q_latent, &it.q, &it.kv]);
                heads.extend(it.indexer.iter().map(|indexer| &indexer.q));
                let compressors = it.compressor.iter().chain(it.indexer.iter().map(|it| &it.k));
                steps.extend(compressors.flat_map(|it| &it.steps).chain(&it.output_steps));
            }
            _ => {}
        }
        heads.into_iter().flat_map(|heads| &heads.steps).chain(steps).collect()
    }

    /// The earlier layer whose keys and values, or whose selection of them, this uses.
    pub(crate) fn source_layer(&self) -> Option<usize> {
        match self {
            Self::Attention(attention) => attention.kv_layer,
            Self::LatentAttention(LatentAttention {
                selection: Selection::Shared(layer), ..
            }) => Some(*layer),
            _ => None,
        }
    }
}

fn require(holds: bool, otherwise: impl ToString) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(otherwise.to_string())) }
}
