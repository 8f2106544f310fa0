//! Multi-head latent attention.
//!
//! Keys and values are never expanded for each head, which at DeepSeek's sizes would take 160 KiB a
//! token. `kv_b_proj` is applied to the queries and to the results instead, and all heads attend to
//! the latent vectors themselves.

use super::Cores;
use super::forward::States;
use super::matrix::{Matrix, append};
use super::pass::Pass;
use super::softmax::{KvHead, Softmax, append_kv};
use crate::{Dtype, LatentAttention, Result, Selection, Tensor};

impl Cores {
    pub fn latent_attention(
        &mut self,
        x: &Matrix,
        block: &LatentAttention,
        pass: &Pass,
        states: &mut States,
    ) -> Result<Matrix> {
        let places = &pass.places;
        let q_latent = block.q_latent.as_ref().map(|latent| self.heads(x, [latent], places));
        let q_input = q_latent.as_ref().map_or(x, |[latent]| latent);
        let [q] = self.heads(q_input, [&block.q], places);
        let q = self.queries_for_latents(&q, block)?;
        let [latent, k_rope] = self
            .heads(x, [&block.latent, &block.k_rope], places)
            .map(|it| it.coarsened(pass.rounding.cache));
        let keys = Matrix::beside(&[&latent, &k_rope]);
        let index = match &block.selection {
            Selection::Indexer(indexer) => {
                let [keys] = self.heads(x, [&indexer.k], places);
                Some((self.index_queries(x, q_input, indexer, places), keys))
            }
            _ => None,
        };

        let softmax = Softmax {
            key_dim: keys.width,
            value_dim: latent.width,
            scale: block.scale,
            sinks: None,
        };
        let mut out = Matrix::zeros(x.height(), block.q.count() * latent.width);
        for span in &pass.spans {
            let (own, rows) = (&mut states.own[span.sequence], span.rows.clone());
            own.kv_heads.resize(1, KvHead::default());
            append_kv(&mut own.kv_heads, &keys, &latent, rows.clone())?;
            let seen = |row| span.position_of(row) + 1;
            if let Some((queries, keys)) = &index {
                append(&mut own.index_keys, span.of(keys))?;
                own.selected.extend(self.select(queries, rows.clone(), &own.index_keys, &seen));
            }
            if matches!(block.selection, Selection::All) {
                self.attend(&mut out, &q, rows, &own.kv_heads, softmax, &|row| 0..seen(row));
                continue;
            }
            let selected = &states.source.get(span.sequence).unwrap_or(own).selected;
            self.attend_to(&mut out, &q, rows, 1, softmax, &|row, _| {
                let positions = selected[span.position_of(row)].iter();
                positions.map(|&position| own.kv_heads[0].at(position as usize, softmax)).collect()
            });
        }
        let values = self.values_of_latents(&out, block)?;
        Ok(self.linear(&values.coarsened(pass.rounding.inputs), &block.o_proj))
    }

    /// `q · (W latent)` is `(Wᵀ q) · latent`.
    fn queries_for_latents(&mut self, q: &Matrix, block: &LatentAttention) -> Result<Matrix> {
        let (nope, dim, mut parts) = (block.nope_dim(), block.q.dim, Vec::new());
        for head in 0..block.q.count() {
            let first = head * (nope + block.value_dim());
            let keys = block.kv_b_proj.weight.rows(first..first + nope)?;
            let keys = Tensor::from_f32(&keys.to_f32(), Dtype::F32, keys.shape())?.transposed()?;
            parts.push(self.linear(&q.columns(head * dim..head * dim + nope), &keys.into()));
            parts.push(q.columns(head * dim + nope..(head + 1) * dim));
        }
        Ok(Matrix::beside(&parts))
    }

    fn values_of_latents(&mut self, latents: &Matrix, block: &LatentAttention) -> Result<Matrix> {
        let (rows, nope) = (block.nope_dim() + block.value_dim(), block.nope_dim());
        let values = (0..block.q.count()).map(|head| {
            Ok(block.kv_b_proj.weight.rows(head * rows + nope..(head + 1) * rows)?.into())
        });
        Ok(self.grouped_linear(latents, &values.collect::<Result<Vec<_>>>()?))
    }
}
