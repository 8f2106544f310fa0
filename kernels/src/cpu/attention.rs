//! Grouped-query attention.

use super::Cores;
use super::forward::States;
use super::indexer::best_blocks;
use super::matrix::{Matrix, append};
use super::mlp::sigmoid;
use super::pass::Pass;
use super::softmax::{KvHead, Softmax, append_kv};
use crate::{Attention, Result, Tensor};

impl Cores {
    pub fn attention(
        &mut self,
        x: &Matrix,
        block: &Attention,
        pass: &Pass,
        states: &mut States,
    ) -> Result<Matrix> {
        let (dim, kv_heads) = (block.q.dim, block.k.count());
        let q = if block.kv_layer.is_some() {
            let [q] = self.heads(x, [&block.q], &pass.places);
            q
        } else {
            let [q, k, v] = self.heads(x, [&block.q, &block.k, &block.v], &pass.places);
            let [k, v] = [k, v].map(|it| it.coarsened(pass.rounding.cache));
            for span in &pass.spans {
                let heads = &mut states.own[span.sequence].kv_heads;
                heads.resize(kv_heads, KvHead::default());
                append_kv(heads, &k, &v, span.rows.clone())?;
            }
            q
        };
        let index =
            block.indexer.as_ref().map(|it| (it, self.heads(x, [&it.q, &it.k], &pass.places)));

        let sinks = block.sinks.as_ref().map(Tensor::to_f32);
        let softmax =
            Softmax { key_dim: dim, value_dim: dim, scale: block.scale, sinks: sinks.as_deref() };
        let window = block.sliding_window.unwrap_or(usize::MAX);
        let mut out = Matrix::zeros(q.height(), q.width);
        for span in &pass.spans {
            let own = &mut states.own[span.sequence];
            if let Some((_, [_, k])) = &index {
                append(&mut own.index_keys, span.of(k))?;
            }
            let heads = &states.source.get(span.sequence).unwrap_or(own).kv_heads;
            let Some((indexer, [index_q, _])) = &index else {
                self.attend(&mut out, &q, span.rows.clone(), heads, softmax, &|row| {
                    let end = span.position_of(row) + 1;
                    end.saturating_sub(window)..end
                });
                continue;
            };
            self.attend_to(&mut out, &q, span.rows.clone(), kv_heads, softmax, &|row, head| {
                let (width, end) = (indexer.k.dim, span.position_of(row) + 1);
                let query = &index_q.row(row)[head * width..][..width];
                let positions = best_blocks(indexer, query, &own.index_keys[..end * width]);
                positions.map(|position| heads[head].at(position, softmax)).collect()
            });
        }

        if let Some(gate) = &block.gate_proj {
            let gates = self.linear(x, gate);
            self.combine(
                &mut out,
                &gates,
                #[inline(always)]
                |x, gate| x * sigmoid(gate),
            );
        }
        Ok(self.linear(&out.coarsened(pass.rounding.inputs), &block.o_proj))
    }
}
