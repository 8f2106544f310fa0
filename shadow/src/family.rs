//! Model families. Each is one file that describes its network, and one line in [`FAMILIES`].

mod llama;
mod mistral;
mod parts;
mod qwen2;
mod qwen3;

use plumbline_kernels::Network;
use serde_json::json;

use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};
use crate::{Error, Result};

type Describe = fn(&Config, &Checkpoint) -> Result<Description>;

/// `model_type`, the class in `architectures`, and the family.
const FAMILIES: &[(&str, &str, Describe)] = &[
    ("llama", "LlamaForCausalLM", llama::describe),
    ("mistral", "MistralForCausalLM", mistral::describe),
    ("qwen2", "Qwen2ForCausalLM", qwen2::describe),
    ("qwen3", "Qwen3ForCausalLM", qwen3::describe),
];

pub struct Description {
    pub network: Network,
    /// The longest sequence that the model is meant for.
    pub context: usize,
}

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let model_type: String = config.required("model_type")?;
    let architectures: Vec<String> = config.optional("architectures")?.unwrap_or_default();
    let family = FAMILIES.iter().find(|(name, class, _)| {
        *name == model_type && architectures.iter().all(|listed| listed == class)
    });
    let Some((.., describe)) = family else {
        let known: Vec<_> = FAMILIES.iter().map(|family| family.1).collect();
        return Err(Error::Config(format!(
            "the reference does not implement model type {model_type:?} with architectures \
             {architectures:?}; it has {}",
            known.join(", ")
        )));
    };
    if let Some(quantization) = config.section("quantization_config")? {
        let method = quantization.optional::<String>("quant_method")?;
        return Err(unsupported("quantization_config.quant_method", json!(method)));
    }
    describe(config, checkpoint)
}
