//! The way from tokens to the last hidden state.
//!
//! Sequences lie end to end, and all of them go through one block before any meets the next. So
//! scoring reads one block's weights at a time, and holds the keys and values of one layer and of
//! those that a later one shares, however deep the model is.

use super::matrix::{Matrix, reserve};
use super::pass::{Extension, PASS_ROWS, Pass, State, image_rows};
use super::{Cores, CpuModel};
use crate::{Block, Branch, Error, Network, Operation, Progress, Residual, Result, Rounding};

/// Rows per pass through experts, each of which gets only a few of them.
const EXPERT_PASS_ROWS: usize = 4096;

/// For one layer, the state of each sequence, and that of the earlier layer that it draws on.
pub struct States<'a> {
    pub layer: usize,
    pub own: &'a mut [State],
    pub source: &'a [State],
}

impl CpuModel {
    /// The residual streams after the last layer, a row for each token.
    pub fn forward(
        &self,
        sequences: &mut [Extension],
        rounding: Rounding,
        progress: Progress,
    ) -> Result<Matrix> {
        let network = &*self.network;
        let mut hidden = embed(network, sequences)?;
        let mut states = vec![vec![State::default(); sequences.len()]; network.layers.len()];
        swap_cached(sequences, &mut states);
        let is_kept = sequences.iter().any(|sequence| sequence.cache.is_some());
        let sources: Vec<_> =
            network.layers.iter().map(|layer| layer.mixer()?.source_layer()).collect();

        let passes = [PASS_ROWS, EXPERT_PASS_ROWS].map(|rows| Pass::cut(sequences, rows, rounding));
        for (index, layer) in network.layers.iter().enumerate() {
            let (earlier, later) = states.split_at_mut(index);
            let source = sources[index].map_or(&[][..], |source| &earlier[source]);
            let mut layer_states = States { layer: index, own: &mut later[0], source };
            for block in &layer.blocks {
                for pass in &passes[usize::from(has_experts(&block.branch))] {
                    if progress(index as f32 / network.layers.len() as f32).is_break() {
                        return Err(Error::Cancelled);
                    }
                    let rows = hidden.select(pass.rows.clone());
                    let rows =
                        self.cores.lock().block(rows, block, network, pass, &mut layer_states)?;
                    hidden.set(pass.rows.start, &rows.values);
                }
            }
            hidden.scale(layer.scale);
            for (row, images, nth) in image_rows(sequences) {
                if let Some(features) = images.features.deepstack.get(index) {
                    hidden.add(row, &features[nth * hidden.width..][..hidden.width]);
                }
            }
            for done in [Some(index), sources[index]].into_iter().flatten() {
                if !is_kept && !sources[index + 1..].contains(&Some(done)) {
                    states[done].clear();
                }
            }
        }

        drop(passes);
        swap_cached(sequences, &mut states);
        for Extension { tokens, cache, .. } in sequences {
            cache.iter_mut().for_each(|cache| cache.tokens += tokens.len());
        }
        Ok(hidden)
    }
}

impl Cores {
    fn block(
        &mut self,
        mut hidden: Matrix,
        Block { branch, residual }: &Block,
        network: &Network,
        pass: &Pass,
        states: &mut States,
    ) -> Result<Matrix> {
        match residual {
            Residual::Add(factor) => {
                let mut update = self.branch(&hidden, branch, network, pass, states)?;
                update.scale(*factor);
                hidden.add(0, &update.values);
                Ok(hidden)
            }
            Residual::Streams(connection) => {
                self.hyper_connection(&hidden, connection, |cores, x| {
                    cores.branch(x, branch, network, pass, states)
                })
            }
        }
    }

    fn branch(
        &mut self,
        input: &Matrix,
        branch: &Branch,
        network: &Network,
        pass: &Pass,
        states: &mut States,
    ) -> Result<Matrix> {
        let step = pass.rounding.inputs;
        let x = self.normalized(input.clone(), branch.norm.as_ref());
        let x = &match branch.operation {
            Operation::Moe(_) | Operation::Sum(_) => x,
            _ => x.coarsened(step),
        };
        let y = match &branch.operation {
            Operation::Attention(attention) => self.attention(x, attention, pass, states)?,
            Operation::LatentAttention(it) => self.latent_attention(x, it, pass, states)?,
            Operation::CompressedAttention(it) => {
                self.compressed_attention(x, it, pass, states.own)?
            }
            Operation::GatedDeltaNet(delta) => self.gated_delta_net(x, delta, pass, states.own),
            Operation::Mamba2(mamba) => self.mamba2(x, mamba, pass, states.own),
            Operation::Mlp(mlp) => self.mlp(x, mlp, step),
            Operation::Moe(moe) => self.moe(input, x, moe, pass, states.layer)?,
            Operation::PerLayerInput(it) => {
                self.per_layer_input(x, it, &network.embed_tokens, &pass.tokens)
            }
            Operation::Sum(branches) => {
                let mut sum = Matrix::zeros(x.height(), x.width);
                for branch in branches {
                    sum.add(0, &self.branch(x, branch, network, pass, states)?.values);
                }
                sum
            }
        };
        Ok(self.normalized(y, branch.post_norm.as_ref()))
    }
}

fn has_experts(branch: &Branch) -> bool {
    match &branch.operation {
        Operation::Sum(branches) => branches.iter().any(has_experts),
        operation => matches!(operation, Operation::Moe(_)),
    }
}

fn embed(network: &Network, sequences: &[Extension]) -> Result<Matrix> {
    let tokens = || sequences.iter().flat_map(|sequence| sequence.tokens);
    let width = network.hidden();
    let mut hidden = Matrix::zeros(0, network.streams() * width);
    let size = tokens().count() * hidden.width;
    reserve(&mut hidden.values, size)?;
    hidden.values.resize(size, 0.0);
    for (row, &id) in hidden.rows_mut().zip(tokens()) {
        row.chunks_exact_mut(width)
            .for_each(|it| network.embed_tokens.read(id as usize * width, it));
    }
    hidden.scale(network.embed_scale);
    for (row, images, nth) in image_rows(sequences) {
        hidden.set(row, &images.features.embeddings[nth * width..][..width]);
    }
    Ok(hidden)
}

fn swap_cached(sequences: &mut [Extension], states: &mut [Vec<State>]) {
    for (index, sequence) in sequences.iter_mut().enumerate() {
        let cached = sequence.cache.iter_mut().flat_map(|cache| &mut cache.layers);
        cached.zip(&mut *states).for_each(|(it, layer)| std::mem::swap(it, &mut layer[index]));
    }
}
