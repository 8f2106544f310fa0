//! A checkpoint's tensors, seen as the layers of transformers' tree of modules.

use plumbline_kernels::{Convolution, LayerNorm, Linear, Tensor};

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

    /// An empty name is this module itself.
    pub fn child(&self, name: impl std::fmt::Display) -> Self {
        let name = name.to_string();
        let prefix = if name.is_empty() { self.prefix.clone() } else { self.name(&(name + ".")) };
        Self { checkpoint: self.checkpoint, prefix }
    }

    /// Of several names for one module or tensor, the first that the checkpoint has, or else the
    /// very first. Makers publish under one name, and transformers may save under another.
    pub fn either<'n>(&self, names: &[&'n str]) -> &'n str {
        names.iter().find(|name| self.has(name)).unwrap_or(&names[0])
    }

    /// Whether there is a tensor or a module of this name.
    pub fn has(&self, name: &str) -> bool {
        self.shape(name).is_some() || self.checkpoint.has_any(&self.child(name).prefix)
    }

    pub fn shape(&self, name: &str) -> Option<&'a [usize]> {
        self.checkpoint.info(&self.name(name)).map(|info| info.shape.as_slice())
    }

    /// Notes that these modules play no part in scoring text.
    pub fn leave_out(&self, names: &[&str]) {
        names.iter().for_each(|name| self.checkpoint.leave_out(&self.child(name).prefix));
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.checkpoint.tensor(&self.name(name), shape)
    }

    pub fn indices(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.checkpoint.indices(&self.name(name), shape)
    }

    /// Takes its arguments in the order of `nn.Linear`.
    pub fn linear(&self, name: &str, inputs: usize, outputs: usize, bias: bool) -> Result<Linear> {
        let module = self.child(name);
        Ok(Linear {
            weight: quantization::weight(self.checkpoint, &module.prefix, [outputs, inputs])?,
            bias: bias.then(|| module.tensor("bias", &[outputs])).transpose()?,
        })
    }

    /// The matrices of `[count, outputs, inputs]`, which may each be stored with the inputs first.
    pub fn stack(&self, name: &str, shape: [usize; 3], inputs_first: bool) -> Result<Vec<Tensor>> {
        quantization::stack(self.checkpoint, &self.name(name), shape, inputs_first)
    }

    /// A convolution whose stride is its kernel, as the linear layer that it is to each patch.
    pub fn convolution(&self, name: &str, shape: &[usize]) -> Result<Linear> {
        let (module, flat) = (self.child(name), [shape[0], shape[1..].iter().product()]);
        let weight = module.tensor("weight", shape)?.reshaped(&flat)?;
        Ok(Linear { weight, bias: Some(module.tensor("bias", &shape[..1])?) })
    }

    /// The convolution along the tokens that comes before a recurrence.
    pub fn conv1d(&self, channels: usize, taps: usize, bias: bool) -> Result<Convolution> {
        Ok(Convolution {
            weight: self.tensor("conv1d.weight", &[channels, 1, taps])?,
            bias: bias.then(|| self.tensor("conv1d.bias", &[channels])).transpose()?,
        })
    }

    pub fn layer_norm(&self, name: &str, width: usize, eps: f32) -> Result<LayerNorm> {
        let tensor = |part| self.child(name).tensor(part, &[width]);
        Ok(LayerNorm { weight: tensor("weight")?, bias: tensor("bias")?, eps })
    }

    fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}
