//! The small modules that operations are made of.

use std::ops::Range;

use crate::{Error, Result, Tensor};

/// `x · weightᵀ + bias`.
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
}

/// `x / sqrt(mean(x²) + eps) * weight`, over each run of values that is as long as the weight.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    /// One factor per element.
    pub weight: Tensor,
    /// `rms_norm_eps`.
    pub eps: f32,
}

/// A causal convolution of each channel along the tokens, followed by SiLU.
#[derive(Clone, Debug)]
pub struct Convolution {
    /// `[channels, 1, taps]`. The last tap is the token's own, and zeros precede the first token.
    pub weight: Tensor,
    /// `[channels]`.
    pub bias: Option<Tensor>,
}

impl Linear {
    /// How many values it gives.
    pub fn outputs(&self) -> usize {
        self.weight.shape().first().copied().unwrap_or(0)
    }

    /// Takes apart a projection that holds several. Its outputs are one or more rounds of parts of
    /// these widths.
    pub fn split<const N: usize>(&self, widths: [usize; N]) -> Result<[Self; N]> {
        let (period, mut start) = (widths.iter().sum(), 0);
        let mut parts = std::array::from_fn(|_| self.clone());
        for (part, width) in parts.iter_mut().zip(widths) {
            *part = self.outputs_of_every(start..start + width, period)?;
            start += width;
        }
        Ok(parts)
    }

    /// The projection that gives the same `outputs` out of every `period`.
    pub fn outputs_of_every(&self, outputs: Range<usize>, period: usize) -> Result<Self> {
        let weight = self.weight.rows_of_every(outputs.clone(), period)?;
        let bias = self.bias.as_ref().map(|bias| {
            let column = bias.reshaped(&[self.outputs(), 1])?;
            column.rows_of_every(outputs, period)?.reshaped(&weight.shape()[..1])
        });
        Ok(Self { bias: bias.transpose()?, weight })
    }

    pub(crate) fn validate(&self, name: &str, outputs: usize, inputs: usize) -> Result<()> {
        expect(name, &self.weight, &[outputs, inputs])?;
        self.bias.iter().try_for_each(|bias| expect(&format!("{name}'s bias"), bias, &[outputs]))
    }
}

impl From<Tensor> for Linear {
    fn from(weight: Tensor) -> Self {
        Self { weight, bias: None }
    }
}

impl Convolution {
    /// How many tokens it spans.
    pub(crate) fn taps(&self) -> usize {
        self.weight.shape().last().copied().unwrap_or(0)
    }

    pub(super) fn validate(&self, channels: usize) -> Result<()> {
        expect("conv1d", &self.weight, &[channels, 1, self.taps()])?;
        self.bias.iter().try_for_each(|bias| expect("conv1d's bias", bias, &[channels]))
    }
}

pub(crate) fn expect(name: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
    let actual = tensor.shape();
    if actual != shape {
        Err(Error::Invalid(format!("{name} has shape {actual:?}, but should have {shape:?}")))
    } else if shape.contains(&0) {
        Err(Error::Invalid(format!("{name} is empty")))
    } else {
        Ok(())
    }
}
