//! Qwen3-Next, after transformers' `modeling_qwen3_next.py`.
//!
//! Most layers use the gated delta rule, and every few gated attention.

use plumbline_kernels::{GatedDeltaNet, Linear, Operation, RmsNorm, Rope};
use serde_json::json;

use super::decoder::{Decoder, rotate};
use super::{Description, Module, qwen3_moe};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};

/// Loads the delta rule's projections to `q`, `k`, `v`, `z`, `b` and `a`, which have these widths.
pub type InProj = fn(&Decoder, &Module, [usize; 6]) -> Result<[Linear; 6]>;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let decoder = decoder(&config.with_defaults(json!({"norm_topk_prob": true}))?)?;
    describe_with(&decoder, checkpoint, in_proj, |layer, index| {
        feed_forward(&decoder, layer, index, decoder.config.flag("norm_topk_prob")?)
    })
}

/// Two tensors hold them all, one key head after the other.
fn in_proj(decoder: &Decoder, module: &Module, widths: [usize; 6]) -> Result<[Linear; 6]> {
    let (hidden, key_heads) = (decoder.hidden_size, decoder.config.count("linear_num_key_heads")?);
    let [q, k, v, z, b, a] = widths.map(|width| width / key_heads);
    let qkvz = module.linear("in_proj_qkvz", hidden, widths[..4].iter().sum(), false)?;
    let ba = module.linear("in_proj_ba", hidden, widths[4..].iter().sum(), false)?;
    let ([q, k, v, z], [b, a]) = (qkvz.split([q, k, v, z])?, ba.split([b, a])?);
    Ok([q, k, v, z, b, a])
}

pub fn decoder(config: &Config) -> Result<Decoder> {
    let defaults = json!({
        "full_attention_interval": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
        "rms_norm_eps": 1e-6,
    });
    // vLLM has these switches. transformers ignores them, and has only one setting.
    config.allow_only("attn_output_gate", &[json!(true)])?;
    config.allow_only("layer_scale", &[json!(false)])?;
    config.allow_only("output_gate_type", &[json!("silu"), json!("swish")])?;
    config.allow_only("qkv_bias", &[json!(config.flag("attention_bias")?)])?;
    config.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
    Ok(Decoder { norm_offset: 1.0, ..Decoder::new(config, defaults)? })
}

pub fn describe_with(
    decoder: &Decoder,
    checkpoint: &Checkpoint,
    in_proj: InProj,
    feed_forward: impl Fn(&Module, usize) -> Result<Operation>,
) -> Result<Description> {
    let rope = decoder.rope_parameters()?.partial(decoder.head_dim)?;
    let interval = decoder.config.size("full_attention_interval")?;
    decoder.causal_lm(checkpoint, |layer, index| {
        let mixer = match decoder.per_layer("layer_types", index)?.as_deref() {
            None if (index + 1).is_multiple_of(interval) => self_attn(decoder, layer, &rope)?,
            Some("full_attention") => self_attn(decoder, layer, &rope)?,
            None | Some("linear_attention") => linear_attn(decoder, layer, in_proj)?,
            Some(other) => return Err(unsupported("layer_types", json!(other))),
        };
        decoder.layer(layer, mixer, feed_forward(layer, index)?)
    })
}

/// Qwen3-MoE's, and a shared expert with a gate.
pub fn feed_forward(
    decoder: &Decoder,
    layer: &Module,
    index: usize,
    normalize: bool,
) -> Result<Operation> {
    let mut operation = qwen3_moe::feed_forward(decoder, layer, index, normalize)?;
    if let Operation::Moe(moe) = &mut operation {
        let (module, width) =
            (layer.child("mlp"), decoder.config.size("shared_expert_intermediate_size")?);
        moe.shared_expert =
            Some(decoder.gated_mlp(&module.child("shared_expert"), width, false)?);
        moe.shared_expert_gate =
            Some(module.linear("shared_expert_gate", decoder.hidden_size, 1, false)?);
    }
    Ok(operation)
}

/// `q_proj` gives each head's query and then its gate.
fn self_attn(decoder: &Decoder, layer: &Module, rope: &Rope) -> Result<Operation> {
    let (module, bias) = (layer.child("self_attn"), decoder.config.flag("attention_bias")?);
    let [q, k, v] = decoder.qkv_widths();
    let linear = |name, width| module.linear(name, decoder.hidden_size, width, bias);
    let [q, gate] = linear("q_proj", 2 * q)?.split([decoder.head_dim; 2])?;
    let mut attention =
        decoder.attention(&module, [q, linear("k_proj", k)?, linear("v_proj", v)?], bias)?;
    attention.gate_proj = Some(gate);
    rotate(&mut attention, rope);
    decoder.with_head_norms(layer, attention).map(Operation::Attention)
}

fn linear_attn(decoder: &Decoder, layer: &Module, in_proj: InProj) -> Result<Operation> {
    let (config, module) = (&decoder.config, layer.child("linear_attn"));
    let (key_heads, key_dim) =
        (config.count("linear_num_key_heads")?, config.count("linear_key_head_dim")?);
    let (value_heads, value_dim) =
        (config.count("linear_num_value_heads")?, config.count("linear_value_head_dim")?);
    let (keys, values) = (key_heads * key_dim, value_heads * value_dim);
    let [q, k, v, in_proj_z, in_proj_b, in_proj_a] =
        in_proj(decoder, &module, [keys, keys, values, values, value_heads, value_heads])?;
    Ok(Operation::GatedDeltaNet(GatedDeltaNet {
        in_proj_qkv: [q, k, v],
        in_proj_z,
        in_proj_b,
        in_proj_a,
        conv1d: module.conv1d(2 * keys + values, config.count("linear_conv_kernel_dim")?, false)?,
        a_log: module.tensor("A_log", &[value_heads])?,
        dt_bias: module.tensor("dt_bias", &[value_heads])?,
        // The one norm here whose weight isn't centered on zero.
        out_norm: RmsNorm {
            weight: module.tensor("norm.weight", &[value_dim])?,
            eps: decoder.rms_norm_eps,
        },
        out_proj: module.linear("out_proj", values, decoder.hidden_size, false)?,
        key_heads,
        value_heads,
        key_dim,
        value_dim,
    }))
}
