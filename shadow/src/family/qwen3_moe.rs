//! Qwen3-MoE, after transformers' `modeling_qwen3_moe.py`: Qwen3 with experts for its MLPs.

use plumbline_kernels::{Moe, Operation, Router};
use serde_json::json;

use super::decoder::Decoder;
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
    let (config, rope) = (&decoder.config, decoder.rope()?);
    // vLLM would add a shared expert, and transformers would not.
    config.allow_only("shared_expert_intermediate_size", &[json!(0)])?;
    let sliding_window = match config.flag("use_sliding_window")? {
        true => config.optional_size("sliding_window")?,
        false => None,
    };
    decoder.causal_lm(checkpoint, |layer, index| {
        let mlp = feed_forward(&decoder, layer, index, config.flag("norm_topk_prob")?)?;
        decoder.layer(layer, qwen3::attention(&decoder, layer, &rope, sliding_window)?, mlp)
    })
}

/// A layer's experts, or its plain MLP if the config gives it none.
pub fn feed_forward(
    decoder: &Decoder,
    layer: &Module,
    index: usize,
    normalize: bool,
) -> Result<Operation> {
    let (config, module) = (&decoder.config, layer.child("mlp"));
    let mlp_only_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    let sparse_step = config.optional_size("decoder_sparse_step")?.unwrap_or(1);
    if mlp_only_layers.contains(&index) || !(index + 1).is_multiple_of(sparse_step) {
        return decoder.mlp(layer, false);
    }
    // transformers 5 renamed it.
    let is_renamed = config.optional_size("num_local_experts")?.is_some();
    let count = config.count(if is_renamed { "num_local_experts" } else { "num_experts" })?;
    let router = Router { normalize, ..decoder.router(&module, "gate", count)? };
    let width = config.size("moe_intermediate_size")?;
    Ok(Operation::Moe(Moe::new(router, decoder.experts(&module.child("experts"), count, width)?)))
}
