//! A loaded network, and the loop that takes a batch through its stages.

use std::sync::{Arc, Mutex};

use super::arena::Arena;
use super::driver::{Address, Context, Owned};
use super::head::Head;
use super::images::ImageRows;
use super::ops::Ops;
use super::pass::Pass;
use super::plan::{MAX_ROWS, MemoryPlan};
use super::stage::Work;
use super::tiles;
use super::tower::Tower;
use super::weights::Weights;
use crate::{
    Batch, Encoder, Error, Model, Network, Progress, Readout, Result, Scores, VisionTower,
};

pub struct Engine {
    network: Network,
    plan: MemoryPlan,
    state: Arc<Mutex<State>>,
}

/// What one batch, or one image, has to itself while it runs.
pub struct State {
    pub ops: Ops,
    pub weights: Weights,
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

/// Waits for the GPU to be free, and does `work` on it.
pub fn with_gpu<T>(state: &Mutex<State>, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
    let mut state = state.lock().map_err(|_| panicked())?;
    state.context.bind()?;
    let result = work(&mut state);
    if result.is_err() {
        // The next batch's copies assume that this work is over.
        state.ops.stream.drain()?;
    }
    result
}

pub fn panicked() -> Error {
    Error::Lost("an earlier batch panicked".into())
}

impl Engine {
    pub fn new(
        context: Arc<Context>,
        ops: Ops,
        network: Network,
        plan: MemoryPlan,
        pinned: usize,
    ) -> Result<Self> {
        let activations = context.allocate(plan.activations)?;
        let weights = Weights::new(&context, &plan, pinned)?;
        let state =
            State { ops, weights, activations, activation_bytes: plan.activations, context };
        Ok(Self { network, plan, state: Arc::new(Mutex::new(state)) })
    }

    fn run(
        &self,
        state: &mut State,
        batch: &Batch,
        readouts: &[(usize, &Readout)],
    ) -> Result<Vec<Scores>> {
        let mut arena = state.arena();
        let (State { ops, weights, .. }, plan) = (state, &self.plan);
        let tokens: Vec<u32> =
            batch.sequences.iter().flat_map(|sequence| &sequence.tokens).copied().collect();

        ops.unpacked = arena.take(plan.footprint.unpacked)?;
        let ids = arena.put(&ops.stream, tokens.iter().copied())?;
        let max_rows = plan.footprint.max_rows(plan.activations, tokens.len()).min(MAX_ROWS);
        let pass = Pass::new(ops, arena, batch, self.network.ropes().next(), max_rows)?;
        match weights.table() {
            Some((base, table)) => ops.embed(pass.hidden(0), ids, tokens.len(), &table, base)?,
            None => weights.send_rows(
                &ops.stream,
                pass.hidden(0),
                &self.network.embed_tokens,
                &tokens,
            )?,
        }

        // Scratch has room for a chunk in bf16, and so for half of one in fp32.
        let images = ImageRows::of(batch, max_rows / 2);
        images.iter().try_for_each(|rows| rows.embed(ops, weights, &pass))?;

        // Once tokens no longer see each other, only the rows that are read out still matter.
        let last_mixer = plan.stages.iter().rposition(|stage| matches!(stage.work, Work::Mixer(_)));
        let all_rows: Vec<_> = pass.chunks.iter().map(|chunk| chunk.rows.clone()).collect();
        let read_rows = tiles::covering(readouts.iter().map(|&(row, _)| row).collect());
        let read_rows: Vec<_> =
            read_rows.into_iter().flat_map(|rows| tiles::chunks(rows, max_rows)).collect();
        let mut head = None;
        for (index, stage) in plan.stages.iter().enumerate() {
            let base = weights.acquire(index, stage, &ops.stream)?;
            match &stage.work {
                Work::Mixer(block) => block.run(ops, &pass, base)?,
                Work::FeedForward(block) => {
                    let chunks = if Some(index) < last_mixer { &all_rows } else { &read_rows };
                    chunks.iter().try_for_each(|rows| block.run(ops, &pass, rows.clone(), base))?;
                }
                Work::Head(slice) => {
                    let head = match &head {
                        Some(head) => head,
                        None => &*head.insert(Head::new(
                            ops,
                            pass.scratch,
                            readouts,
                            batch.top.min(self.network.vocab()),
                        )?),
                    };
                    head.run(ops, pass.hidden(0), slice, base)?;
                }
            }
            weights.release(index, &ops.stream)?;
            if let Some(layer) = stage.ends_layer {
                images
                    .iter()
                    .try_for_each(|rows| rows.add_deepstack(ops, weights, &pass, layer))?;
            }
        }
        head.map_or(Ok(Vec::new()), |head| head.finish(ops))
    }
}

impl Model for Engine {
    fn score_with(&self, batch: &Batch, _: Progress) -> Result<Vec<Vec<Scores>>> {
        batch.validate(&self.network)?;
        let (tokens, limit) = (batch.tokens(), self.max_batch_tokens());
        if tokens > limit {
            return Err(Error::Invalid(format!(
                "{tokens} tokens are more than the {limit} that fit the GPU memory budget"
            )));
        }
        let (mut readouts, mut first_row) = (Vec::new(), 0);
        for sequence in &batch.sequences {
            readouts.extend(
                sequence.readouts.iter().map(|readout| (first_row + readout.position, readout)),
            );
            first_row += sequence.tokens.len();
        }

        let mut scores = Vec::new().into_iter();
        if !readouts.is_empty() {
            scores = with_gpu(&self.state, |state| self.run(state, batch, &readouts))?.into_iter();
        }
        Ok(batch
            .sequences
            .iter()
            .map(|sequence| scores.by_ref().take(sequence.readouts.len()).collect())
            .collect())
    }

    fn load_tower(&self, tower: VisionTower) -> Result<Box<dyn Encoder>> {
        Ok(Box::new(Tower::new(tower, self.state.clone())?))
    }

    fn max_batch_tokens(&self) -> usize {
        self.plan.max_tokens()
    }
}
