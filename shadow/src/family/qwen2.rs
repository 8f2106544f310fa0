//! Qwen2 and Qwen2.5, after transformers' `modeling_qwen2.py`: Llama with biases on q, k and v.

use plumbline_kernels::{Attention, Operation};
use serde_json::json;

use super::Description;
use super::decoder::Decoder;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let decoder = Decoder::new(config, defaults())?;
    // vLLM has this switch. transformers ignores it, and has only one setting.
    config.allow_only("qk_norm", &[json!(false)])?;
    let rope = decoder.rope()?;
    decoder.causal_lm(checkpoint, |layer, index| {
        let self_attn = Attention {
            sliding_window: sliding_window(&decoder, index)?,
            ..decoder.self_attn(layer, &rope, [true, false])?
        };
        decoder.layer(layer, Operation::Attention(self_attn), decoder.mlp(layer, false)?)
    })
}

/// The language model of Qwen2.5-VL. On text, M-RoPE is plain RoPE.
pub fn describe_vl(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({"max_window_layers": 80, "rms_norm_eps": 1e-5, "rope_theta": 1e6});
    describe(&config.text()?.with_defaults(defaults)?, checkpoint)
}

pub fn defaults() -> serde_json::Value {
    json!({
        "max_position_embeddings": 32_768,
        "max_window_layers": 28,
        "num_key_value_heads": 32,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    })
}

/// If the window is on at all, it is the layers from `max_window_layers` on that have it.
pub fn sliding_window(decoder: &Decoder, index: usize) -> Result<Option<usize>> {
    let enabled = decoder.config.flag("use_sliding_window")?;
    let slides = enabled && index >= decoder.config.required("max_window_layers")?;
    Ok(decoder.sliding_window(index, slides)?.filter(|_| enabled))
}
