//! Multi-head latent attention, and the indexer that makes it sparse.

use super::attention::validate_softmax;
use super::{Heads, Linear, Operation, require};
use crate::Result;

/// Causal attention in which a head's key is `[k_nope, k_rope]`, and `kv_b_proj(latent)` gives each
/// head's `k_nope` and then its value.
#[derive(Clone, Debug)]
pub struct LatentAttention {
    /// One head, from which the queries are projected in place of the input.
    pub q_latent: Option<Heads>,
    /// The part for `k_nope`, and then the part for `k_rope`.
    pub q: Heads,
    /// One head.
    pub latent: Heads,
    /// One head, which all share.
    pub k_rope: Heads,
    /// `[heads * (nope_dim + value_dim), rank]`, without a bias.
    pub kv_b_proj: Linear,
    /// Multiplies `q · k` before the softmax.
    pub scale: f32,
    /// Which of the earlier tokens a query sees.
    pub selection: Selection,
    /// `[hidden, heads * value_dim]`.
    pub o_proj: Linear,
}

/// Which of the tokens up to its own a query sees.
#[derive(Clone, Debug)]
pub enum Selection {
    /// Every one.
    All,
    /// Those that rank first.
    Indexer(Box<Indexer<Heads>>),
    /// Those that this earlier layer's indexer chose.
    Shared(usize),
}

/// Ranks keys by `Σ weight · relu(q · k)` over its heads. Of equals, the first is chosen.
#[derive(Clone, Debug)]
pub struct Indexer<K> {
    /// Projected from what attention's own queries are.
    pub q: Heads,
    /// One head.
    pub k: K,
    /// `[heads, hidden]`.
    pub weights_proj: Linear,
    /// How many keys are seen.
    pub top_k: usize,
}

impl LatentAttention {
    /// The width of `k_nope`.
    pub(crate) fn nope_dim(&self) -> usize {
        self.q.dim.saturating_sub(self.k_rope.dim)
    }

    /// The width of a head's value.
    pub(crate) fn value_dim(&self) -> usize {
        (self.kv_b_proj.outputs() / self.q.count()).saturating_sub(self.nope_dim())
    }

    pub(super) fn validate(&self, hidden: usize, source: Option<&Operation>) -> Result<()> {
        self.q_latent.iter().try_for_each(|latent| latent.validate_single("q_a_proj", hidden))?;
        let q_inputs = self.q_latent.as_ref().map_or(hidden, |latent| latent.dim);
        self.q.validate("q_proj", q_inputs)?;
        self.latent.validate_single("kv_a_proj", hidden)?;
        self.k_rope.validate_single("kv_a_proj", hidden)?;
        let (heads, nope, value) = (self.q.count(), self.nope_dim(), self.value_dim());
        require(nope > 0 && self.kv_b_proj.bias.is_none(), "kv_b_proj gives no plain keys")?;
        self.kv_b_proj.validate("kv_b_proj", heads * (nope + value), self.latent.dim)?;
        validate_softmax(self.scale, None, heads)?;
        match &self.selection {
            Selection::All => {}
            Selection::Indexer(indexer) => {
                indexer.k.validate_single("the indexer's wk", hidden)?;
                indexer.validate(hidden, q_inputs, indexer.k.dim)?;
            }
            Selection::Shared(_) => require(
                matches!(
                    source,
                    Some(Operation::LatentAttention(Self { selection: Selection::Indexer(_), .. }))
                ),
                "no earlier layer has an indexer to share",
            )?,
        }
        self.o_proj.validate("o_proj", hidden, heads * value)
    }
}

impl<K> Indexer<K> {
    pub(super) fn validate(&self, hidden: usize, q_inputs: usize, key_dim: usize) -> Result<()> {
        self.q.validate("the indexer's wq_b", q_inputs)?;
        self.weights_proj.validate("weights_proj", self.q.count(), hidden)?;
        require(self.top_k > 0 && self.q.dim == key_dim, "the indexer's queries match no keys")
    }
}
