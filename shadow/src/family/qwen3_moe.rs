//! Qwen3-MoE, after transformers' `modeling_qwen3_moe.py`: Qwen3 with experts for its MLPs.

use plumbline_kernels::{Block, Moe};
use serde_json::json;

use super::parts::Decoder;
use super::{Description, Module, qwen3};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    });
    let decoder = Decoder::new(config, defaults)?;
    let config = &decoder.config;
    let sliding_window = match config.flag("use_sliding_window")? {
        true => config.optional_size("sliding_window")?,
        false => None,
    };
    decoder.causal_lm(checkpoint, |layer, index| {
        let mlp = feed_forward(&decoder, layer, index, config.flag("norm_topk_prob")?)?;
        Ok([qwen3::attention(&decoder, layer, sliding_window)?, mlp])
    })
}

/// A layer's experts, or its plain MLP if the config gives it none.
pub fn feed_forward(
    decoder: &Decoder,
    layer: &Module,
    index: usize,
    norm_topk_prob: bool,
) -> Result<Block> {
    let (config, hidden) = (&decoder.config, decoder.hidden_size);
    let mlp_only_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    let sparse_step = config.optional_size("decoder_sparse_step")?.unwrap_or(1);
    if mlp_only_layers.contains(&index) || !(index + 1).is_multiple_of(sparse_step) {
        return decoder.mlp(layer, false);
    }
    // transformers 5 renamed it.
    let is_renamed = config.optional_size("num_local_experts")?.is_some();
    let num_experts = config.count(if is_renamed { "num_local_experts" } else { "num_experts" })?;
    Ok(Block::Moe(Moe {
        norm: decoder.norm(layer, "post_attention_layernorm", hidden)?,
        router: layer.linear("mlp.gate", hidden, num_experts, false)?,
        experts: decoder.experts(layer, num_experts, config.size("moe_intermediate_size")?)?,
        top_k: config.count("num_experts_per_tok")?,
        norm_topk_prob,
        shared_expert: None,
        shared_expert_gate: None,
    }))
}
