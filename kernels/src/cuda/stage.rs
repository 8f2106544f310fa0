//! A network as a list of stages: the units in which weights are kept on the GPU or copied to it.

use super::blob::{Blob, Matrix, Vector};
use super::blocks::{self, FeedForward, Mixer};
use super::driver::Address;
use super::head::HeadSlice;
use super::support::{Shape, VECTOR};
use crate::{Linear, Network, Result, RmsNorm};

pub struct Stage {
    pub blob: Blob,
    pub work: Work,
    /// The index of the layer that is complete after it.
    pub ends_layer: Option<usize>,
}

/// What a stage computes, and where in its blob the weights lie.
pub enum Work {
    Mixer(Box<dyn Mixer>),
    FeedForward(Box<dyn FeedForward>),
    Head(HeadSlice),
}

#[derive(Clone, Copy)]
pub struct Norm {
    pub weight: Vector,
    pub eps: f32,
}

pub struct Projection {
    pub matrix: Matrix,
    bias: Option<Vector>,
}

impl Projection {
    /// Null if there is none.
    pub fn bias(&self, base: Address) -> Address {
        self.bias.map_or(0, |bias| bias.at(base))
    }
}

/// Lays out a network's blocks. Those that can be cut are, into stages of about `stage_bytes`.
pub fn blocks(network: &Network, shape: &Shape, stage_bytes: usize) -> Vec<Stage> {
    let mut stages = Vec::new();
    for (index, layer) in network.layers.iter().enumerate() {
        stages.extend(layer.blocks.iter().flat_map(|it| blocks::stages(it, shape, stage_bytes)));
        stages.last_mut().into_iter().for_each(|last| last.ends_layer = Some(index));
    }
    stages
}

/// Lays out the head, in slices of at most `most` tokens.
pub fn head(network: &Network, shape: &Shape, most: usize) -> Result<Vec<Stage>> {
    let slice = |first_id: usize| {
        let rows = most.min(network.vocab() - first_id);
        let weight = network.lm_head.rows(first_id..first_id + rows)?;
        let mut builder = Builder::new(shape);
        let norm = builder.norm(&network.norm);
        let matrix = builder.blob.matrix(&[(&weight, rows)], shape.exact);
        Ok(builder.finish(Work::Head(HeadSlice { norm, matrix, first_id })))
    };
    (0..network.vocab()).step_by(most).map(slice).collect()
}

pub struct Builder {
    pub blob: Blob,
    exact: bool,
}

impl Builder {
    pub fn new(shape: &Shape) -> Self {
        Self { blob: Blob::default(), exact: shape.exact }
    }

    pub fn finish(self, work: Work) -> Stage {
        Stage { blob: self.blob, work, ends_layer: None }
    }

    pub fn norm(&mut self, norm: &RmsNorm) -> Norm {
        Norm { weight: self.blob.vector(&norm.weight), eps: norm.eps }
    }

    /// Projections of the same input become one product, each padded to a multiple of [`VECTOR`].
    pub fn joined(&mut self, linears: &[&Linear]) -> Projection {
        self.join(linears, self.exact)
    }

    /// Likewise, for a product that is exact at either precision.
    pub fn joined_exactly(&mut self, linears: &[&Linear]) -> Projection {
        self.join(linears, true)
    }

    fn join(&mut self, linears: &[&Linear], exact: bool) -> Projection {
        let height = |linear: &Linear| linear.weight.shape()[0].next_multiple_of(VECTOR);
        let weights: Vec<_> =
            linears.iter().map(|linear| (&linear.weight, height(linear))).collect();
        let biases: Vec<_> =
            linears.iter().map(|linear| (linear.bias.as_ref(), height(linear))).collect();
        Projection {
            matrix: self.blob.matrix(&weights, exact),
            bias: biases.iter().any(|(bias, _)| bias.is_some()).then(|| self.blob.vectors(&biases)),
        }
    }
}
