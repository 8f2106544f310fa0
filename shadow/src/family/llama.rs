//! Llama, after transformers' `modeling_llama.py`. SmolLM2 is one.

use plumbline_kernels::Block;
use serde_json::json;

use super::Description;
use super::parts::Decoder;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6});
    let decoder = Decoder::new(config, defaults)?;
    config.allow_only("rope_interleaved", &[json!(false)])?;
    let (attention_bias, mlp_bias) = (config.flag("attention_bias")?, config.flag("mlp_bias")?);
    decoder.causal_lm(checkpoint, |layer, _| {
        let self_attn = decoder.attention(layer, attention_bias, attention_bias)?;
        Ok([Block::Attention(self_attn), decoder.mlp(layer, mlp_bias)?])
    })
}
