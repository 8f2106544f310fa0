//! The short causal convolution in front of a recurrence.

use super::Cores;
use super::matrix::Matrix;
use super::mlp::silu;
use super::pass::Span;
use crate::Convolution;

impl Cores {
    /// Convolves a span's rows of `x`. `recent` holds the inputs that came before them.
    pub fn convolve(
        &mut self,
        x: &Matrix,
        span: &Span,
        convolution: &Convolution,
        recent: &mut Vec<f32>,
    ) -> Matrix {
        let (channels, taps) = (x.width, convolution.taps());
        recent.resize((taps - 1) * channels, 0.0);
        let inputs = [recent, span.of(x)].concat();
        recent.copy_from_slice(&inputs[span.rows.len() * channels..]);

        let stored = convolution.weight.to_f32();
        let by_tap: Vec<_> =
            (0..taps).flat_map(|tap| stored[tap..].iter().step_by(taps)).copied().collect();
        let bias = convolution.bias.as_ref().map_or(vec![0.0; channels], |bias| bias.to_f32());
        let mut outputs = Matrix { width: channels, values: bias.repeat(span.rows.len()) };
        self.for_each_row(
            &mut outputs,
            #[inline(always)]
            |index, row| {
                let window = inputs[index * channels..].chunks_exact(channels);
                for (weights, inputs) in by_tap.chunks_exact(channels).zip(window) {
                    row.iter_mut().zip(weights).zip(inputs).for_each(|((y, w), x)| *y += w * x);
                }
                row.iter_mut().for_each(|y| *y = silu(*y));
            },
        );
        outputs
    }
}
