//! How coarsely a server of each precision computes with one checkpoint.

use plumbline_canonicalizer::ModelFiles;
use plumbline_kernels::{Rounding as Steps, Scores};
use plumbline_verdict::protocol::Rounding;
use serde_json::Value;

use crate::{Result, quantization};

const BF16: f32 = 1.0 / 128.0;
const FP8: f32 = 1.0 / 8.0;
/// A bf16 server also rounds each product, each norm and the residual stream. This step, in the
/// inputs alone, moves logits about as far as all that does.
const ALL_IN_BF16: f32 = 4.0 * BF16;
/// Matches four bits with a scale for every 32 values, rounded to the nearest.
const FOUR_BITS: f32 = 0.5;

/// What a checkpoint has settled about a server's precision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoredPrecision {
    /// The reference then has the server's very weights.
    has_rounded_weights: bool,
    has_4bit_activations: bool,
}

impl StoredPrecision {
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let config = files.json("config.json")?.unwrap_or_default();
        let mut schemes = Vec::new();
        for config in [&config, &config["text_config"]] {
            schemes.extend(quantization::KEYS.iter().filter_map(|key| config.get(key)).cloned());
        }
        for file in quantization::FILES {
            schemes.extend(files.json(file)?);
        }
        Ok(Self::of(&schemes))
    }

    fn of(schemes: &[Value]) -> Self {
        Self {
            has_rounded_weights: schemes.iter().any(Value::is_object),
            has_4bit_activations: schemes.iter().any(has_4bit_activations),
        }
    }

    pub fn steps(self, rounding: Rounding) -> Steps {
        let inputs = match rounding {
            Rounding::Bits16 => return Steps { inputs: ALL_IN_BF16, cache: BF16 },
            Rounding::Bits4 => FOUR_BITS,
            Rounding::Checkpoint if self.has_4bit_activations => FOUR_BITS,
            Rounding::Bits8 | Rounding::Checkpoint if self.has_rounded_weights => FP8,
            // The errors of weights and of activations are independent.
            Rounding::Bits8 | Rounding::Checkpoint => FP8 * std::f32::consts::SQRT_2,
        };
        Steps { inputs, cache: FP8 }
    }
}

/// ModelOpt names an algorithm, and compressed-tensors a width, for the model or for some layers.
fn has_4bit_activations(scheme: &Value) -> bool {
    scheme["quant_algo"].as_str().is_some_and(|name| name.eq_ignore_ascii_case("NVFP4"))
        || scheme["input_activations"]["num_bits"] == 4
        || scheme.as_object().is_some_and(|parts| parts.values().any(has_4bit_activations))
}

/// Servers of every precision hold logits in bf16, where those near 20 are an eighth apart.
pub fn round_logits(row: &mut Scores) {
    let top = row.top.iter_mut().map(|(_, logit)| logit);
    top.chain(&mut row.chosen).for_each(|logit| *logit = half::bf16::from_f32(*logit).to_f32());
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_undeclared_server_gets_eight_bits_unless_the_checkpoint_says_four() {
        let step =
            |scheme: Value| StoredPrecision::of(&[scheme]).steps(Rounding::Checkpoint).inputs;
        let group = |activations: Value| json!({"config_groups": {"all": {"weights": {"num_bits": 4}, "input_activations": activations}}});
        assert!(step(Value::Null) > FP8);
        assert_eq!(step(json!({"quant_method": "fp8"})), FP8);
        assert_eq!(step(json!({"quantization": {"quant_algo": "W4A16_NVFP4"}})), FP8);
        assert_eq!(step(group(Value::Null)), FP8);
        assert_eq!(step(json!({"quantization": {"quant_algo": "NVFP4"}})), FOUR_BITS);
        assert_eq!(step(group(json!({"num_bits": 4}))), FOUR_BITS);
    }
}
