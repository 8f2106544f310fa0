//! Llama, after transformers' `modeling_llama.py`. SmolLM2 is one.

use plumbline_kernels::Block;
use serde_json::json;

use super::parts::Decoder;
use super::{Description, Module};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    describe_at(config, &Module::root(checkpoint).child("model"))
}

pub fn describe_at(config: &Config, model: &Module) -> Result<Description> {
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
    config.allow_only("rope_interleaved", &[json!(false)])?;
    let (attention_bias, mlp_bias) = (config.flag("attention_bias")?, config.flag("mlp_bias")?);
    let rope = decoder.rope_parameters.whole(decoder.head_dim)?;
    decoder.causal_lm_with(model, rope, |layer, _| {
        let self_attn = decoder.attention(layer, attention_bias, attention_bias)?;
        Ok([Block::Attention(self_attn), decoder.mlp(layer, mlp_bias)?])
    })
}
