//! Qwen3-VL-MoE, after transformers' `modeling_qwen3_vl_moe.py`: Qwen3-VL with Qwen3-MoE's experts.

use serde_json::json;

use super::{Description, qwen3_moe, qwen3_vl};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let text = Config::new(config.required("text_config")?)?;
    // vLLM has this switch. transformers ignores it, and has only one setting.
    text.allow_only("norm_topk_prob", &[json!(true)])?;
    let text = text.with_defaults(json!({"head_dim": null}))?;
    qwen3_vl::describe_with(config, &text, checkpoint, |decoder, layer, index| {
        qwen3_moe::feed_forward(decoder, layer, index, true)
    })
}
