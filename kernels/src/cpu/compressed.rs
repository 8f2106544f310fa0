//! Attention to a window of tokens and to summaries of all that came before.

use super::Cores;
use super::matrix::{Matrix, append};
use super::pass::{Pass, Place, State};
use super::simd::exp;
use super::softmax::{KvHead, Softmax};
use crate::{CompressedAttention, Compressor, Result};

/// What a compressor has made of a sequence.
#[derive(Clone, Default)]
pub struct Summaries {
    /// One after the other.
    values: Vec<f32>,
    /// The projections of the tokens that a later summary still needs: values, then gates.
    pending: Vec<f32>,
}

impl Cores {
    pub fn compressed_attention(
        &mut self,
        x: &Matrix,
        block: &CompressedAttention,
        pass: &Pass,
        states: &mut [State],
    ) -> Result<Matrix> {
        let (places, dim) = (&pass.places, block.q.dim);
        let [q_latent, kv] = self.heads(x, [&block.q_latent, &block.kv], places);
        let [q] = self.heads(&q_latent, [&block.q], places);
        let index = block.indexer.as_ref().map(|it| self.index_queries(x, &q_latent, it, places));
        let compressors = block.compressor.iter().chain(block.indexer.iter().map(|it| &it.k));
        for (which, compressor) in compressors.enumerate() {
            self.compress(x, compressor, pass, states, which)?;
        }

        let sinks = block.sinks.to_f32();
        let softmax =
            Softmax { key_dim: dim, value_dim: dim, scale: block.scale, sinks: Some(&sinks) };
        let rate = block.compressor.as_ref().map_or(usize::MAX, Compressor::rate);
        let mut out = Matrix::zeros(q.height(), q.width);
        for span in &pass.spans {
            let State { kv_heads, summaries: [summaries, keys], .. } = &mut states[span.sequence];
            kv_heads.resize(1, KvHead::default());
            let (tokens, rows) = (&mut kv_heads[0].keys, span.rows.clone());
            append(tokens, span.of(&kv))?;
            let complete = |row| (span.position_of(row) + 1) / rate;
            let selected =
                index.as_ref().map(|it| self.select(it, rows.clone(), &keys.values, &complete));
            self.attend_to(&mut out, &q, rows, 1, softmax, &|row, _| {
                let end = span.position_of(row) + 1;
                let window = &tokens[end.saturating_sub(block.sliding_window) * dim..end * dim];
                let summary = |index: usize| &summaries.values[index * dim..][..dim];
                let mut entries: Vec<_> = window.chunks_exact(dim).collect();
                match &selected {
                    Some(selected) => {
                        let selected = &selected[row - span.rows.start];
                        entries.extend(selected.iter().map(|&index| summary(index as usize)));
                    }
                    None => entries.extend((0..complete(row)).map(summary)),
                }
                entries.into_iter().map(|entry| [entry; 2]).collect()
            });
        }
        self.head_steps(&mut out, dim, &block.output_steps, places);
        let grouped = self.grouped_linear(&out, &block.o_a_proj);
        Ok(self.linear(&grouped.coarsened(pass.rounding.inputs), &block.o_b_proj))
    }

    /// Adds the summaries that the pass completes to each sequence's `summaries[which]`.
    fn compress(
        &mut self,
        x: &Matrix,
        compressor: &Compressor,
        pass: &Pass,
        states: &mut [State],
        which: usize,
    ) -> Result<()> {
        let [kv, gates] = self.linears(x, [&compressor.kv_proj, &compressor.gate_proj]);
        let (rate, width, bias) = (compressor.rate(), kv.width, compressor.position_bias.to_f32());
        for span in &pass.spans {
            let Summaries { values, pending } = &mut states[span.sequence].summaries[which];
            let (mut new, mut places) = (Matrix::zeros(0, compressor.dim), Vec::new());
            for row in span.rows.clone() {
                let place = pass.places[row];
                let bias = &bias[place.position % rate * width..];
                pending.extend(kv.row(row));
                pending.extend(gates.row(row).iter().zip(bias).map(|(gate, bias)| gate + bias));
                if (place.position + 1).is_multiple_of(rate) {
                    new.values.extend(summarize(pending, compressor));
                    places.push(Place { position: place.position + 1 - rate, ..place });
                    let kept = if compressor.overlaps() { rate * 2 * width } else { 0 };
                    pending.drain(..pending.len() - kept);
                }
            }
            self.head_steps(&mut new, compressor.dim, &compressor.steps, &places);
            append(values, &new.values)?;
        }
        Ok(())
    }
}

/// The summary of the run with which `pending` ends.
fn summarize(pending: &[f32], compressor: &Compressor) -> impl Iterator<Item = f32> {
    let (dim, width, rate) = (compressor.dim, compressor.kv_proj.outputs(), compressor.rate());
    let tokens = move |element: usize| {
        pending.chunks_exact(2 * width).rev().enumerate().map(move |(age, token)| {
            let column = element + if age < rate { width - dim } else { 0 };
            (token[column], token[width + column])
        })
    };
    (0..dim).map(move |element| {
        let max = tokens(element).map(|(_, gate)| gate).fold(f32::MIN, f32::max);
        let (sum, total) = tokens(element).fold((0.0, 0.0), |(sum, total), (value, gate)| {
            let weight = exp(gate - max);
            (sum + weight * value, total + weight)
        });
        sum / total
    })
}
