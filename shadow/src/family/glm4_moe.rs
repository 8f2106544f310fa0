//! GLM-4.5 to 4.7, after transformers' `modeling_glm4_moe.py`: grouped-query attention with partial
//! RoPE, and DeepSeek V3's experts.

use plumbline_kernels::Operation;
use serde_json::json;

use super::Description;
use super::decoder::Decoder;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({
        "first_k_dense_replace": 1,
        "max_position_embeddings": 131_072,
        "n_group": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": true,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.0,
        "topk_group": 1,
    });
    let decoder = Decoder::new(config, defaults)?;
    let (config, rope) = (&decoder.config, decoder.rope_parameters()?.partial(decoder.head_dim)?);
    decoder.causal_lm(checkpoint, |layer, index| {
        let mut self_attn =
            decoder.self_attn(layer, &rope, [config.flag("attention_bias")?, false])?;
        if config.flag("use_qk_norm")? {
            self_attn = decoder.with_head_norms(layer, self_attn)?;
        }
        let mlp = if index < config.required("first_k_dense_replace")? {
            decoder.mlp(layer, false)?
        } else {
            Operation::Moe(decoder.grouped_moe(&layer.child("mlp"))?)
        };
        decoder.layer(layer, Operation::Attention(self_attn), mlp)
    })
}
