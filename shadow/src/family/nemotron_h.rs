//! Nemotron-H and Nemotron 3, after transformers' `modeling_nemotron_h.py`.
//!
//! Each layer is a single block: Mamba2, attention without RoPE, an MLP without a gate, or experts.

use plumbline_kernels::{Block, Mamba2, Mlp, Moe, Operation};
use serde_json::json;

use super::decoder::{Decoder, Names};
use super::{Description, Module};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};

const NAMES: Names = Names {
    model: &["backbone", "model"],
    embed_tokens: &["embeddings", "embedding"],
    norm: &["norm_f"],
    ..Names::USUAL
};

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let config = config.with_defaults(json!({
        "conv_kernel": 4,
        "head_dim": config.optional_size("attention_head_dim")?.unwrap_or(128),
        "layer_norm_epsilon": 1e-5,
        "max_position_embeddings": 4096,
        "mlp_hidden_act": "relu2",
        "n_group": 1,
        "n_groups": 8,
        "norm_topk_prob": true,
        "routed_scaling_factor": 1.0,
        "topk_group": 1,
        "use_conv_bias": true,
    }))?;
    config.allow_only("mamba_hidden_act", &[json!("silu")])?;
    // vLLM gives effect to these, and transformers does not.
    config.allow_only("block_configs", &[])?;
    config.allow_only("n_shared_experts", &[json!(1)])?;
    config.allow_only("sliding_window", &[])?;
    // transformers lists the kinds of layer. NVIDIA has a letter for each.
    let kinds: Vec<String> = match config.optional("layers_block_type")? {
        Some(kinds) => kinds,
        None => config
            .required::<String>("hybrid_override_pattern")?
            .chars()
            .map(String::from)
            .collect(),
    };
    let renamed = config.with(json!({
        "hidden_act": config.required::<String>("mlp_hidden_act")?,
        "num_hidden_layers": kinds.len(),
        "rms_norm_eps": config.positive("layer_norm_epsilon")?,
    }))?;
    let decoder = Decoder { names: NAMES, ..Decoder::new(&renamed, json!({}))? };

    decoder.causal_lm(checkpoint, |layer, index| {
        let (mixer, hidden) = (layer.child("mixer"), decoder.hidden_size);
        let operation = match kinds[index].as_str() {
            "M" | "mamba" | "linear_attention" => Operation::Mamba2(mamba(&decoder, &mixer)?),
            "*" | "attention" | "full_attention" => Operation::Attention(decoder.attention(
                &mixer,
                decoder.qkv(&mixer, false)?,
                false,
            )?),
            "-" | "mlp" => {
                let width = config.size("intermediate_size")?;
                Operation::Mlp(mlp(&decoder, &mixer, [hidden, width], config.flag("mlp_bias")?)?)
            }
            "E" | "moe" => Operation::Moe(moe(&decoder, &mixer)?),
            other => return Err(unsupported("layers_block_type", json!(other))),
        };
        Ok([Block::new(decoder.norm(layer, "norm", hidden)?, operation)].into())
    })
}

/// transformers keeps `dt` above `time_step_min`. NVIDIA's own code and the servers don't, and it is
/// they that are judged.
fn mamba(decoder: &Decoder, module: &Module) -> Result<Mamba2> {
    let (config, hidden) = (&decoder.config, decoder.hidden_size);
    let (heads, head_dim) = (config.count("mamba_num_heads")?, config.count("mamba_head_dim")?);
    let (groups, state_dim) = (config.count("n_groups")?, config.count("ssm_state_size")?);
    let (width, bias) = (heads * head_dim, config.flag("use_bias")?);
    let channels = width + 2 * groups * state_dim;
    let in_proj = module.linear("in_proj", hidden, width + channels + heads, bias)?;
    let [in_proj_z, in_proj_ubc, in_proj_dt] = in_proj.split([width, channels, heads])?;
    Ok(Mamba2 {
        in_proj_z,
        in_proj_ubc,
        in_proj_dt,
        conv1d: module.conv1d(
            channels,
            config.count("conv_kernel")?,
            config.flag("use_conv_bias")?,
        )?,
        a_log: module.tensor("A_log", &[heads])?,
        d: module.tensor("D", &[heads])?,
        dt_bias: module.tensor("dt_bias", &[heads])?,
        out_norm: decoder.norm(module, "norm", width)?,
        out_proj: module.linear("out_proj", width, hidden, bias)?,
        groups,
        head_dim,
        state_dim,
    })
}

fn mlp(decoder: &Decoder, module: &Module, [outer, inner]: [usize; 2], bias: bool) -> Result<Mlp> {
    Ok(Mlp {
        gate_proj: None,
        up_proj: module.linear("up_proj", outer, inner, bias)?,
        down_proj: module.linear("down_proj", inner, outer, bias)?,
        activation: decoder.activation,
    })
}

fn moe(decoder: &Decoder, module: &Module) -> Result<Moe> {
    let (config, hidden, bias) =
        (&decoder.config, decoder.hidden_size, decoder.config.flag("mlp_bias")?);
    let latent_size = config.optional_size("moe_latent_size")?;
    let latent = latent_size.map(|size| -> Result<_> {
        Ok([
            module.linear("fc1_latent_proj", hidden, size, bias)?,
            module.linear("fc2_latent_proj", size, hidden, bias)?,
        ])
    });
    let widths = [latent_size.unwrap_or(hidden), config.size("moe_intermediate_size")?];
    let expert = |index| mlp(decoder, &module.child("experts").child(index), widths, false);
    let experts = decoder.each_expert(config.count("n_routed_experts")?, expert)?;
    let shared = [hidden, config.size("moe_shared_expert_intermediate_size")?];
    Ok(Moe {
        latent: latent.transpose()?,
        shared_expert: Some(mlp(decoder, &module.child("shared_experts"), shared, bias)?),
        ..Moe::new(decoder.grouped_router(module)?, experts)
    })
}
