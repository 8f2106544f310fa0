//! Model families. Each is one file that describes its network, and one line in [`FAMILIES`].

mod hunyuan_v1_moe;
mod idefics3;
mod llama;
mod mistral;
mod module;
mod parts;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_vl;
mod qwen3_vl_moe;

use plumbline_kernels::{Network, VisionTower};
use serde_json::json;

use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};
use crate::{Error, Result};
use module::Module;

type Describe = fn(&Config, &Checkpoint) -> Result<Description>;

/// A family's `model_type`, and how its classes in `architectures` begin.
const FAMILIES: &[(&str, &str, Describe)] = &[
    ("hunyuan_v1_moe", "HunYuanMoEV1", hunyuan_v1_moe::describe),
    ("idefics3", "Idefics3", idefics3::describe),
    ("llama", "Llama", llama::describe),
    ("mistral", "Mistral", mistral::describe),
    ("qwen2", "Qwen2", qwen2::describe),
    ("qwen3", "Qwen3", qwen3::describe),
    ("qwen3_moe", "Qwen3Moe", qwen3_moe::describe),
    ("qwen3_5", "Qwen3_5", qwen3_5::describe),
    ("qwen3_5_moe", "Qwen3_5Moe", qwen3_5_moe::describe),
    ("qwen3_vl", "Qwen3VL", qwen3_vl::describe),
    ("qwen3_vl_moe", "Qwen3VLMoe", qwen3_vl_moe::describe),
    ("smolvlm", "SmolVLM", idefics3::describe),
];

pub struct Description {
    pub network: Network,
    /// The longest sequence that the model is meant for.
    pub context: usize,
    /// The tokens that stand for an image or a video, which must not be scored as text.
    pub placeholder_ids: [Option<u32>; 2],
    /// Present for a vision model. One whose tower can't be used still scores text.
    pub vision: Option<Result<VisionDescription>>,
}

/// How a model takes images.
pub struct VisionDescription {
    pub tower: VisionTower,
    /// Under M-RoPE, the axis that each of the network's frequencies follows.
    pub mrope_axes: Option<Vec<usize>>,
}

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let model_type: String = config.required("model_type")?;
    let architectures: Vec<String> = config.optional("architectures")?.unwrap_or_default();
    // A vision model's language part, saved alone, has the same type with `_text` after it.
    let family = FAMILIES.iter().find(|family| family.0 == model_type.trim_end_matches("_text"));
    let Some((_, class, describe)) = family else {
        let known: Vec<_> = FAMILIES.iter().map(|family| family.0).collect();
        let known = known.join(", ");
        return Err(Error::Config(format!(
            "`model_type` is {model_type:?}, but the reference implements only {known}"
        )));
    };
    for architecture in architectures {
        if !matches!(
            architecture.strip_prefix(class),
            Some("ForCausalLM" | "ForConditionalGeneration")
        ) {
            return Err(unsupported("architectures", json!([architecture])));
        }
    }
    let placeholder_ids = [config.optional("image_token_id")?, config.optional("video_token_id")?];
    Ok(Description { placeholder_ids, ..describe(config, checkpoint)? })
}
