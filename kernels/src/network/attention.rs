//! Grouped-query attention.

use super::{Heads, Linear, Operation, expect, require};
use crate::{Result, Tensor};

/// Causal attention: `o_proj(softmax(scale * q · k) · v)`.
#[derive(Clone, Debug)]
pub struct Attention {
    /// Neighbouring heads share a head of `k` and of `v`.
    pub q: Heads,
    /// As wide as a head of `q`.
    pub k: Heads,
    /// As many and as wide as `k`.
    pub v: Heads,
    /// The earlier layer whose `k` and `v` these are, and which has computed them already.
    pub kv_layer: Option<usize>,
    /// Usually `head_dim^-0.5`.
    pub scale: f32,
    /// How many positions a query sees, its own included. `None` is all of them.
    pub sliding_window: Option<usize>,
    /// `[heads]`: one more score in each head's softmax, which has no value behind it.
    pub sinks: Option<Tensor>,
    /// Chooses the blocks of keys that a query sees, in place of a window.
    pub indexer: Option<BlockIndexer>,
    /// Its sigmoid multiplies the heads' outputs before `o_proj`.
    pub gate_proj: Option<Linear>,
    /// `[hidden, heads * head_dim]`.
    pub o_proj: Linear,
}

/// Ranks each block of positions by the largest `q · k` among those that the query may see.
#[derive(Clone, Debug)]
pub struct BlockIndexer {
    /// One head for each of attention's key heads.
    pub q: Heads,
    /// One head.
    pub k: Heads,
    /// Positions in a block.
    pub block_size: usize,
    /// How many blocks are seen.
    pub top_k: usize,
    /// How many of the latest blocks rank first.
    pub local_blocks: usize,
}

impl Attention {
    /// Attention to every earlier token, at the usual scale.
    pub fn new([q, k, v]: [Heads; 3], o_proj: Linear) -> Self {
        let scale = (q.dim as f64).powf(-0.5) as f32;
        let (kv_layer, sliding_window, sinks, indexer, gate_proj) = Default::default();
        Self { q, k, v, kv_layer, scale, sliding_window, sinks, indexer, gate_proj, o_proj }
    }

    pub(super) fn validate(&self, hidden: usize, source: Option<&Operation>) -> Result<()> {
        let Self { q, k, v, .. } = self;
        q.validate("q_proj", hidden)?;
        k.validate("k_proj", hidden)?;
        v.validate("v_proj", hidden)?;
        let (heads, kv_heads) = (q.count(), k.count());
        require(
            heads.is_multiple_of(kv_heads) && v.count() == kv_heads && [k.dim, v.dim] == [q.dim; 2],
            format_args!("{heads} heads can't share {kv_heads} key-value heads"),
        )?;
        validate_softmax(self.scale, self.sinks.as_ref(), heads)?;
        require(self.sliding_window != Some(0), "the sliding window is empty")?;
        let has_them = matches!(source, Some(Operation::Attention(source))
            if source.kv_layer.is_none() && (source.k.count(), source.k.dim) == (kv_heads, k.dim));
        require(self.kv_layer.is_none() || has_them, "no earlier layer has its keys and values")?;
        if let Some(indexer) = &self.indexer {
            require(self.sliding_window.is_none(), "an indexer has a sliding window")?;
            indexer.validate(hidden, kv_heads)?;
        }
        let width = q.proj.outputs();
        self.gate_proj.iter().try_for_each(|gate| gate.validate("the gate", width, hidden))?;
        self.o_proj.validate("o_proj", hidden, width)
    }
}

impl BlockIndexer {
    fn validate(&self, hidden: usize, kv_heads: usize) -> Result<()> {
        self.q.validate("the indexer's q_proj", hidden)?;
        self.k.validate_single("the indexer's k_proj", hidden)?;
        require(
            self.q.count() == kv_heads && self.q.dim == self.k.dim,
            format_args!("the indexer needs a head for each of the {kv_heads} key-value heads"),
        )?;
        require(
            self.block_size > 0 && self.top_k >= self.local_blocks.max(1),
            "the indexer has no room for its local blocks",
        )
    }
}

pub(super) fn validate_softmax(scale: f32, sinks: Option<&Tensor>, heads: usize) -> Result<()> {
    require(scale.is_normal() && scale > 0.0, format_args!("attention's scale is {scale}"))?;
    sinks.iter().try_for_each(|sinks| expect("sinks", sinks, &[heads]))
}
