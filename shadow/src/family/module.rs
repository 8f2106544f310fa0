//! A checkpoint's tensors, seen as the layers of transformers' tree of modules.

use plumbline_kernels::{LayerNorm, Linear, Tensor};

use crate::checkpoint::Checkpoint;
use crate::{Result, quantization};

/// A place in transformers' tree of modules, such as `model.layers.3.mlp`.
#[derive(Clone)]
pub struct Module<'a> {
    pub checkpoint: &'a Checkpoint,
    prefix: String,
}

impl<'a> Module<'a> {
    pub fn root(checkpoint: &'a Checkpoint) -> Self {
        Self { checkpoint, prefix: String::new() }
    }

    pub fn child(&self, name: impl std::fmt::Display) -> Self {
        Self { checkpoint: self.checkpoint, prefix: format!("{}{name}.", self.prefix) }
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.has(&format!("{}{name}", self.prefix))
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.checkpoint.tensor(&format!("{}{name}", self.prefix), shape)
    }

    /// Takes its arguments in the order of `nn.Linear`.
    pub fn linear(&self, name: &str, inputs: usize, outputs: usize, bias: bool) -> Result<Linear> {
        let module = self.child(name);
        Ok(Linear {
            weight: quantization::weight(self.checkpoint, &module.prefix, [outputs, inputs])?,
            bias: bias.then(|| module.tensor("bias", &[outputs])).transpose()?,
        })
    }

    /// A convolution whose stride is its kernel, as the linear layer that it is to each patch.
    pub fn convolution(&self, name: &str, shape: &[usize]) -> Result<Linear> {
        let (module, flat) = (self.child(name), [shape[0], shape[1..].iter().product()]);
        let weight = module.tensor("weight", shape)?.reshaped(&flat)?;
        Ok(Linear { weight, bias: Some(module.tensor("bias", &shape[..1])?) })
    }

    pub fn layer_norm(&self, name: &str, width: usize, eps: f32) -> Result<LayerNorm> {
        let tensor = |part| self.child(name).tensor(part, &[width]);
        Ok(LayerNorm { weight: tensor("weight")?, bias: tensor("bias")?, eps })
    }
}
