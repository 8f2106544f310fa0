//! Quantized weights, in the layouts of their makers' libraries.
//!
//! The config only says whether a [`scheme`] is known. A matrix's format follows from its own
//! tensors, since many checkpoints mix several.
//!
//! Only the weights are taken as quantized. The reference shows what those weights say when nothing
//! else is rounded, so scales for activations and for the KV cache go unused.

mod floats;
mod integers;
mod scheme;

use plumbline_kernels::{Scales, Tensor};
use safetensors::Dtype as Stored;

use crate::checkpoint::{Checkpoint, bad};
use crate::{Error, Result};
pub use floats::stack;
pub use scheme::{FILES, KEYS, check};

/// Tensors that would change what a weight means.
const UNSUPPORTED: [&str; 2] = ["pre_quant_scale", "svdquant_lora_a"];
/// Where scales are kept. Despite its name, `weight_scale_inv` multiplies too.
const GRIDS: [&str; 3] = ["weight_scale", "weight_scale_inv", "scale"];

/// The tensors of one linear layer.
struct Parts<'a> {
    checkpoint: &'a Checkpoint,
    prefix: &'a str,
    /// `[outputs, inputs]`.
    shape: [usize; 2],
}

/// The weight of the linear layer whose tensors start with `prefix`, still packed if it is stored so.
pub fn weight(checkpoint: &Checkpoint, prefix: &str, shape: [usize; 2]) -> Result<Tensor> {
    let parts = Parts { checkpoint, prefix, shape };
    parts.refuse(&UNSUPPORTED)?;
    let elements = if parts.has("weight_packed") { "weight_packed" } else { "weight" };
    let (packed, scales) = match parts.dtype(elements) {
        None if parts.has("qweight") => parts.gptq_or_awq()?,
        Some(Stored::I32) => parts.packed_integers(elements)?,
        // DeepSeek keeps FP4 in signed bytes.
        Some(Stored::I8) if !parts.has("scale") => parts.signed_bytes(elements)?,
        Some(Stored::F8_E4M3 | Stored::U8 | Stored::I8) => parts.small_floats(elements)?,
        _ => {
            let weight = checkpoint.tensor(&parts.name("weight"), &shape)?;
            // Weights with scales are yet to be rounded, which a server does as it loads them.
            return parts.refuse(&GRIDS).map(|()| weight);
        }
    };
    scaled(&parts.name(elements), packed, scales)
}

impl Parts<'_> {
    fn name(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.prefix)
    }

    fn dtype(&self, suffix: &str) -> Option<Stored> {
        self.checkpoint.info(&self.name(suffix)).map(|info| info.dtype)
    }

    fn has(&self, suffix: &str) -> bool {
        self.dtype(suffix).is_some()
    }

    fn refuse(&self, suffixes: &[&str]) -> Result<()> {
        match suffixes.iter().find(|suffix| self.has(suffix)) {
            Some(suffix) => Err(Error::Checkpoint(format!(
                "the checkpoint has {}, which the reference does not implement",
                self.name(suffix)
            ))),
            None => Ok(()),
        }
    }

    /// A factor for the whole matrix, for each row or for each block.
    fn scales(&self) -> Result<Scales> {
        let name = self.name(GRIDS.iter().find(|grid| self.has(grid)).unwrap_or(&GRIDS[0]));
        let grid = self.checkpoint.scales(&name)?;
        let shape = match *grid.shape() {
            [] => [1, 1],
            [rows] => [rows, 1],
            [rows, columns] | [rows, 1, columns, 1] => [rows, columns],
            ref other => {
                return Err(bad(&name, format!("has shape {other:?}, which is not one of scales")));
            }
        };
        Ok(in_blocks(grid.reshaped(&shape)?, self.shape))
    }
}

/// Blocks whose sides are powers of two can be told from the number of scales alone.
fn in_blocks(grid: Tensor, shape: [usize; 2]) -> Scales {
    let block = [0, 1].map(|axis| match grid.shape()[axis] {
        0 | 1 => shape[axis],
        blocks => shape[axis].div_ceil(blocks).next_power_of_two(),
    });
    Scales::new(grid, block)
}

fn scaled(name: &str, packed: Tensor, scales: Scales) -> Result<Tensor> {
    packed
        .scaled(scales)
        .map_err(|error| Error::Checkpoint(format!("the checkpoint's {name}: {error}")))
}
