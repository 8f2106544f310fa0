//! The head: logits are made a slice at a time, and folded into each readout's summary.

use std::ops::Range;

use super::arena::{self, Arena};
use super::blob::{ALIGNMENT, Matrix};
use super::driver::Address;
use super::launch::Kernel;
use super::ops::{Ops, Output};
use super::plan::MIN_COLUMNS;
use super::stage::Norm;
use super::support::VECTOR;
use crate::{Readout, Result, Scores};

/// The most readouts in one product.
const MAX_ROWS: usize = 1024;

/// The head's weights for the tokens from `first_id` on.
pub struct HeadSlice {
    pub norm: Norm,
    pub matrix: Matrix,
    pub first_id: usize,
}

/// The buffers of `fold_logits` in head.cu. The first three are its results, and lie together.
#[derive(Clone, Copy)]
struct Summaries {
    sums: Address,
    best: Address,
    chosen_logits: Address,
    queries: Address,
    chosen_ids: Address,
    top: usize,
}

impl Summaries {
    fn fold(
        &self,
        ops: &Ops,
        readouts: Range<usize>,
        logits: Address,
        ids: Range<usize>,
    ) -> Result<()> {
        let skip = |bytes_each: usize| (readouts.start * bytes_each) as Address;
        let (sums, best, queries) =
            (self.sums + skip(16), self.best + skip(8 * self.top), self.queries + skip(16));
        let [pitch, columns, first_id, top] =
            [ids.len().next_multiple_of(VECTOR), ids.len(), ids.start, self.top].map(|n| n as u32);
        // SAFETY: these are the parameters of `fold_logits` in head.cu.
        unsafe {
            ops.launch(
                Kernel { name: c"fold_logits", threads: 1024, shared: 0 },
                [readouts.len(), 1],
                [
                    &sums,
                    &best,
                    &self.chosen_logits,
                    &logits,
                    &pitch,
                    &columns,
                    &first_id,
                    &queries,
                    &self.chosen_ids,
                    &top,
                ],
            )
        }
    }
}

pub struct Head<'a> {
    /// Each with its row in the batch.
    readouts: &'a [(usize, &'a Readout)],
    rows: Address,
    summaries: Summaries,
    normed: Address,
    logits: Address,
    max_rows: usize,
    max_columns: usize,
}

impl<'a> Head<'a> {
    /// Takes over the memory that the blocks worked in, so they must all be queued.
    pub fn new(
        ops: &Ops,
        mut arena: Arena,
        readouts: &'a [(usize, &'a Readout)],
        top: usize,
    ) -> Result<Self> {
        let chosen = || readouts.iter().flat_map(|(_, readout)| readout.chosen.iter().copied());
        let mut end = 0;
        let queries = readouts.iter().flat_map(|(_, readout)| {
            let first = end;
            end += readout.chosen.len() as u32;
            [first, end, readout.temperature.recip().to_bits(), 0]
        });
        let summaries = Summaries {
            sums: arena.take(16 * readouts.len())?,
            best: arena.take(8 * top * readouts.len())?,
            chosen_logits: arena.take(4 * chosen().count())?,
            queries: arena.put(&ops.stream, queries)?,
            chosen_ids: arena.put(&ops.stream, chosen())?,
            top,
        };
        let rows = arena.put(&ops.stream, readouts.iter().map(|&(row, _)| row as u32))?;

        let normed_row = ops.shape.bytes(ops.shape.hidden);
        let room = arena.left().saturating_sub(ALIGNMENT) / (normed_row + 4 * MIN_COLUMNS);
        let max_rows = readouts.len().min(MAX_ROWS).min(room);
        if max_rows == 0 {
            return Err(arena::too_large());
        }
        let normed = arena.take(max_rows * normed_row)?;
        let max_columns = arena.left() / (4 * max_rows) / 128 * 128;
        let logits = arena.take(4 * max_rows * max_columns)?;
        Ok(Self { readouts, rows, summaries, normed, logits, max_rows, max_columns })
    }

    pub fn run(
        &self,
        ops: &mut Ops,
        hidden: Address,
        weights: &HeadSlice,
        base: Address,
    ) -> Result<()> {
        let normed = ops.operand(self.normed);
        for first in (0..self.readouts.len()).step_by(self.max_rows) {
            let rows = self.max_rows.min(self.readouts.len() - first);
            ops.rms_norm(
                normed,
                hidden,
                self.rows + 4 * first as Address,
                rows,
                weights.norm,
                base,
            )?;
            for column in (0..weights.matrix.outputs).step_by(self.max_columns) {
                let columns = self.max_columns.min(weights.matrix.outputs - column);
                let slice = weights.matrix.rows(column, columns);
                ops.multiply(Output::Logits(self.logits), normed, rows, &slice, base)?;
                let id = weights.first_id + column;
                self.summaries.fold(ops, first..first + rows, self.logits, id..id + columns)?;
            }
        }
        Ok(())
    }

    /// Waits for the results.
    pub fn finish(&self, ops: &Ops) -> Result<Vec<Scores>> {
        let Summaries { sums, best, chosen_logits, queries, top, .. } = self.summaries;
        let word = |address: Address| (address - sums) as usize / 4;
        let words = ops.stream.download(sums, word(queries))?;
        let mut ranks = words[word(best)..].as_chunks().0.iter();
        let mut chosen = words[word(chosen_logits)..].iter();
        let scores =
            self.readouts.iter().zip(words.as_chunks::<4>().0).map(|((_, readout), sums)| {
                let [peak, plain, tempered, _] = sums.map(f32::from_bits);
                Scores {
                    top: ranks
                        .by_ref()
                        .take(top)
                        .map(|&[id, logit]| (!id, unrank(logit)))
                        .collect(),
                    chosen: chosen
                        .by_ref()
                        .take(readout.chosen.len())
                        .map(|&bits| f32::from_bits(bits))
                        .collect(),
                    log_sum_exp: peak + plain.ln(),
                    tempered_log_sum_exp: peak / readout.temperature + tempered.ln(),
                }
            });
        Ok(scores.collect())
    }
}

/// Undoes `rank_of` in head.cu.
fn unrank(bits: u32) -> f32 {
    f32::from_bits(if bits >> 31 == 1 { bits & 0x7fff_ffff } else { !bits })
}
