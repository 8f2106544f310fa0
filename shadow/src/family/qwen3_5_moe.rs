//! Qwen3.5-MoE, after transformers' `modeling_qwen3_5_moe.py`.

use plumbline_kernels::{Block, Moe};
use serde_json::json;

use super::{Description, qwen3_5};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    qwen3_5::describe_with(config, checkpoint, |decoder, layer| {
        let (config, hidden) = (&decoder.config, decoder.hidden_size);
        config.allow_only("norm_topk_prob", &[json!(true)])?;
        let num_experts = config.count("num_experts")?;
        let shared_size = config.size("shared_expert_intermediate_size")?;
        Ok(Block::Moe(Moe {
            norm: decoder.norm(layer, "post_attention_layernorm", hidden)?,
            router: layer.linear("mlp.gate", hidden, num_experts, false)?,
            experts: decoder.experts(layer, num_experts, config.size("moe_intermediate_size")?)?,
            top_k: config.count("num_experts_per_tok")?,
            norm_topk_prob: true,
            shared_expert: Some(decoder.expert(
                &layer.child("mlp.shared_expert"),
                shared_size,
                false,
            )?),
            shared_expert_gate: Some(layer.linear("mlp.shared_expert_gate", hidden, 1, false)?),
        }))
    })
}
