//! A loaded network, and the turns that batches and images take on it.

mod run;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::arena::Arena;
use super::driver::{Address, Context, Owned};
use super::ops::Ops;
use super::packing::Packing;
use super::plan::{MemoryPlan, Sizes};
use super::tower::Tower;
use super::weights::Weights;
use crate::{Batch, Encoder, Error, Model, Network, Progress, Result, Scores, VisionTower};

pub struct Engine {
    network: Network,
    plan: MemoryPlan,
    state: Arc<Mutex<State>>,
}

/// What one batch, or one image, has to itself while it runs.
pub struct State {
    pub ops: Ops,
    weights: Weights,
    activations: Owned<Address>,
    activation_bytes: usize,
    pub context: Arc<Context>,
}

impl State {
    /// All the memory for activations. Nothing in it lasts from one turn to the next.
    pub fn arena(&self) -> Arena {
        #[cfg(test)]
        super::tests::poison(&self.ops.stream, self.activations.raw(), self.activation_bytes);
        Arena::new(self.activations.raw(), self.activation_bytes)
    }
}

/// Waits for the GPU to be free and rested, and does `work` on it.
pub fn with_gpu<T>(state: &Mutex<State>, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
    let state = &mut *state.lock().map_err(|_| Error::Lost("an earlier batch panicked".into()))?;
    state.context.bind()?;
    state.ops.pacer.begin(&state.ops.stream);
    let result = work(state);
    if result.is_err() {
        // The next batch's copies assume that this work is over.
        state.ops.stream.drain()?;
    }
    state.ops.pacer.end(&state.ops.stream);
    result
}

impl Engine {
    pub fn new(
        context: Arc<Context>,
        mut ops: Ops,
        network: Network,
        plan: MemoryPlan,
        pinned: usize,
    ) -> Result<Self> {
        let activations = context.allocate(plan.activations)?;
        let weights = Weights::new(&context, &mut ops.staging, &plan, pinned)?;
        let state =
            State { ops, weights, activations, activation_bytes: plan.activations, context };
        Ok(Self { network, plan, state: Arc::new(Mutex::new(state)) })
    }

    /// With shared prefixes, if there is room for their branches. Only prompts that are `plain` text share.
    fn pack(&self, prompts: &[&[u32]], plain: impl Fn(usize) -> bool) -> Option<(Packing, Sizes)> {
        let (network, MemoryPlan { footprint, activations, .. }) = (&self.network, &self.plan);
        let mut limits: Vec<_> =
            network.ropes().filter_map(|rope| Some(rope.long.as_ref()?.0)).collect();
        limits.dedup();
        // Keys that a later layer reads must not be written over.
        let can_share = !network.shares_keys();
        [can_share, false].into_iter().find_map(|shares| {
            let packing = Packing::new(prompts, |a, b| {
                let is_same =
                    |&limit: &usize| (prompts[a].len() > limit) == (prompts[b].len() > limit);
                shares && plain(a) && plain(b) && limits.iter().all(is_same)
            });
            let sizes = footprint.sizes(*activations, packing.rows(), packing.branches.len())?;
            Some((packing, sizes))
        })
    }
}

impl Model for Engine {
    fn score_with(&self, batch: &Batch, progress: Progress) -> Result<Vec<Vec<Scores>>> {
        batch.validate(&self.network)?;
        let prompts: Vec<_> = batch.sequences.iter().map(|it| it.tokens.as_slice()).collect();
        let packed = self.pack(&prompts, |index| {
            let sequence = &batch.sequences[index];
            sequence.images.is_none() && sequence.routes.is_none()
        });
        let (packing, sizes) = packed.ok_or_else(|| {
            let (tokens, limit) = (batch.tokens(), self.max_batch_tokens());
            Error::Invalid(format!(
                "{tokens} tokens are more than the {limit} that fit the GPU memory budget"
            ))
        })?;
        if batch.sequences.iter().all(|sequence| sequence.readouts.is_empty()) {
            return Ok(vec![Vec::new(); prompts.len()]);
        }
        with_gpu(&self.state, |state| run::batch(self, state, batch, (&packing, sizes), progress))
    }

    fn max_batch_tokens(&self) -> usize {
        self.plan.max_tokens()
    }

    fn tokens_to_compute(&self, prompts: &[&[u32]]) -> Option<usize> {
        self.pack(prompts, |_| true).map(|(packing, _)| packing.rows())
    }

    fn host_bytes(&self, tokens: usize) -> usize {
        let footprint = &self.plan.footprint;
        let spills =
            footprint.sizes(self.plan.activations, tokens, 0).is_some_and(|it| it.window < tokens);
        usize::from(spills) * footprint.hidden.bytes(tokens)
    }

    fn rest(&self) {
        if let Ok(rested_at) = self.state.lock().map(|state| state.ops.pacer.rested_at()) {
            std::thread::sleep(rested_at.saturating_duration_since(Instant::now()));
        }
    }

    fn load_tower(&self, tower: VisionTower) -> Result<Box<dyn Encoder>> {
        Ok(Box::new(Tower::new(tower, self.state.clone())?))
    }
}
