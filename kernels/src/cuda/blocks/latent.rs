//! Multi-head latent attention. Only the latent vectors are cached.
//!
//! To attend to all tokens, keys and values are expanded again for each chunk, some heads at a time,
//! since that takes a third of the arithmetic of attending to the latents. To attend to a few chosen
//! ones, `kv_b_proj` is applied to the queries and to the results instead.

use super::indexer::Lists;
use super::rows::JoinHeads;
use super::sparse::Entries;
use super::{DenseHeads, HeadJob, Softmax, Sum, key_width, value_width};
use crate::cuda::blob::ALIGNMENT;
use crate::cuda::buffer::{OperandBuffer, Operands, Products, Region, Size};
use crate::cuda::builder::{Builder, head_width, whole_vectors};
use crate::cuda::kernel::Source;
use crate::cuda::ops::{Groups, Output};
use crate::cuda::tiles;
use crate::{LatentAttention, Result, Selection};

/// The fewest heads whose keys and values there is room for. Fewer would leave multiprocessors idle.
const MIN_HEADS: usize = 4;

/// A chunk's queries, and the cache: each token's latent vector, and from `rope_at` on its `k_rope`.
#[derive(Clone, Copy)]
struct Latents {
    q: OperandBuffer,
    cache: OperandBuffer,
    rope_at: usize,
}

impl Builder {
    pub fn latent_attention(
        &mut self,
        x: OperandBuffer,
        block: &LatentAttention,
        sum: &mut Sum,
    ) -> Result<()> {
        head_width("kv_lora_rank", block.latent.dim, 512)?;
        head_width("qk_head_dim", block.q.dim, 512)?;
        head_width("v_head_dim", block.value_dim(), 512)?;
        whole_vectors("qk_nope_head_dim", block.nope_dim())?;
        let first_q = block.q_latent.as_ref().unwrap_or(&block.q);
        let mut linears = vec![&first_q.proj, &block.latent.proj, &block.k_rope.proj];
        if let Selection::Indexer(indexer) = &block.selection {
            linears.extend([&indexer.k.proj, &indexer.weights_proj]);
        }
        let products = self.project(x, &linears);
        let (q_input, q) = match &block.q_latent {
            None => (x, products[0]),
            Some(latent) => {
                let latent = self.heads(latent, products[0], latent.dim)?;
                (latent, self.project(latent, &[&block.q.proj])[0])
            }
        };
        let q = self.heads(&block.q, q, key_width(block.q.dim))?;

        let rope_at = value_width(block.latent.dim);
        let cache = self.operands(Region::Cache, rope_at + key_width(block.k_rope.dim));
        self.prepare_heads(&[
            HeadJob { out_width: rope_at, ..HeadJob::new(&block.latent, products[1], cache) },
            HeadJob::new(&block.k_rope, products[2], cache.skip(rope_at)),
        ])?;
        self.coarsen(cache, 1, |rounding| rounding.cache);
        let latents = Latents { q, cache, rope_at };
        let out = match &block.selection {
            Selection::All => self.attend_to_expanded(block, latents),
            Selection::Indexer(indexer) => {
                let keys = self.index_keys(&indexer.k, products[3])?;
                let lists = self.best_keys(indexer, q_input, products[4], (keys, 1))?;
                self.attend_to_latents(block, latents, lists)?
            }
            &Selection::Shared(layer) => {
                let lists = Lists::of_keys(self.shared_by(layer, 0)?);
                self.attend_to_latents(block, latents, lists)?
            }
        };
        self.add_projection(sum, out, &block.o_proj);
        Ok(())
    }

    fn attend_to_expanded(&mut self, block: &LatentAttention, latents: Latents) -> OperandBuffer {
        let Latents { q, cache, rope_at } = latents;
        let (heads, nope, value_dim) = (block.q.count(), block.nope_dim(), block.value_dim());
        let (key_dim, scale, arithmetic) = (block.q.dim, block.scale, self.arithmetic);
        let dense = self.dense_attention(
            Softmax { key_dim, value_dim, scale, sinks: None, window: None },
            true,
        );
        let (join, kv_b) =
            (self.kernels.on_rows(Source::Rows), self.projection(&[&block.kv_b_proj]).matrix);
        let out = self.operands(Region::Scratch, heads * value_dim);
        // Of one head's products, keys and values.
        let widths = [nope + value_dim, key_width(key_dim), value_width(value_dim)];
        let head_bytes = arithmetic.bytes(widths.iter().sum());
        let least = Size { fixed: 3 * ALIGNMENT, per_row: MIN_HEADS.min(heads) * head_bytes };
        self.stage.spare = self.stage.spare.max(least);

        self.step(move |ops, frame| {
            let (first_key, mut spare) = (frame.chunk.earliest_key, frame.spare);
            let (rows, cache) =
                (frame.chunk.keys.end - first_key, frame.all_operands(cache).skip(first_key, 0));
            let most = (spare.left().saturating_sub(least.fixed) / (rows * head_bytes)).max(1);
            let most = heads.div_ceil(heads.div_ceil(most));
            let [products, k, v] =
                widths.map(|width| spare.take(rows * arithmetic.bytes(most * width)));
            let (products, k, v) = (products?, k?, v?);
            for some in tiles::steps(0..heads, most) {
                let (count, pitch) = (some.len(), some.len() * widths[0]);
                let weights = kv_b.rows(some.start * widths[0], pitch);
                ops.multiply(
                    Output::new(products, pitch, arithmetic.exact),
                    cache,
                    rows,
                    &weights,
                    frame.base,
                )?;
                let [k, v] = [(k, widths[1]), (v, widths[2])]
                    .map(|(at, width)| Operands::new(at, count * width, arithmetic.planes()));
                let part = |out, dim: usize, column: usize, first_dim: usize| JoinHeads {
                    out,
                    first: Products {
                        values: products + arithmetic.bytes(column) as u64,
                        bias: 0,
                        pitch: pitch as u32,
                    },
                    heads: count as u32,
                    dim: dim as u32,
                    first_dim: first_dim as u32,
                    first_stride: widths[0] as u32,
                    ..JoinHeads::default()
                };
                let (second, second_at, second_dim) =
                    (cache.skip(0, rope_at), nope as u32, (key_dim - nope) as u32);
                JoinHeads { second, second_at, second_dim, ..part(k, widths[1], 0, nope) }
                    .launch(ops, &join, rows)?;
                part(v, widths[2], nope, value_dim).launch(ops, &join, rows)?;
                let [out, q] = [out.skip(some.start * value_dim), q.skip(some.start * widths[1])]
                    .map(|it| frame.operands(it));
                let first_key = first_key as isize;
                dense.run(
                    ops,
                    frame,
                    DenseHeads { out, q, k, v, heads: count, kv_heads: count, first_key },
                )?;
            }
            Ok(())
        });
        out
    }

    /// `q · (W latent)` is `(Wᵀ q) · latent`.
    fn attend_to_latents(
        &mut self,
        block: &LatentAttention,
        Latents { q, cache, rope_at }: Latents,
        lists: Lists,
    ) -> Result<OperandBuffer> {
        let (count, nope, rank) = (block.q.count(), block.nope_dim(), block.latent.dim);
        let (kv_b, stride) = (self.projection(&[&block.kv_b_proj]).matrix, q.width / count);
        let keys = Groups { count, rows: 0..nope, transposed: true, stride };
        let for_latents = self.multiply_groups(q, kv_b, keys);
        let (join, rope) = (self.kernels.on_rows(Source::Rows), block.k_rope.dim);
        let joined = self.operands(Region::Scratch, count * cache.width);
        self.step(move |ops, frame| {
            let all = JoinHeads {
                out: frame.operands(joined),
                first: frame.products(for_latents),
                second: frame.operands(q.skip(nope)),
                heads: count as u32,
                dim: cache.width as u32,
                first_dim: rank as u32,
                first_stride: rank as u32,
                second_at: rope_at as u32,
                second_dim: rope as u32,
                second_stride: stride as u32,
            };
            all.launch(ops, &join, frame.rows)
        });

        let entries = Entries { keys: Some((cache, 1)), lists: Some(lists), ..Entries::default() };
        let (key_dim, scale) = (cache.width, block.scale);
        let softmax = Softmax { key_dim, value_dim: rank, scale, sinks: None, window: None };
        let attended = self.sparse_attention(joined, [count, 1], entries, softmax)?;
        let values =
            Groups { count, rows: nope..nope + block.value_dim(), transposed: false, stride: rank };
        let values = self.multiply_groups(attended, kv_b, values);
        Ok(self.operands_of(Region::Scratch, values))
    }
}
