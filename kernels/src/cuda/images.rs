//! Puts images' features, which come from the host, into the residual stream.

use super::driver::Address;
use super::ops::Ops;
use super::pass::Pass;
use super::weights::Weights;
use crate::{Batch, Features, Result};

/// Consecutive rows of the batch that stand for images.
pub struct ImageRows<'a> {
    first_row: usize,
    rows: usize,
    features: &'a Features,
    /// Where in the features they start.
    first_feature: usize,
}

impl<'a> ImageRows<'a> {
    /// All of a batch's, in runs of at most `max_rows`.
    pub fn of(batch: &'a Batch, max_rows: usize) -> Vec<Self> {
        let (mut all, mut start) = (Vec::new(), 0);
        for sequence in &batch.sequences {
            if let Some(images) = &sequence.images {
                let mut first_feature = 0;
                for run in
                    images.tokens.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(max_rows))
                {
                    all.push(Self {
                        first_row: start + run[0],
                        rows: run.len(),
                        features: &images.features,
                        first_feature,
                    });
                    first_feature += run.len();
                }
            }
            start += sequence.tokens.len();
        }
        all
    }

    /// Replaces the tokens' embeddings.
    pub fn embed(&self, ops: &Ops, weights: &mut Weights, pass: &Pass) -> Result<()> {
        self.send(ops, weights, pass.hidden(self.first_row), &self.features.embeddings)
    }

    /// Adds the deep stack's features for a layer, if it has any.
    pub fn add_deepstack(
        &self,
        ops: &Ops,
        weights: &mut Weights,
        pass: &Pass,
        layer: usize,
    ) -> Result<()> {
        let Some(features) = self.features.deepstack.get(layer) else { return Ok(()) };
        let mut arena = pass.scratch;
        let copy = arena.take(4 * self.rows * ops.shape.hidden)?;
        self.send(ops, weights, copy, features)?;
        ops.add_rows(pass.hidden(self.first_row), copy, ops.shape.hidden, self.rows)
    }

    fn send(&self, ops: &Ops, weights: &mut Weights, to: Address, features: &[f32]) -> Result<()> {
        let width = ops.shape.hidden;
        weights.send_values(
            &ops.stream,
            to,
            &features[self.first_feature * width..][..self.rows * width],
        )
    }
}
