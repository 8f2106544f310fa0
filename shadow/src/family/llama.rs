//! Llama, after transformers' `modeling_llama.py`. SmolLM2 is one.

use plumbline_kernels::Operation;
use serde_json::json;

use super::Description;
use super::decoder::Decoder;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    describe_with(&decoder(config)?, checkpoint)
}

pub fn decoder(config: &Config) -> Result<Decoder> {
    // Inside a vision model's config, transformers 4 leaves out every value that is a default.
    let defaults = json!({
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "max_position_embeddings": 2048,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "rms_norm_eps": 1e-6,
        "vocab_size": 32_000,
    });
    let decoder = Decoder::new(config, defaults)?;
    let config = &decoder.config;
    config.allow_only("rope_interleaved", &[json!(false)])?;
    // vLLM gives effect to these, and transformers does not.
    for key in ["bias", "qkv_bias"] {
        config.allow_only(key, &[json!(config.flag("attention_bias")?)])?;
    }
    config
        .allow_only("layer_types", &[json!(vec!["full_attention"; decoder.num_hidden_layers])])?;
    match config.optional_size("sliding_window")? {
        Some(window) if window < config.size("max_position_embeddings")? => {
            Err(unsupported("sliding_window", window))
        }
        _ => Ok(decoder),
    }
}

pub fn describe_with(decoder: &Decoder, checkpoint: &Checkpoint) -> Result<Description> {
    let (config, rope) = (&decoder.config, decoder.rope()?);
    let (attention_bias, mlp_bias) = (config.flag("attention_bias")?, config.flag("mlp_bias")?);
    decoder.causal_lm(checkpoint, |layer, _| {
        let self_attn = decoder.self_attn(layer, &rope, [attention_bias; 2])?;
        decoder.layer(layer, Operation::Attention(self_attn), decoder.mlp(layer, mlp_bias)?)
    })
}
