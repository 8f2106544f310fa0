//! DeepSeek V3, after transformers' `modeling_deepseek_v3.py`: latent attention, and experts behind
//! a sigmoid router. Kimi K2 and K2.5 and GLM-4.7-Flash are the same network.

use plumbline_kernels::{HeadStep, LatentAttention, Operation, Pairing, Rope, Selection};
use serde_json::json;

use super::decoder::{Decoder, Names, heads};
use super::{Description, Module};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::rope::yarn_mscale;

/// The norms on the latents don't follow `rms_norm_eps`.
const LATENT_NORM_EPS: f32 = 1e-6;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    // vLLM would add an indexer, and transformers would not.
    config.allow_only("index_topk", &[])?;
    describe_with(&decoder(config)?, checkpoint, |_, _, _| Ok(Selection::All))
}

/// The language model of Kimi K2.5.
pub fn describe_kimi(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let text = config.with_defaults(json!({"tie_word_embeddings": true}))?.text()?;
    text.allow_only("model_type", &[json!("deepseek_v3"), json!("kimi_k2")])?;
    describe(&text, checkpoint)
}

pub fn describe_glm(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    // transformers has one dense layer whatever this says.
    config.allow_only("first_k_dense_replace", &[json!(1)])?;
    let defaults = json!({"first_k_dense_replace": 1, "routed_scaling_factor": 1.8});
    describe(&config.with_defaults(defaults)?.with_defaults(glm_defaults())?, checkpoint)
}

pub fn glm_defaults() -> serde_json::Value {
    json!({"max_position_embeddings": 202_752, "n_group": 1, "rms_norm_eps": 1e-5, "topk_group": 1})
}

pub fn decoder(config: &Config) -> Result<Decoder> {
    let defaults = json!({
        "first_k_dense_replace": 3,
        "max_position_embeddings": 4096,
        "n_group": 8,
        "n_shared_experts": 1,
        "norm_topk_prob": true,
        "rms_norm_eps": 1e-6,
        "rope_interleave": true,
        "routed_scaling_factor": 2.5,
        "topk_group": 4,
    });
    // vLLM has this switch. transformers ignores it, and has only one setting.
    config.allow_only("moe_layer_freq", &[json!(1)])?;
    let names = Names { layers: &["layers", "blocks"], ..Names::USUAL };
    Ok(Decoder { names, ..Decoder::new(&config.without("head_dim"), defaults)? })
}

/// `selection` is given a layer's `self_attn`, its index and the RoPE of its keys.
pub fn describe_with(
    decoder: &Decoder,
    checkpoint: &Checkpoint,
    selection: impl Fn(&Module, usize, &Rope) -> Result<Selection>,
) -> Result<Description> {
    let config = &decoder.config;
    let pairing =
        if config.flag("rope_interleave")? { Pairing::Interleaved } else { Pairing::Halves };
    let rope =
        Rope { pairing, ..decoder.rope_parameters()?.whole(config.count("qk_rope_head_dim")?)? };
    decoder.causal_lm(checkpoint, |layer, index| {
        let module = layer.child("self_attn");
        let self_attn = attention(decoder, &module, &rope, selection(&module, index, &rope)?)?;
        let mlp = if decoder.is_sparse(index, index >= config.required("first_k_dense_replace")?)? {
            Operation::Moe(decoder.grouped_moe(&layer.child("mlp"))?)
        } else {
            decoder.mlp(layer, false)?
        };
        decoder.layer(layer, Operation::LatentAttention(self_attn), mlp)
    })
}

fn attention(
    decoder: &Decoder,
    module: &Module,
    rope: &Rope,
    selection: Selection,
) -> Result<LatentAttention> {
    let (config, hidden, count) =
        (&decoder.config, decoder.hidden_size, decoder.num_attention_heads);
    let (nope, rotary) = (config.count("qk_nope_head_dim")?, config.count("qk_rope_head_dim")?);
    let (value, rank, bias) =
        (config.count("v_head_dim")?, config.size("kv_lora_rank")?, config.flag("attention_bias")?);
    let latent = |proj, name, rank| -> Result<_> {
        let mut norm = decoder.norm(module, name, rank)?;
        norm.eps = LATENT_NORM_EPS;
        Ok(heads(proj, rank, [HeadStep::Norm(norm)]))
    };
    let dim = nope + rotary;
    let (q_latent, q_proj) = match config.optional_size("q_lora_rank")? {
        Some(rank) => (
            Some(latent(module.linear("q_a_proj", hidden, rank, bias)?, "q_a_layernorm", rank)?),
            module.linear("q_b_proj", rank, count * dim, false)?,
        ),
        None => (None, module.linear("q_proj", hidden, count * dim, false)?),
    };
    let [kv, k_rope] =
        module.linear("kv_a_proj_with_mqa", hidden, rank + rotary, bias)?.split([rank, rotary])?;
    Ok(LatentAttention {
        q_latent,
        q: heads(q_proj, dim, [HeadStep::Rope(Rope { offset: nope, ..rope.clone() })]),
        latent: latent(kv, "kv_a_layernorm", rank)?,
        k_rope: heads(k_rope, rotary, [HeadStep::Rope(rope.clone())]),
        kv_b_proj: module.linear("kv_b_proj", rank, count * (nope + value), false)?,
        scale: ((dim as f64).powf(-0.5) * softmax_mscale(decoder)?.powi(2)) as f32,
        selection,
        o_proj: module.linear("o_proj", count * value, hidden, bias)?,
    })
}

/// YaRN's factor on both queries and keys, on the part that RoPE leaves alone too.
fn softmax_mscale(decoder: &Decoder) -> Result<f64> {
    let rope = decoder.rope_parameters()?;
    match rope.parameters.optional("mscale_all_dim")?.filter(|_| rope.rope_type != "default") {
        Some(mscale) => Ok(yarn_mscale(rope.parameters.positive("factor")?, mscale)),
        None => Ok(1.0),
    }
}
