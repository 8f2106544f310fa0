//! Starts the residual stream from tokens, and puts images' features, which come from the host, into it.

use std::iter::repeat_n;
use std::ops::Range;

use super::arena::Arena;
use super::blob::Matrix;
use super::blocks::{AddRows, NormedRows};
use super::driver::Address;
use super::kernel::{Kernel, Kernels, Source};
use super::mirror::mirrored;
use super::ops::Ops;
use super::packing::Packing;
use super::pass::Pass;
use super::tiles;
use crate::{Batch, Features, Network, Result};

mirrored! {
    struct Embed for "embed" {
        out: Address,
        tokens: Address,
        high: Address,
        low: Address,
        width: u32,
        streams: u32,
        scale: f32,
    }
}

pub struct EmbeddingKernels {
    embed: Kernel<Embed>,
    add: Kernel<AddRows>,
}

impl EmbeddingKernels {
    pub fn new(kernels: &mut Kernels) -> Self {
        Self { embed: kernels.on_rows(Source::Rows), add: kernels.on_rows(Source::Rows) }
    }
}

pub struct Embeddings<'a> {
    network: &'a Network,
    kernels: &'a EmbeddingKernels,
    /// Runs of rows that stand for images, each with its features and its first row in those.
    images: Vec<(Range<usize>, &'a Features, usize)>,
}

impl<'a> Embeddings<'a> {
    pub fn new(
        network: &'a Network,
        kernels: &'a EmbeddingKernels,
        batch: &'a Batch,
        packing: &Packing,
    ) -> Self {
        let mut images = Vec::new();
        for part in &packing.parts {
            let Some(own) = &batch.sequences[part.sequence].images else { continue };
            let mut done = 0;
            for run in own.tokens.chunk_by(|a, b| a + 1 == *b) {
                let start = part.rows.start + run[0];
                images.push((start..start + run.len(), &own.features, done));
                done += run.len();
            }
        }
        Self { network, kernels, images }
    }

    /// Fills `rows`, which start at `out`, from the `table` if that is on the GPU.
    pub fn embed(
        &self,
        ops: &mut Ops,
        out: Address,
        pass: &Pass,
        rows: &Range<usize>,
        table: Option<(Address, Matrix)>,
    ) -> Result<()> {
        let (network, scale) = (self.network, self.network.embed_scale);
        let (width, streams) = (network.hidden(), network.streams());
        if let Some((base, table)) = table {
            let ([high, low], tokens) =
                (ops.planes(&table, base)?, pass.ids + 4 * rows.start as Address);
            let all = Embed {
                out,
                tokens,
                high,
                low,
                width: width as u32,
                streams: streams as u32,
                scale,
            };
            ops.launch(&self.kernels.embed, [rows.len(), 1], all)?;
        } else {
            let tokens = pass.tokens[rows.clone()].iter().flat_map(|&id| repeat_n(id, streams));
            let tokens: Vec<_> = tokens.collect();
            ops.staging.send_rows(&ops.stream, out, &network.embed_tokens, &tokens)?;
            if scale != 1.0 {
                let all =
                    AddRows { out, from: NormedRows::plain(out, width), kept: 0.0, factor: scale };
                ops.launch(&self.kernels.add, [tokens.len(), 1], all)?;
            }
        }
        self.features(out, rows, |features| Some(&features.embeddings))
            .try_for_each(|(to, values)| ops.staging.send_values(&ops.stream, to, values))
    }

    /// Adds the deep stack's features for a layer, if it has any.
    pub fn add_deepstack(
        &self,
        ops: &mut Ops,
        out: Address,
        rows: &Range<usize>,
        layer: usize,
        mut scratch: Arena,
    ) -> Result<()> {
        let width = self.network.hidden();
        let at_once = (scratch.left() / (4 * width)).saturating_sub(64).max(1) * width;
        let copy = scratch.take(4 * at_once)?;
        for (to, values) in self.features(out, rows, |features| features.deepstack.get(layer)) {
            for (out, values) in (to..).step_by(4 * at_once).zip(values.chunks(at_once)) {
                ops.staging.send_values(&ops.stream, copy, values)?;
                let all =
                    AddRows { out, from: NormedRows::plain(copy, width), kept: 1.0, factor: 1.0 };
                ops.launch(&self.kernels.add, [values.len() / width, 1], all)?;
            }
        }
        Ok(())
    }

    /// For each run of image rows among `rows`, which start at `out`: where it is, and its values.
    fn features(
        &self,
        out: Address,
        rows: &Range<usize>,
        which: impl Fn(&'a Features) -> Option<&'a Vec<f32>>,
    ) -> impl Iterator<Item = (Address, &'a [f32])> {
        let width = self.network.hidden();
        self.images.iter().filter_map(move |(run, features, first)| {
            let both = Some(tiles::overlap(run, rows)).filter(|both| !both.is_empty())?;
            let values = &which(features)?[(first + both.start - run.start) * width..];
            Some((
                out + (4 * (both.start - rows.start) * width) as Address,
                &values[..both.len() * width],
            ))
        })
    }
}
