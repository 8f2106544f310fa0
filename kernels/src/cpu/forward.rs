//! The way from tokens to the last hidden state.
//!
//! Sequences lie end to end, and all of them go through one block before any meets the next. So
//! scoring holds the keys and values of one block only, however deep the model is.

use std::ops::Range;

use super::CpuModel;
use super::attention::KvHead;
use super::delta::RecurrentState;
use super::matrix::{Matrix, reserve};
use super::rope::Rotations;
use crate::{Block, Images, Network, Result};

/// Rows per pass: enough to pay for widening the weights, and few enough to stay in the caches.
pub const PASS_ROWS: usize = 256;

/// Tokens to add to a sequence. Without a cache it starts empty and is forgotten afterwards.
pub struct Extension<'a> {
    pub tokens: &'a [u32],
    pub images: Option<&'a Images>,
    pub cache: Option<&'a mut Cache>,
}

/// What a sequence remembers of its tokens.
pub struct Cache {
    tokens: usize,
    blocks: Vec<State>,
}

/// What one block remembers of one sequence. It starts empty, and a block fills what it needs.
#[derive(Clone, Default)]
pub struct State {
    pub kv_heads: Vec<KvHead>,
    pub delta: RecurrentState,
}

/// Rows that go through a block together.
pub struct Pass {
    rows: Range<usize>,
    pub spans: Vec<Span>,
    pub rotations: Rotations,
}

/// The part of a pass that belongs to one sequence.
pub struct Span {
    pub sequence: usize,
    /// Counted from the start of the pass.
    pub rows: Range<usize>,
    /// The first row's position in its sequence.
    pub position: usize,
}

impl Cache {
    pub fn new(network: &Network) -> Self {
        Self { tokens: 0, blocks: vec![State::default(); network.blocks.len()] }
    }
}

impl CpuModel {
    /// The residual stream after the last block, a row for each token.
    pub fn forward(&self, sequences: &mut [Extension]) -> Result<Matrix> {
        let network = &*self.network;
        let mut hidden = embed(network, sequences)?;
        let passes = passes(network, sequences);
        for (index, block) in network.blocks.iter().enumerate() {
            let mut states = vec![State::default(); sequences.len()];
            swap_cached(sequences, index, &mut states);
            for pass in &passes {
                let update =
                    self.apply(block, hidden.select(pass.rows.clone()), pass, &mut states)?;
                hidden.add(pass.rows.start, &update.values);
            }
            swap_cached(sequences, index, &mut states);
            if index % 2 == 1 {
                for (row, images, nth) in image_rows(sequences) {
                    if let Some(features) = images.features.deepstack.get(index / 2) {
                        hidden.add(row, &features[nth * hidden.width..][..hidden.width]);
                    }
                }
            }
        }
        for Extension { tokens, cache, .. } in sequences {
            cache.iter_mut().for_each(|cache| cache.tokens += tokens.len());
        }
        Ok(hidden)
    }

    fn apply(
        &self,
        block: &Block,
        mut x: Matrix,
        pass: &Pass,
        states: &mut [State],
    ) -> Result<Matrix> {
        let mut cores = self.cores.lock();
        match block {
            Block::Attention(attention) => {
                cores.normalize(&mut x, &attention.norm);
                cores.attention(&x, attention, pass, states)
            }
            Block::GatedDeltaNet(delta) => {
                cores.normalize(&mut x, &delta.norm);
                Ok(cores.gated_delta_net(&x, delta, pass, states))
            }
            Block::Moe(moe) => {
                cores.normalize(&mut x, &moe.norm);
                Ok(cores.moe(&x, moe))
            }
            Block::GatedMlp(mlp) => {
                cores.normalize(&mut x, &mlp.norm);
                Ok(cores.gated_mlp(&x, [&mlp.gate_proj, &mlp.up_proj, &mlp.down_proj]))
            }
        }
    }
}

fn embed(network: &Network, sequences: &[Extension]) -> Result<Matrix> {
    let tokens = || sequences.iter().flat_map(|sequence| sequence.tokens);
    let mut hidden = Matrix::zeros(0, network.hidden());
    let size = tokens().count() * hidden.width;
    reserve(&mut hidden.values, size)?;
    hidden.values.resize(size, 0.0);
    for (row, &id) in hidden.rows_mut().zip(tokens()) {
        network.embed_tokens.read(id as usize * row.len(), row);
    }
    for (row, images, nth) in image_rows(sequences) {
        let embedding = &images.features.embeddings[nth * hidden.width..][..hidden.width];
        hidden.values[row * embedding.len()..][..embedding.len()].copy_from_slice(embedding);
    }
    Ok(hidden)
}

/// Each row that stands for an image, with its sequence's images and its own row in their features.
fn image_rows<'a>(sequences: &[Extension<'a>]) -> Vec<(usize, &'a Images, usize)> {
    let (mut rows, mut start) = (Vec::new(), 0);
    for &Extension { tokens, images, .. } in sequences {
        if let Some(images) = images {
            rows.extend(
                images.tokens.iter().enumerate().map(|(nth, token)| (start + token, images, nth)),
            );
        }
        start += tokens.len();
    }
    rows
}

fn passes(network: &Network, sequences: &[Extension]) -> Vec<Pass> {
    let mut places = Vec::new();
    for (sequence, Extension { tokens, cache, .. }) in sequences.iter().enumerate() {
        let past = cache.as_ref().map_or(0, |cache| cache.tokens);
        places.extend((past..past + tokens.len()).map(|position| (sequence, position)));
    }
    let pass = |(places, start): (&[(usize, usize)], usize)| {
        let mut spans: Vec<Span> = Vec::new();
        for (row, &(sequence, position)) in places.iter().enumerate() {
            match spans.last_mut() {
                Some(span) if span.sequence == sequence => span.rows.end += 1,
                _ => spans.push(Span { sequence, rows: row..row + 1, position }),
            }
        }
        let position = |row: usize, frequency: usize| {
            let (sequence, index) = places[row];
            let mrope = sequences[sequence].images.and_then(|images| images.mrope.as_ref());
            mrope.map_or(index, |mrope| mrope.positions[index][mrope.axes[frequency]])
        };
        let rope = &network.rope;
        let rotations =
            Rotations::new(&rope.inv_freq, rope.attention_factor, places.len(), position);
        Pass { rows: start..start + places.len(), spans, rotations }
    };
    places.chunks(PASS_ROWS).zip((0..).step_by(PASS_ROWS)).map(pass).collect()
}

fn swap_cached(sequences: &mut [Extension], block: usize, states: &mut [State]) {
    for (sequence, state) in sequences.iter_mut().zip(states) {
        if let Some(cache) = &mut sequence.cache {
            std::mem::swap(&mut cache.blocks[block], state);
        }
    }
}
