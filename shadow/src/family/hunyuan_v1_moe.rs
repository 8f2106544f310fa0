//! Hunyuan MoE, after transformers' `modeling_hunyuan_v1_moe.py`.

use plumbline_kernels::{Attention, Block, Moe};
use serde_json::json;

use super::parts::Decoder;
use super::{Description, Module};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::{Result, rope};

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5});
    let decoder = Decoder::new(config, defaults)?;
    // Tencent's own code has these switches. transformers ignores them, and has only one setting.
    for off in ["group_limited_greedy", "mlp_bias", "moe_drop_tokens", "use_cla", "use_mla"] {
        config.allow_only(off, &[json!(false)])?;
    }
    for on in ["use_mixed_mlp_moe", "use_qk_norm", "use_rotary_pos_emb"] {
        config.allow_only(on, &[json!(true)])?;
    }
    config.allow_only("moe_layer_num_skipped", &[json!(0)])?;

    let (hidden, head_dim, bias) =
        (decoder.hidden_size, decoder.head_dim, config.flag("attention_bias")?);
    let intermediate = config.size("intermediate_size")?;
    let mut rope = decoder.rope_parameters.whole(head_dim)?;
    let parameters = &decoder.rope_parameters.parameters;
    if decoder.rope_parameters.rope_type == "dynamic"
        && parameters.optional::<f64>("alpha")?.is_some()
    {
        let stretch = parameters.positive("alpha")?.powf(head_dim as f64 / (head_dim as f64 - 2.0));
        rope = rope::unscaled(parameters.positive("rope_theta")? * stretch, head_dim);
    }

    decoder.causal_lm_with(&Module::root(checkpoint).child("model"), rope, |layer, index| {
        let self_attn = Attention {
            q_norm: Some(decoder.norm(layer, "self_attn.query_layernorm", head_dim)?),
            k_norm: Some(decoder.norm(layer, "self_attn.key_layernorm", head_dim)?),
            norm_after_rope: true,
            ..decoder.attention(layer, bias, bias)?
        };
        let num_experts = config.count_in_layer("num_experts", index)?;
        let mlp = Moe {
            norm: decoder.norm(layer, "post_attention_layernorm", hidden)?,
            router: layer.linear("mlp.gate.wg", hidden, num_experts, false)?,
            experts: decoder.experts(layer, num_experts, intermediate)?,
            top_k: config.count_in_layer("moe_topk", index)?,
            norm_topk_prob: true,
            shared_expert: Some(decoder.expert(
                &layer.child("mlp.shared_mlp"),
                intermediate,
                false,
            )?),
            shared_expert_gate: None,
        };
        Ok([Block::Attention(self_attn), Block::Moe(mlp)])
    })
}
