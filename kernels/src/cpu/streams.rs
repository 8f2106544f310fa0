//! Hyper-connections.

use super::Cores;
use super::matrix::Matrix;
use super::mlp::sigmoid;
use super::simd::dot;
use crate::{HyperConnection, Result, StreamWeights};

impl Cores {
    /// The streams after `branch`, which is given their weighted sum.
    pub fn hyper_connection(
        &mut self,
        streams: &Matrix,
        connection: &HyperConnection,
        branch: impl FnOnce(&mut Self, &Matrix) -> Result<Matrix>,
    ) -> Result<Matrix> {
        // There are `count * (count + 2)` values.
        let count = (connection.weights.linear.outputs() + 1).isqrt() - 1;
        let values = self.stream_values(streams, &connection.weights);
        let update = branch(self, &weighted_sum(streams, &values, count, connection.weights.eps))?;
        let mut next = Matrix::zeros(streams.height(), streams.width);
        self.for_each_row(
            &mut next,
            #[inline(always)]
            |index, row| {
                let (post, logits) = values.row(index)[count..].split_at(count);
                let mix = sinkhorn(logits, count, connection);
                for (to, out) in row.chunks_exact_mut(update.width).enumerate() {
                    add_scaled(out, 2.0 * sigmoid(post[to]), update.row(index));
                    for (from, stream) in streams.row(index).chunks_exact(out.len()).enumerate() {
                        add_scaled(out, mix[from * count + to], stream);
                    }
                }
            },
        );
        Ok(next)
    }

    pub fn join_streams(&mut self, streams: &Matrix, weights: &StreamWeights) -> Matrix {
        let values = self.stream_values(streams, weights);
        weighted_sum(streams, &values, values.width, weights.eps)
    }

    fn stream_values(&mut self, streams: &Matrix, weights: &StreamWeights) -> Matrix {
        let mut values = self.linear(streams, &weights.linear);
        for (values, row) in values.rows_mut().zip(streams.rows()) {
            let norm = (dot(row, row) / row.len() as f32 + weights.norm_eps).sqrt().recip();
            for (value, (scale, base)) in
                values.iter_mut().zip(weights.scales.iter().zip(&weights.base))
            {
                *value = *value * norm * scale + base;
            }
        }
        values
    }
}

fn weighted_sum(streams: &Matrix, values: &Matrix, count: usize, eps: f32) -> Matrix {
    let mut sum = Matrix::zeros(streams.height(), streams.width / count);
    for ((sum, streams), values) in sum.rows_mut().zip(streams.rows()).zip(values.rows()) {
        for (stream, &value) in streams.chunks_exact(sum.len()).zip(values) {
            add_scaled(sum, sigmoid(value) + eps, stream);
        }
    }
    sum
}

fn sinkhorn(logits: &[f32], count: usize, connection: &HyperConnection) -> Vec<f32> {
    let (eps, mut mix) = (connection.weights.eps, logits.to_vec());
    for row in mix.chunks_exact_mut(count) {
        let max = row.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = row.iter().map(|logit| (logit - max).exp()).sum();
        row.iter_mut().for_each(|logit| *logit = (*logit - max).exp() / total + eps);
    }
    let mut divide = |between_lines: usize, within_line: usize| {
        for line in 0..count {
            let cells = (0..count).map(|cell| line * between_lines + cell * within_line);
            let total = cells.clone().map(|cell| mix[cell]).sum::<f32>() + eps;
            cells.for_each(|cell| mix[cell] /= total);
        }
    };
    divide(1, count);
    for _ in 1..connection.sinkhorn_iterations {
        divide(count, 1);
        divide(1, count);
    }
    mix
}

#[inline(always)]
fn add_scaled(sum: &mut [f32], factor: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}
