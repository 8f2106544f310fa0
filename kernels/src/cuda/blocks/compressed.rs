//! Attention to a window of tokens and to summaries of all that came before.

use super::sparse::Entries;
use super::{HeadJob, Softmax, Sum, key_width, value_width};
use crate::cuda::buffer::{Frame, OperandBuffer, ProductBuffer, Products, Region};
use crate::cuda::builder::{Builder, at_most, head_width, whole_vectors};
use crate::cuda::driver::Address;
use crate::cuda::kernel::Source;
use crate::cuda::mirror::{Array, mirrored};
use crate::cuda::ops::Groups;
use crate::cuda::pass::Place;
use crate::{CompressedAttention, Compressor, Result};

mirrored! {
    struct Summarize for "summarize" {
        out: Address,
        out_places: Array<Place>,
        values: Products,
        gates: Products,
        position_bias: Address,
        places: Array<Place>,
        rows: u32,
        first_key: u32,
        rate: u32,
        dim: u32,
        width: u32,
    }
}

impl Builder {
    pub fn compressed_attention(
        &mut self,
        x: OperandBuffer,
        block: &CompressedAttention,
        sum: &mut Sum,
    ) -> Result<()> {
        let (count, dim, width) = (block.q.count(), block.q.dim, value_width(block.q.dim));
        head_width("head_dim", dim, 512)?;
        let mut linears = vec![&block.q_latent.proj, &block.kv.proj];
        linears.extend(block.indexer.iter().map(|indexer| &indexer.weights_proj));
        let products = self.project(x, &linears);
        let q_latent = self.heads(&block.q_latent, products[0], block.q_latent.dim)?;
        let q = self.project(q_latent, &[&block.q.proj])[0];
        let q = self.heads(&block.q, q, width)?;
        let recent = self.operands(Region::Cache, width);
        self.prepare_heads(&[HeadJob::new(&block.kv, products[1], recent)])?;

        let keys = block.compressor.as_ref().map(|it| self.compress(x, it, width)).transpose()?;
        let lists = block.indexer.as_ref().map(|indexer| {
            let keys = self.compress(x, &indexer.k, key_width(indexer.k.dim))?;
            self.best_keys(indexer, q_latent, products[2], keys)
        });
        let entries =
            Entries { recent: Some(recent), keys, values: None, lists: lists.transpose()? };
        let (sinks, window) = (Some(&block.sinks), Some(block.sliding_window));
        let softmax = Softmax { key_dim: width, value_dim: dim, scale: block.scale, sinks, window };
        let out = self.sparse_attention(q, [count, 1], entries, softmax)?;
        let steps = &block.output_steps;
        self.prepare_heads(&[HeadJob {
            from: None,
            out,
            out_width: out.width,
            count,
            dim,
            steps,
        }])?;

        let (groups, rank) = (block.o_a_proj.len(), block.o_a_proj[0].outputs());
        whole_vectors("o_lora_rank", rank)?;
        let o_a = self.projection(&block.o_a_proj.iter().collect::<Vec<_>>());
        let groups =
            Groups { count: groups, rows: 0..rank, transposed: false, stride: out.width / groups };
        let grouped =
            ProductBuffer { bias: o_a.bias, ..self.multiply_groups(out, o_a.matrix, groups) };
        let grouped = self.operands_of(Region::Scratch, grouped);
        self.add_projection(sum, grouped, &block.o_b_proj);
        Ok(())
    }

    /// Adds the summaries that a chunk completes to a cache of this width, and gives that with its rate.
    fn compress(
        &mut self,
        x: OperandBuffer,
        compressor: &Compressor,
        out_width: usize,
    ) -> Result<(OperandBuffer, usize)> {
        let (rate, dim, width) = (compressor.rate(), compressor.dim, compressor.kv_proj.outputs());
        at_most("a compressor's rate", rate, 1024)?;
        let linears = [&compressor.kv_proj, &compressor.gate_proj];
        let products = self.project_looking_back(x, &linears, width / dim * rate - 1);
        let (kernel, bias) = (
            self.kernels.on_rows(Source::Summaries),
            self.stage.blob.vector(&compressor.position_bias),
        );
        let (summaries, places) =
            (self.products(dim), self.buffer(Region::Scratch, size_of::<Place>()));

        let row_bytes = self.arithmetic.bytes(out_width);
        let sizes = &mut self.stage.sizes[Region::Cache as usize];
        let share = sizes.push(Region::Cache, row_bytes.div_ceil(rate), [0, row_bytes]);
        let out = self.as_operands(share.with_row_bytes(row_bytes));
        let job = HeadJob {
            from: Some(summaries),
            out,
            out_width,
            count: 1,
            dim,
            steps: &compressor.steps,
        };
        let finish = self.heads_step(&[job])?;
        self.step(move |ops, frame| {
            let keys = &frame.chunk.keys;
            let (first, out_places) = (keys.start / rate, Array::at(frame.at(places)));
            let all = Summarize {
                out: frame.at(summaries.buffer),
                out_places,
                values: frame.products(products[0]),
                gates: frame.products(products[1]),
                position_bias: frame.vector(bias),
                places: frame.places,
                rows: frame.rows as u32,
                first_key: keys.start as u32,
                rate: rate as u32,
                dim: dim as u32,
                width: width as u32,
            };
            let mut own =
                Frame { rows: keys.end.div_ceil(rate) - first, places: out_places, ..*frame };
            own.areas[Region::Cache as usize] = own.areas[Region::Cache as usize].at_row(first);
            ops.launch(&kernel, [own.rows, 1], all)?;
            finish(ops, &own)
        });
        Ok((out, rate))
    }
}
