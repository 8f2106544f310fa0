//! Hyper-connections.

use super::Sum;
use crate::cuda::buffer::{Buffer, PairedRows, Region, WideBuffer};
use crate::cuda::builder::{Builder, at_most};
use crate::cuda::driver::Address;
use crate::cuda::kernel::{ROW_STEP, Source};
use crate::cuda::mirror::mirrored;
use crate::{HyperConnection, Result, RmsNorm, StreamWeights, Tensor};

mirrored! {
    struct ReadStreams for "read_streams" {
        out: Address,
        streams: Address,
        mixing: Address,
        products: PairedRows,
        scales: Address,
        base: Address,
        eps: f32,
        width: u32,
        out_pitch: u32,
        iterations: u32,
    }

    struct WriteStreams for "write_streams" {
        streams: Address,
        branch: Address,
        mixing: Address,
        width: u32,
    }
}

impl Builder {
    /// `branch` is given the weighted sum of the `count` streams.
    pub fn hyper_connection(
        &mut self,
        streams: WideBuffer,
        connection: &HyperConnection,
        count: usize,
        branch: impl FnOnce(&mut Self, WideBuffer, &mut Sum) -> Result<()>,
    ) -> Result<()> {
        let width = streams.width / count;
        let (x, mixing) =
            (self.wide(Region::Kept, width), self.buffer(Region::Kept, 4 * count * (count + 1)));
        self.read_streams(
            x,
            streams,
            &connection.weights,
            count,
            Some((mixing, connection.sinkhorn_iterations)),
        )?;
        let mut sum = self.empty_sum(Region::Kept, width);
        branch(self, x, &mut sum)?;
        let kernel = self.kernels.on_rows(Source::Streams.with(&[("STREAMS", count)]));
        self.on_rows(kernel, width.div_ceil(ROW_STEP), move |frame| WriteStreams {
            streams: frame.at(streams.buffer),
            branch: frame.at(sum.rows.buffer),
            mixing: frame.at(mixing),
            width: width as u32,
        });
        Ok(())
    }

    /// Leaves their weighted sum in the first.
    pub fn join_streams(
        &mut self,
        streams: WideBuffer,
        weights: &StreamWeights,
        count: usize,
    ) -> Result<()> {
        self.read_streams(streams, streams, weights, count, None)
    }

    fn read_streams(
        &mut self,
        out: WideBuffer,
        streams: WideBuffer,
        weights: &StreamWeights,
        count: usize,
        mixing: Option<(Buffer, usize)>,
    ) -> Result<()> {
        at_most("hc_mult", count, 8)?;
        let norm =
            RmsNorm { weight: Tensor::filled(1.0, &[streams.width])?, eps: weights.norm_eps };
        let normed = self.exact_operands(Region::Scratch, streams.width);
        self.round(normed, streams, Some(&norm));
        let products = self.project_exactly(normed, &[&weights.linear]);
        let (blob, eps) = (&mut self.stage.blob, weights.eps);
        let (scales, base) = (blob.values(&weights.scales)?, blob.values(&weights.base)?);
        let kernel = self.kernels.on_rows(Source::Streams.with(&[("STREAMS", count)]));
        self.on_rows(kernel, 1, move |frame| ReadStreams {
            out: frame.at(out.buffer),
            streams: frame.at(streams.buffer),
            mixing: mixing.map_or(0, |(buffer, _)| frame.at(buffer)),
            products: products.rows(frame),
            scales: frame.vector(scales),
            base: frame.vector(base),
            eps,
            width: (streams.width / count) as u32,
            out_pitch: out.width as u32,
            iterations: mixing.map_or(0, |(_, iterations)| iterations as u32),
        });
        Ok(())
    }
}
