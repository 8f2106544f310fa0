//! From hidden states to logits, and from logits to their summaries.

use super::matrix::Matrix;
use super::simd::{self, LANES, exp, vectorized};
use super::{Cores, CpuModel};
use crate::{Batch, Network, Readout, Scores};

/// How many rows of logits exist at once.
const READOUTS: usize = 64;

impl CpuModel {
    pub fn read_out(&self, hidden: &Matrix, batch: &Batch) -> Vec<Vec<Scores>> {
        let (mut readouts, mut start) = (Vec::new(), 0);
        for sequence in &batch.sequences {
            readouts.extend(
                sequence.readouts.iter().map(|readout| (start + readout.position, readout)),
            );
            start += sequence.tokens.len();
        }

        let mut all = vec![Scores::default(); readouts.len()];
        for (readouts, scores) in readouts.chunks(READOUTS).zip(all.chunks_mut(READOUTS)) {
            let mut cores = self.cores.lock();
            let isa = cores.isa;
            let logits = cores.logits(&self.network, hidden.select(readouts.iter().map(|r| r.0)));
            let tasks = scores.iter_mut().zip(logits.rows()).zip(readouts);
            cores.pool.for_each(tasks, |((scores, logits), (_, readout))| {
                *scores = vectorized!(isa, |_simd| summarize(logits, readout, batch.top));
            });
        }

        let mut all = all.into_iter();
        let counts = batch.sequences.iter().map(|sequence| sequence.readouts.len());
        counts.map(|count| all.by_ref().take(count).collect()).collect()
    }
}

impl Cores {
    pub fn logits(&mut self, network: &Network, mut hidden: Matrix) -> Matrix {
        if let Some(weights) = &network.join_streams {
            hidden = self.join_streams(&hidden, weights);
        }
        self.normalize(&mut hidden, &network.norm);
        let mut logits = self.linear(&hidden, &network.lm_head.clone().into());
        logits.scale(network.logit_scale);
        if let Some(cap) = network.logit_softcap {
            self.for_each_row(&mut logits, |_, row| {
                row.iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
            });
        }
        logits
    }
}

#[inline(always)]
fn summarize(logits: &[f32], readout: &Readout, top: usize) -> Scores {
    let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    Scores {
        top: largest(logits, top),
        chosen: readout.chosen.iter().map(|&id| logits[id as usize]).collect(),
        log_sum_exp: log_sum_exp(logits, max, 1.0),
        tempered_log_sum_exp: log_sum_exp(logits, max, readout.temperature),
    }
}

/// The indices of the `count` largest values, with those values; of equals, the first comes first.
pub fn largest(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut top: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
    for (index, &value) in (0..).zip(values) {
        if top.len() < count || top.last().is_some_and(|last| value > last.1) {
            top.insert(top.partition_point(|other| other.1 >= value), (index, value));
            top.truncate(count);
        }
    }
    top
}

/// The total is kept in fp64: in fp32, a long tail vanishes beside the best token's 1.
#[inline(always)]
fn log_sum_exp(logits: &[f32], max: f32, temperature: f32) -> f32 {
    let (whole, rest) = logits.as_chunks::<LANES>();
    let mut total: f64 = rest.iter().map(|logit| f64::from(exp((logit - max) / temperature))).sum();
    for mut lanes in whole.iter().copied() {
        for logit in &mut lanes {
            *logit = exp((*logit - max) / temperature);
        }
        total += f64::from(simd::sum(lanes));
    }
    max / temperature + total.ln() as f32
}
