//! A vision tower, which runs between a language model's batches, in the memory of their activations.
//!
//! It allocates nothing, so it can't exceed the budget. Its weights are copied in for each image,
//! a step at a time.

mod run;

use std::sync::{Arc, Mutex};

use self::run::Run;
use super::blob::{Blob, Vector};
use super::engine::{self, State};
use super::launch::Module;
use super::stage::{Builder, Projection};
use super::support::{self, Shape};
use crate::{Encoder, Features, LayerNorm, Merger, Patches, Result, VisionLayer, VisionTower};

pub struct Tower {
    tower: VisionTower,
    shape: Shape,
    steps: Vec<(Blob, Step)>,
    /// Locked only by whoever holds `state`.
    module: Mutex<Module>,
    state: Arc<Mutex<State>>,
}

/// What a step computes, and where in its blob the weights lie.
enum Step {
    Embed { projection: Projection, positions: Vector },
    Attention { norm: Norm, qkv: Projection, out: Projection },
    Mlp(Mlp),
    Merge(Mlp),
}

struct Mlp {
    norm: Norm,
    fc1: Option<Projection>,
    fc2: Projection,
}

struct Norm {
    weight: Vector,
    bias: Vector,
    eps: f32,
    width: usize,
}

impl Tower {
    pub fn new(tower: VisionTower, state: Arc<Mutex<State>>) -> Result<Self> {
        tower.validate()?;
        let (shape, module) = engine::with_gpu(&state, |State { ops, context, .. }| {
            let shape = support::supported_tower(&tower, ops.shape.exact)?;
            Ok((shape, ops.another_module(context, &shape)?))
        })?;
        Ok(Self { steps: steps(&tower, &shape), tower, shape, module: Mutex::new(module), state })
    }
}

impl Encoder for Tower {
    fn encode(&self, patches: Patches) -> Result<Features> {
        self.tower.validate_patches(&patches)?;
        engine::with_gpu(&self.state, |state| {
            let module = self.module.lock().map_err(|_| engine::panicked())?;
            let mut deepstack = Run::all_steps(self, &module, state, patches)?;
            Ok(Features { embeddings: deepstack.pop().unwrap_or_default(), deepstack })
        })
    }
}

/// The last is the main merger.
fn steps(tower: &VisionTower, shape: &Shape) -> Vec<(Blob, Step)> {
    let step = |lay_out: &dyn Fn(&mut Builder) -> Step| {
        let mut builder = Builder::new(shape);
        let step = lay_out(&mut builder);
        (builder.blob, step)
    };
    let merge = |Merger { norm, fc1, fc2 }: &Merger| {
        step(&|builder| {
            Step::Merge(Mlp {
                norm: Norm::new(builder, norm),
                fc1: fc1.as_ref().map(|fc1| builder.joined(&[fc1])),
                fc2: builder.joined(&[fc2]),
            })
        })
    };

    let mut steps = vec![step(&|builder| Step::Embed {
        projection: builder.joined(&[&tower.patch_embed]),
        positions: builder.blob.vector(&tower.position_embedding),
    })];
    for (index, layer) in tower.layers.iter().enumerate() {
        let VisionLayer { norm1, qkv, out_proj, norm2, fc1, fc2 } = layer;
        steps.push(step(&|builder| Step::Attention {
            norm: Norm::new(builder, norm1),
            qkv: builder.joined(&qkv.each_ref()),
            out: builder.joined(&[out_proj]),
        }));
        steps.push(step(&|builder| {
            Step::Mlp(Mlp {
                norm: Norm::new(builder, norm2),
                fc1: Some(builder.joined(&[fc1])),
                fc2: builder.joined(&[fc2]),
            })
        }));
        let mergers = tower.deepstack.iter().filter(|(after, _)| *after == index);
        steps.extend(mergers.map(|(_, merger)| merge(merger)));
    }
    steps.push(merge(&tower.merger));
    steps
}

impl Norm {
    fn new(builder: &mut Builder, LayerNorm { weight, bias, eps }: &LayerNorm) -> Self {
        let (width, blob) = (weight.elements(), &mut builder.blob);
        Self { weight: blob.vector(weight), bias: blob.vector(bias), eps: *eps, width }
    }
}
