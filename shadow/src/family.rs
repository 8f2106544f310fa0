//! Model families. Each is one file that describes its network, and a line in [`FAMILIES`].

mod decoder;
mod deepseek_v3;
mod deepseek_v32;
mod deepseek_v4;
mod experts;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod hunyuan;
mod idefics3;
mod llama;
mod minimax_m2;
mod minimax_m3;
mod mistral;
mod module;
mod nemotron_h;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;

use plumbline_kernels::{Network, VisionTower};
use serde_json::json;

use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};
use crate::{Error, Result};
use module::Module;

type Describe = fn(&Config, &Checkpoint) -> Result<Description>;

/// A family's `model_type`, and how its classes in `architectures` may begin.
const FAMILIES: &[(&str, &[&str], Describe)] = &[
    ("deepseek_v3", &["DeepseekV3"], deepseek_v3::describe),
    ("deepseek_v32", &["DeepseekV32"], deepseek_v32::describe),
    ("deepseek_v4", &["DeepseekV4"], deepseek_v4::describe),
    ("gemma3", &["Gemma3"], gemma3::describe),
    ("gemma4", &["Gemma4"], gemma4::describe),
    ("gemma4_unified", &["Gemma4Unified"], gemma4::describe_unified),
    ("glm4_moe", &["Glm4Moe"], glm4_moe::describe),
    ("glm4_moe_lite", &["Glm4MoeLite"], deepseek_v3::describe_glm),
    ("glm_moe_dsa", &["GlmMoeDsa"], deepseek_v32::describe_glm),
    ("gpt_oss", &["GptOss"], gpt_oss::describe),
    ("granite", &["Granite"], granite::describe),
    ("granitemoe", &["GraniteMoe"], granite::describe_moe),
    ("hunyuan_image_3_moe", &["HunyuanImage3"], hunyuan::describe_image),
    ("hunyuan_v1_moe", &["HunYuanMoEV1"], hunyuan::describe),
    ("idefics3", &["Idefics3"], idefics3::describe),
    ("kimi_k2", &["DeepseekV3"], deepseek_v3::describe),
    ("kimi_k25", &["KimiK25", "Kimi_K25"], deepseek_v3::describe_kimi),
    ("llama", &["Llama"], llama::describe),
    ("minimax_m2", &["MiniMaxM2"], minimax_m2::describe),
    ("minimax_m3_vl", &["MiniMaxM3Sparse", "MiniMaxM3VL"], minimax_m3::describe),
    ("ministral3", &["Ministral3"], mistral::describe_ministral3),
    ("mistral", &["Mistral"], mistral::describe),
    ("mistral3", &["Mistral3"], mistral::describe_mistral3),
    ("mixtral", &["Mixtral"], mistral::describe_mixtral),
    ("nemotron_h", &["NemotronH"], nemotron_h::describe),
    ("phi3", &["Phi3"], phi3::describe),
    ("qwen2", &["Qwen2"], qwen2::describe),
    ("qwen2_5_vl", &["Qwen2_5_VL"], qwen2::describe_vl),
    ("qwen3", &["Qwen3"], qwen3::describe),
    ("qwen3_5", &["Qwen3_5"], qwen3_5::describe),
    ("qwen3_5_moe", &["Qwen3_5Moe"], qwen3_5::describe_moe),
    ("qwen3_asr", &["Qwen3ASR"], qwen3::describe_asr),
    ("qwen3_moe", &["Qwen3Moe"], qwen3_moe::describe),
    ("qwen3_next", &["Qwen3Next"], qwen3_next::describe),
    ("qwen3_vl", &["Qwen3VL"], qwen3_vl::describe),
    ("qwen3_vl_moe", &["Qwen3VLMoe"], qwen3_vl::describe_moe),
    ("smolvlm", &["SmolVLM"], idefics3::describe),
];

/// The keys under which configs give the tokens for an image, for a video and for audio.
const PLACEHOLDER_KEYS: [&[&str]; 3] = [
    &["image_token_id", "image_token_index", "media_placeholder_token_id"],
    &["video_token_id", "video_token_index"],
    &["audio_token_id"],
];

/// Parts of the names of towers and of what joins them to a language model.
const TOWERS: [&str; 5] = ["audio", "patch_merge", "projector", "vision", "visual"];

pub struct Description {
    pub network: Network,
    /// The tokens that stand for an image, a video and audio, which must not be scored as text.
    pub placeholder_ids: [Option<u32>; 3],
    /// Present for a model whose tower is implemented. One that can't be used still scores text.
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
    let (_, classes, describe) =
        family.ok_or_else(|| unsupported("model_type", json!(model_type)))?;
    for architecture in architectures {
        let mut tasks = classes.iter().filter_map(|class| architecture.strip_prefix(class));
        if !tasks
            .any(|task| ["ForCausalLM", "ForCausalMM", "ForConditionalGeneration"].contains(&task))
        {
            return Err(unsupported("architectures", json!([architecture])));
        }
    }
    let mut description = describe(config, checkpoint)?;
    description.network.validate().map_err(|error| Error::Config(error.to_string()))?;
    for (id, keys) in description.placeholder_ids.iter_mut().zip(PLACEHOLDER_KEYS) {
        for key in keys {
            *id = id.or(config.optional(key)?);
        }
    }
    Ok(description)
}

impl Description {
    /// The tensors that it has no place for, and that may be meant to change the scores of text.
    pub fn unused<'a>(&self, checkpoint: &'a Checkpoint) -> Vec<&'a str> {
        let mut unused = checkpoint.unused();
        unused
            .retain(|name| self.vision.is_some() || !TOWERS.iter().any(|part| name.contains(part)));
        unused
    }
}
