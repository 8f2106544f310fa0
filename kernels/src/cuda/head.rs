//! The head: logits are made a slice at a time, and folded into each readout's summary.

use super::arena::{self, Arena};
use super::blob::{ALIGNMENT, Blob, Matrix, Vector};
use super::blocks::{NormedRows, RoundRows};
use super::buffer::Operands;
use super::compile::Arithmetic;
use super::driver::Address;
use super::kernel::{Kernel, Kernels, Source, VECTOR};
use super::mirror::{Array, mirrored};
use super::ops::{Ops, Output};
use super::tiles;
use crate::{MAX_TOP, Network, Readout, Result, Scores};

/// The most readouts in one product, and the narrowest slice of logits.
const MAX_ROWS: usize = 1024;
const MIN_COLUMNS: usize = 1024;
/// Up to this many readouts leave multiprocessors idle, so each is shared between as many blocks.
const FEW_READOUTS: usize = 16;

mirrored! {
    struct Query {
        first_chosen: u32,
        end_chosen: u32,
        inverse_temperature: f32,
        unused: u32,
    }

    struct FoldLogits for "fold_logits" {
        sums: Address,
        best: Address,
        chosen_logits: Address,
        logits: Address,
        queries: Array<Query>,
        chosen_ids: Address,
        pitch: u32,
        columns: u32,
        top: u32,
        first_id: u32,
        softcap: f32,
    }
}

pub struct HeadKernels {
    norm: Kernel<RoundRows>,
    fold: Kernel<FoldLogits>,
}

impl HeadKernels {
    pub fn new(kernels: &mut Kernels) -> Self {
        Self {
            norm: kernels.on_rows(Source::Rows),
            fold: kernels.add(Source::Rows.into(), 1024, 0),
        }
    }
}

/// The head's weights for the tokens from `first_id` on.
pub struct HeadSlice {
    pub blob: Blob,
    pub matrix: Matrix,
    norm: Vector,
    first_id: usize,
}

/// Lays out the head, in slices of at most `most` tokens.
pub fn slices(network: &Network, exact: bool, most: usize) -> Result<Vec<HeadSlice>> {
    let slice = |ids: std::ops::Range<usize>| {
        let mut blob = Blob::default();
        let norm = blob.vector(&network.norm.weight);
        let matrix = blob.matrix(&[(&network.lm_head.rows(ids.clone())?, ids.len())], exact);
        Ok(HeadSlice { blob, matrix, norm, first_id: ids.start })
    };
    tiles::steps(0..network.vocab(), most).map(slice).collect()
}

/// The room that is enough for a usual readout.
pub fn row_bytes(network: &Network, arithmetic: Arithmetic) -> usize {
    arithmetic.bytes(network.hidden()) + 4 * MIN_COLUMNS + 8 * MAX_TOP
}

/// How many readouts, from the first on, to give one [`Head`]: their results take up to half its memory.
pub fn readouts_at_once<'a>(
    readouts: impl Iterator<Item = &'a Readout>,
    top: usize,
    arena: Arena,
) -> usize {
    let mut bytes = 0;
    let fitting = readouts.take_while(|readout| {
        bytes += 36 + 8 * (top + readout.chosen.len());
        bytes <= arena.left() / 2
    });
    fitting.count().max(1)
}

pub struct Head<'a> {
    network: &'a Network,
    kernels: &'a HeadKernels,
    readouts: Vec<&'a Readout>,
    /// Each readout's row, counted from where `run` is told that they start.
    rows: Address,
    /// For all readouts. The first three buffers are the results, and lie together.
    fold: FoldLogits,
    normed: Address,
    /// How many summaries each readout has.
    shares: usize,
    max_rows: usize,
    max_columns: usize,
}

impl<'a> Head<'a> {
    /// Takes over the memory that the stages worked in, so they must all be queued.
    pub fn new(
        ops: &Ops,
        mut arena: Arena,
        (network, kernels): (&'a Network, &'a HeadKernels),
        (rows, readouts): (Vec<u32>, Vec<&'a Readout>),
        top: usize,
    ) -> Result<Self> {
        let chosen: Vec<u32> = readouts.iter().flat_map(|it| &it.chosen).copied().collect();
        let mut end_chosen = 0;
        let queries = readouts.iter().map(|readout| {
            let (first_chosen, inverse_temperature) = (end_chosen, readout.temperature.recip());
            end_chosen += readout.chosen.len() as u32;
            Query { first_chosen, end_chosen, inverse_temperature, unused: 0 }
        });
        let shares = if readouts.len() <= FEW_READOUTS { FEW_READOUTS } else { 1 };
        let mut fold = FoldLogits {
            sums: arena.take(16 * shares * readouts.len())?,
            best: arena.take(8 * top * shares * readouts.len())?,
            chosen_logits: arena.take(4 * chosen.len())?,
            queries: arena.put(&ops.stream, queries.collect())?,
            chosen_ids: arena.put(&ops.stream, chosen)?.0,
            top: top as u32,
            softcap: network.logit_softcap.unwrap_or(0.0),
            logits: 0,
            pitch: 0,
            columns: 0,
            first_id: 0,
        };
        let rows = arena.put(&ops.stream, rows)?.0;

        let normed_row = ops.arithmetic.bytes(network.hidden());
        let room = arena.left().saturating_sub(ALIGNMENT) / (normed_row + 4 * MIN_COLUMNS);
        let max_rows = readouts.len().min(MAX_ROWS).min(room);
        if max_rows == 0 {
            return Err(arena::too_large());
        }
        let normed = arena.take(max_rows * normed_row)?;
        let max_columns = arena.left() / (4 * max_rows) / 128 * 128;
        fold.logits = arena.take(4 * max_rows * max_columns)?;
        Ok(Self { network, kernels, readouts, rows, fold, normed, shares, max_rows, max_columns })
    }

    pub fn run(
        &self,
        ops: &mut Ops,
        hidden: Address,
        slice: &HeadSlice,
        base: Address,
    ) -> Result<()> {
        let (network, width) = (self.network, self.network.hidden());
        let normed = Operands::new(self.normed, width, ops.arithmetic.planes());
        let (weight, eps, pitch) =
            (slice.norm.at(base), network.norm.eps, (network.streams() * width) as u32);
        let from = NormedRows { weight, eps, pitch, ..NormedRows::plain(hidden, width) };
        for rows in tiles::steps(0..self.readouts.len(), self.max_rows) {
            let skip = |bytes_each: usize| (rows.start * bytes_each) as Address;
            let picks = self.rows + skip(4);
            ops.launch(
                &self.kernels.norm,
                [rows.len(), 1],
                RoundRows { out: normed, from, picks },
            )?;
            for ids in tiles::steps(0..slice.matrix.outputs, self.max_columns) {
                let (all, pitch) = (self.fold, ids.len().next_multiple_of(VECTOR));
                let out =
                    Output { factor: network.logit_scale, ..Output::new(all.logits, pitch, true) };
                ops.multiply(
                    out,
                    normed,
                    rows.len(),
                    &slice.matrix.rows(ids.start, ids.len()),
                    base,
                )?;
                let fold = FoldLogits {
                    sums: all.sums + skip(16 * self.shares),
                    best: all.best + skip(8 * self.shares * all.top as usize),
                    queries: all.queries.skip(rows.start),
                    pitch: pitch as u32,
                    columns: ids.len() as u32,
                    first_id: (slice.first_id + ids.start) as u32,
                    ..all
                };
                ops.launch(&self.kernels.fold, [rows.len(), self.shares], fold)?;
            }
        }
        Ok(())
    }

    /// Waits for the results.
    pub fn finish(&self, ops: &Ops) -> Result<Vec<Scores>> {
        let FoldLogits { sums, best, chosen_logits, queries, top, .. } = self.fold;
        let word = |address: Address| (address - sums) as usize / 4;
        let words = ops.stream.download(sums, word(queries.0))?;
        let mut ranks = words[word(best)..].as_chunks().0.iter();
        let mut chosen = words[word(chosen_logits)..].iter().map(|&bits| f32::from_bits(bits));
        let sums = words.as_chunks::<4>().0.chunks(self.shares);
        let scores = self.readouts.iter().zip(sums).map(|(readout, sums)| {
            let mut ranks: Vec<_> = ranks.by_ref().take(self.shares * top as usize).collect();
            ranks.sort_unstable_by_key(|&&[id, logit]| std::cmp::Reverse((logit, id)));
            let sums = sums.iter().map(|sums| sums.map(f32::from_bits));
            let peak = sums.clone().map(|sums| sums[0]).fold(f32::MIN, f32::max);
            let log_sum_exp = |which: usize, temperature: f32| {
                let shares =
                    sums.clone().map(|it| it[which] * ((it[0] - peak) / temperature).exp());
                peak / temperature + shares.sum::<f32>().ln()
            };
            Scores {
                top: ranks[..top as usize]
                    .iter()
                    .map(|&&[id, logit]| (!id, unrank(logit)))
                    .collect(),
                chosen: chosen.by_ref().take(readout.chosen.len()).collect(),
                log_sum_exp: log_sum_exp(1, 1.0),
                tempered_log_sum_exp: log_sum_exp(2, readout.temperature),
            }
        });
        Ok(scores.collect())
    }
}

/// Undoes `ordered` in common.cu.
fn unrank(bits: u32) -> f32 {
    f32::from_bits(if bits >> 31 == 1 { bits & 0x7fff_ffff } else { !bits })
}
