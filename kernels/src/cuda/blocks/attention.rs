//! Grouped-query attention.

use super::dense::MAX_KEYS;
use super::sparse::Entries;
use super::{DenseHeads, HeadJob, Softmax, Sum, key_width, value_width};
use crate::cuda::buffer::{OperandBuffer, Operands, ProductBuffer, Products, Region};
use crate::cuda::builder::{Builder, head_width};
use crate::cuda::driver::Address;
use crate::cuda::kernel::{ROW_STEP, Source};
use crate::cuda::mirror::mirrored;
use crate::{Attention, Result};

/// Up to this window, a chunk hands its last keys to the next, and no cache grows with the prompt.
const MAX_CARRIED_KEYS: usize = 8192;

mirrored! {
    struct GateRows for "gate_rows" {
        rows: Operands,
        gates: Products,
        width: u32,
    }
}

/// Keys and values.
#[derive(Clone, Copy)]
struct Past {
    k: OperandBuffer,
    v: OperandBuffer,
    /// If they are not in a cache, how many rows precede the chunk's own.
    carried: Option<usize>,
}

impl Builder {
    pub fn attention(&mut self, x: OperandBuffer, block: &Attention, sum: &mut Sum) -> Result<()> {
        let (dim, heads, kv_heads) = (block.q.dim, block.q.count(), block.k.count());
        head_width("head_dim", dim, 512)?;
        let mut linears = vec![&block.q.proj];
        linears.extend(
            block.kv_layer.is_none().then_some([&block.k.proj, &block.v.proj]).iter().flatten(),
        );
        linears.extend(block.indexer.iter().flat_map(|indexer| [&indexer.q.proj, &indexer.k.proj]));
        linears.extend(&block.gate_proj);
        let mut products = self.project(x, &linears);
        let gates = block.gate_proj.as_ref().and_then(|_| products.pop());

        let q = self.operands(Region::Scratch, heads * key_width(dim));
        let Past { k, v, carried } = self.queries_and_past(block, &products, q)?;
        let (sinks, window) = (block.sinks.as_ref(), block.sliding_window);
        let softmax = Softmax { key_dim: dim, value_dim: dim, scale: block.scale, sinks, window };
        let out = if let (Some(indexer), &[.., index_q, index_k]) = (&block.indexer, &products[..])
        {
            let lists = Some(self.best_blocks(indexer, [index_q, index_k])?);
            let entries = Entries { recent: None, keys: Some((k, 1)), values: Some(v), lists };
            self.sparse_attention(q, [heads, kv_heads], entries, softmax)?
        } else {
            let dense = self.dense_attention(softmax, true);
            let out = self.operands(Region::Scratch, heads * dim);
            self.step(move |ops, frame| {
                let [k, v] = [k, v].map(|it| {
                    let (all, front) =
                        (frame.all_operands(it), carried.unwrap_or(0) * it.buffer.row_bytes);
                    Operands { values: all.values - front as Address, ..all }
                });
                let first_key =
                    carried.map_or(0, |rows| frame.chunk.keys.start as isize - rows as isize);
                let (out, q) = (frame.operands(out), frame.operands(q));
                dense.run(ops, frame, DenseHeads { out, q, k, v, heads, kv_heads, first_key })
            });
            out
        };

        if let Some(gates) = gates {
            let kernel = self.kernels.on_rows(Source::Rows);
            self.on_rows(kernel, out.width.div_ceil(ROW_STEP), move |frame| GateRows {
                rows: frame.operands(out),
                gates: frame.products(gates),
                width: out.width as u32,
            });
        }
        self.add_projection(sum, out, &block.o_proj);
        Ok(())
    }

    fn queries_and_past(
        &mut self,
        block: &Attention,
        products: &[ProductBuffer],
        q: OperandBuffer,
    ) -> Result<Past> {
        let queries = HeadJob::new(&block.q, products[0], q);
        let [keys, values] =
            [key_width, value_width].map(|width| block.k.count() * width(block.k.dim));
        let side_by_side = |builder: &Self, buffer, carried| {
            let k = builder.as_operands(buffer);
            Past { k, v: k.skip(keys), carried }
        };
        if let Some(layer) = block.kv_layer {
            self.prepare_heads(&[queries])?;
            return Ok(side_by_side(self, self.shared_by(layer, 0)?, None));
        }
        let fill = |builder: &mut Self, buffer, carried| {
            let past = side_by_side(builder, buffer, carried);
            let k = HeadJob { out_width: keys, ..HeadJob::new(&block.k, products[1], past.k) };
            builder.prepare_heads(&[queries, k, HeadJob::new(&block.v, products[2], past.v)])?;
            builder.coarsen(past.k, 1, |rounding| rounding.cache);
            Ok(past)
        };
        let row_bytes = self.arithmetic.bytes(keys + values);
        match block.sliding_window {
            Some(window @ ..=MAX_CARRIED_KEYS) if !self.is_source() => {
                let rows = window + MAX_KEYS;
                self.with_look_back(row_bytes, rows, |builder, it| fill(builder, it, Some(rows)))
            }
            _ => {
                let region = if self.is_source() { Region::Shared } else { Region::Cache };
                let buffer = self.buffer(region, row_bytes);
                fill(self, buffer, None)
            }
        }
    }
}
