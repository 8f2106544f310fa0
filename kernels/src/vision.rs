//! A vision tower as a family describes it, and how its output enters a prompt.

use crate::network::expect;
use crate::{Error, Linear, Network, Result, Tensor};

/// A vision transformer, with the projection that turns squares of its patches into tokens.
#[derive(Clone, Debug)]
pub struct VisionTower {
    /// `[width, values in a patch]`: the patch convolution, flattened.
    pub patch_embed: Linear,
    /// `[side * side, width]`, stretched bilinearly over an image from corner to corner.
    pub position_embedding: Tensor,
    /// Axial RoPE: a head's frequencies are these for the row, then for the column. May be empty.
    pub inv_freq: Vec<f32>,
    /// Attention heads, which share the width evenly.
    pub heads: usize,
    /// Applied in order.
    pub layers: Vec<VisionLayer>,
    /// The side of the square of patches that makes one token.
    pub merge_size: usize,
    /// Applied after the last layer.
    pub merger: Merger,
    /// More mergers, each applied after the layer with its index. The indices ascend.
    pub deepstack: Vec<(usize, Merger)>,
}

/// `x += out_proj(attend(norm1(x)))` with every patch seeing all, then `x += fc2(gelu(fc1(norm2(x))))`.
///
/// This GELU is the approximation by tanh.
#[derive(Clone, Debug)]
pub struct VisionLayer {
    /// Before attention.
    pub norm1: LayerNorm,
    /// The projections to queries, keys and values, each `[width, width]`.
    pub qkv: [Linear; 3],
    /// `[width, width]`.
    pub out_proj: Linear,
    /// Before the MLP.
    pub norm2: LayerNorm,
    /// `[intermediate, width]`.
    pub fc1: Linear,
    /// `[width, intermediate]`.
    pub fc2: Linear,
}

/// `fc2(gelu(fc1(norm(x))))` on a square's patches laid end to end. This GELU is the exact one.
#[derive(Clone, Debug)]
pub struct Merger {
    /// As wide as a patch or as a whole square, and applied to each of those.
    pub norm: LayerNorm,
    /// Square. Without it there is no GELU either.
    pub fc1: Option<Linear>,
    /// To the language model's width.
    pub fc2: Linear,
}

/// `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    /// One factor per element.
    pub weight: Tensor,
    /// One term per element.
    pub bias: Tensor,
    /// `layer_norm_eps`.
    pub eps: f32,
}

/// An image or a tile, cut up. The squares go row by row, and so do the patches within each.
#[derive(Clone, Copy, Debug)]
pub struct Patches<'a> {
    /// `[rows * columns, values in a patch]`.
    pub values: &'a [f32],
    /// A multiple of the merge size.
    pub rows: usize,
    /// A multiple of the merge size.
    pub columns: usize,
}

/// What a tower makes of patches. Each matrix is `[tokens, hidden]`.
#[derive(Clone, Debug, Default)]
pub struct Features {
    /// These take the place of the tokens' embeddings.
    pub embeddings: Vec<f32>,
    /// The one at `i` is added to those tokens after layer `i`, which is after block `2i + 1`.
    pub deepstack: Vec<Vec<f32>>,
}

/// The images in a sequence.
#[derive(Clone, Debug)]
pub struct Images {
    /// The indices of the tokens that stand for images, ascending.
    pub tokens: Vec<usize>,
    /// A row for each of those.
    pub features: Features,
    /// Without it, a token's position is its index, as in text.
    pub mrope: Option<Mrope>,
}

/// Rotary positions on three axes: time, row and column. Masks still go by a token's index.
#[derive(Clone, Debug)]
pub struct Mrope {
    /// For each token of the sequence.
    pub positions: Vec<[usize; 3]>,
    /// For each of the network's frequencies, the axis that it follows.
    pub axes: Vec<usize>,
}

/// A vision tower on a device.
pub trait Encoder: Send + Sync {
    /// Runs the tower on one image or tile.
    fn encode(&self, patches: Patches) -> Result<Features>;
}

impl VisionTower {
    /// The width of the residual stream.
    pub fn width(&self) -> usize {
        self.patch_embed.outputs()
    }

    /// How many values a patch has.
    pub fn patch_values(&self) -> usize {
        self.patch_embed.weight.shape().get(1).copied().unwrap_or(0)
    }

    /// The side of the grid of learned positions.
    pub fn side(&self) -> usize {
        self.position_embedding.shape().first().map_or(0, |positions| positions.isqrt())
    }

    /// Checks that all shapes agree and none is empty, so that a device can index without checks.
    pub(crate) fn validate(&self) -> Result<()> {
        let (width, heads) = (self.width(), self.heads);
        self.patch_embed.validate("the patch embedding", width, self.patch_values())?;
        expect("the position embedding", &self.position_embedding, &[self.side().pow(2), width])?;
        if !width.is_multiple_of(heads) || 4 * self.inv_freq.len() > width / heads {
            return Err(Error::Invalid(format!("{heads} heads don't fit a tower of {width}")));
        }
        for VisionLayer { norm1, qkv, out_proj, norm2, fc1, fc2 } in &self.layers {
            norm1.validate(width)?;
            norm2.validate(width)?;
            for projection in qkv.iter().chain([out_proj]) {
                projection.validate("a tower's attention", width, width)?;
            }
            fc1.validate("a tower's fc1", fc1.outputs(), width)?;
            fc2.validate("a tower's fc2", width, fc1.outputs())?;
        }
        let layers = self.deepstack.iter().map(|(layer, _)| *layer);
        if !layers.chain([self.layers.len()]).is_sorted_by(|a, b| a < b) {
            return Err(Error::Invalid(
                "the deep stack must name layers in ascending order".into(),
            ));
        }
        let merged = width.saturating_mul(self.merge_size).saturating_mul(self.merge_size);
        let mergers = self.deepstack.iter().map(|(_, merger)| merger);
        mergers.chain([&self.merger]).try_for_each(|Merger { norm, fc1, fc2 }| {
            norm.validate(width).or_else(|_| norm.validate(merged))?;
            fc1.iter().try_for_each(|fc1| fc1.validate("a merger's fc1", merged, merged))?;
            fc2.validate("a merger's fc2", self.merger.fc2.outputs(), merged)
        })
    }

    /// Checks that patches are of the kind that this tower takes.
    pub(crate) fn validate_patches(
        &self,
        &Patches { values, rows, columns }: &Patches,
    ) -> Result<()> {
        let merges = |side: usize| side > 0 && side.is_multiple_of(self.merge_size);
        let size = rows.saturating_mul(columns).saturating_mul(self.patch_values());
        if merges(rows) && merges(columns) && values.len() == size {
            return Ok(());
        }
        let count = values.len();
        Err(Error::Invalid(format!(
            "{count} values in {rows}×{columns} patches don't fit the vision tower"
        )))
    }
}

impl Patches<'_> {
    /// The row and column of the patch at `index`, with squares of `merge` a side.
    pub(crate) fn place(&self, index: usize, merge: usize) -> [usize; 2] {
        let (square, within, across) =
            (index / merge.pow(2), index % merge.pow(2), self.columns / merge);
        [square / across * merge + within / merge, square % across * merge + within % merge]
    }
}

impl LayerNorm {
    fn validate(&self, width: usize) -> Result<()> {
        expect("a LayerNorm", &self.weight, &[width])?;
        expect("a LayerNorm's bias", &self.bias, &[width])
    }
}

impl Images {
    /// Checks the images of a sequence of `length` tokens against a network's sizes.
    pub(crate) fn validate(&self, length: usize, network: &Network) -> Result<()> {
        let hidden = network.hidden();
        let Features { embeddings, deepstack } = &self.features;
        let fits = network.streams() == 1
            && self.tokens.iter().chain([&length]).is_sorted_by(|a, b| a < b)
            && deepstack
                .iter()
                .chain([embeddings])
                .all(|rows| rows.len() == self.tokens.len() * hidden)
            && self.mrope.as_ref().is_none_or(|Mrope { positions, axes }| {
                positions.len() == length
                    && network.ropes().all(|rope| rope.inv_freq.len() == axes.len())
                    && axes.iter().all(|&axis| axis < 3)
            });
        if fits {
            Ok(())
        } else {
            Err(Error::Invalid("a prompt's images don't fit its tokens or the network".into()))
        }
    }
}
