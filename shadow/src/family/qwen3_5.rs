//! Qwen3.5, after transformers' `modeling_qwen3_5.py`.
//!
//! Most layers use the gated delta rule, and every few gated attention. The tower and M-RoPE are
//! Qwen3-VL's, without the deep stack.

use plumbline_kernels::{Attention, Block, GatedDeltaNet, RmsNorm};
use serde_json::json;

use super::parts::Decoder;
use super::{Description, Module, VisionDescription, qwen3_vl};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    describe_with(config, checkpoint, |decoder, layer| decoder.mlp(layer, false))
}

/// The model around the block that `mlp` makes of each layer.
pub fn describe_with(
    config: &Config,
    checkpoint: &Checkpoint,
    mlp: impl Fn(&Decoder, &Module) -> Result<Block>,
) -> Result<Description> {
    let defaults = json!({
        "full_attention_interval": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": config.flag("tie_word_embeddings")?,
    });
    let text_config = config.section("text_config")?;
    let decoder = Decoder {
        zero_centered_norms: true,
        ..Decoder::new(text_config.as_ref().unwrap_or(config), defaults)?
    };
    let (vision_config, config) = (config.section("vision_config")?, &decoder.config);
    // vLLM has these switches. transformers ignores them, and has only one setting.
    config.allow_only("attn_output_gate", &[json!(true)])?;
    config.allow_only("layer_scale", &[json!(false)])?;
    config.allow_only("output_gate_type", &[json!("silu"), json!("swish")])?;

    let rotary_part = decoder.rope_parameters.parameters.positive("partial_rotary_factor")?;
    if rotary_part > 1.0 {
        return Err(unsupported("partial_rotary_factor", rotary_part));
    }
    let rope = decoder.rope_parameters.rope((decoder.head_dim as f64 * rotary_part) as usize)?;
    let mut model = Module::root(checkpoint).child("model");
    let vision = vision_config.map(|vision| {
        Ok(VisionDescription {
            tower: qwen3_vl::tower(&vision, &model.child("visual"), &[])?,
            mrope_axes: Some(qwen3_vl::mrope_axes(&decoder, rope.inv_freq.len(), [11, 11, 10])?),
        })
    });
    if model.has("language_model.norm.weight") {
        model = model.child("language_model");
    }

    let interval = config.size("full_attention_interval")?;
    let description = decoder.causal_lm_with(&model, rope, |layer, index| {
        let mixer = match decoder.layer_type(index)?.as_deref() {
            None if (index + 1).is_multiple_of(interval) => self_attn(&decoder, layer)?,
            Some("full_attention") => self_attn(&decoder, layer)?,
            None | Some("linear_attention") => linear_attn(&decoder, layer)?,
            Some(other) => return Err(unsupported("layer_types", json!(other))),
        };
        Ok([mixer, mlp(&decoder, layer)?])
    })?;
    Ok(Description { vision, ..description })
}

fn self_attn(decoder: &Decoder, layer: &Module) -> Result<Block> {
    let bias = decoder.config.flag("attention_bias")?;
    Ok(Block::Attention(Attention {
        q_norm: Some(decoder.norm(layer, "self_attn.q_norm", decoder.head_dim)?),
        k_norm: Some(decoder.norm(layer, "self_attn.k_norm", decoder.head_dim)?),
        ..decoder.gated_attention(layer, bias)?
    }))
}

fn linear_attn(decoder: &Decoder, layer: &Module) -> Result<Block> {
    let (config, module, hidden) =
        (&decoder.config, layer.child("linear_attn"), decoder.hidden_size);
    let (key_heads, key_dim) =
        (config.size("linear_num_key_heads")?, config.size("linear_key_head_dim")?);
    let value_heads = config.size("linear_num_value_heads")?;
    let value_dim = config.size("linear_value_head_dim")?;
    let values = value_heads * value_dim;
    let channels = 2 * key_heads * key_dim + values;
    Ok(Block::GatedDeltaNet(GatedDeltaNet {
        norm: decoder.norm(layer, "input_layernorm", hidden)?,
        in_proj_qkv: module.linear("in_proj_qkv", hidden, channels, false)?,
        in_proj_z: module.linear("in_proj_z", hidden, values, false)?,
        in_proj_b: module.linear("in_proj_b", hidden, value_heads, false)?,
        in_proj_a: module.linear("in_proj_a", hidden, value_heads, false)?,
        conv1d: module
            .tensor("conv1d.weight", &[channels, 1, config.size("linear_conv_kernel_dim")?])?,
        a_log: module.tensor("A_log", &[value_heads])?,
        dt_bias: module.tensor("dt_bias", &[value_heads])?,
        // The one norm here whose weight isn't centered on zero.
        out_norm: RmsNorm {
            weight: module.tensor("norm.weight", &[value_dim])?,
            eps: decoder.rms_norm_eps,
        },
        out_proj: module.linear("out_proj", values, hidden, false)?,
        key_heads,
        value_heads,
        key_dim,
        value_dim,
    }))
}
