//! Hunyuan MoE, after transformers' `modeling_hunyuan_v1_moe.py`, and the text path of
//! HunyuanImage-3.0, which computes the same under other names.

use plumbline_kernels::{HeadStep, Layer, Linear, Mlp, Moe, Operation, Rope, Router};
use serde_json::json;

use super::decoder::{Decoder, Names, rotate};
use super::{Description, Module};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::rope;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let decoder = decoder(config)?;
    let (mut parameters, head_dim) = (decoder.rope_parameters()?, decoder.head_dim);
    // Dynamic scaling with an `alpha` is a larger base from the start.
    if parameters.rope_type == "dynamic"
        && parameters.parameters.optional::<f64>("alpha")?.is_some()
    {
        let (given, dim) = (&parameters.parameters, head_dim as f64);
        let theta =
            given.positive("rope_theta")? * given.positive("alpha")?.powf(dim / (dim - 2.0));
        parameters.parameters = given.without("alpha").with(json!({"rope_theta": theta}))?;
    }
    let (rope, width) = (parameters.whole(head_dim)?, config.size("intermediate_size")?);
    decoder.causal_lm(checkpoint, |module, index| {
        let qkv = decoder.qkv(&module.child("self_attn"), config.flag("attention_bias")?)?;
        let count = config.count_in_layer("num_experts", index)?;
        let experts = decoder.experts(&module.child("mlp.experts"), count, width)?;
        let shared = decoder.gated_mlp(&module.child("mlp.shared_mlp"), width, false)?;
        layer(&decoder, module, index, &rope, qkv, (experts, shared))
    })
}

pub fn describe_image(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let config = &config.with(json!({"head_dim": config.count("attention_head_dim")?}))?;
    config.allow_only("norm_topk_prob", &[json!(true)])?;
    config.allow_only("hidden_act", &[json!("silu")])?;
    let names = Names { embed_tokens: &["wte"], norm: &["ln_f"], ..Names::USUAL };
    let decoder = Decoder { names, ..decoder(config)? };
    let (hidden, parameters) = (decoder.hidden_size, decoder.rope_parameters()?.parameters);
    // Its RoPE has two axes, on both of which a text token's place is its position.
    parameters.allow_only("rope_type", &[json!("custom")])?;
    let rope = rope::unscaled(parameters.positive("rope_theta")?, decoder.head_dim);
    let generator = ["vae", "patch_embed", "final_layer", "time_embed", "time_embed_2"];
    Module::root(checkpoint).leave_out(&generator);
    Module::root(checkpoint).leave_out(&["timestep_emb", "timestep_r_emb", "guidance_emb"]);

    decoder.causal_lm(checkpoint, |module, index| {
        // Each key-value head has its queries, its key and its value together.
        let widths = decoder.qkv_widths();
        let bias = config.flag("attention_bias")?;
        let qkv = module.linear("self_attn.qkv_proj", hidden, widths.iter().sum(), bias)?;
        let qkv = qkv.split(widths.map(|width| width / decoder.num_key_value_heads))?;
        let expert = |module: Module, width| {
            let both = module.linear("gate_and_up_proj", hidden, 2 * width, false)?;
            let ([up, gate], down) =
                (both.split([width; 2])?, module.linear("down_proj", width, hidden, false)?);
            Ok(Mlp::gated([gate, up, down], decoder.activation))
        };
        let width = config.size_in_layer("moe_intermediate_size", index)?;
        let count = config.count_in_layer("num_experts", index)?;
        let experts =
            decoder.each_expert(count, |i| expert(module.child("mlp.experts").child(i), width))?;
        let shared_width = width * config.count_in_layer("num_shared_expert", index)?;
        let shared = expert(module.child("mlp.shared_mlp"), shared_width)?;
        layer(&decoder, module, index, &rope, qkv, (experts, shared))
    })
}

fn decoder(config: &Config) -> Result<Decoder> {
    // Tencent's own code has these switches. transformers ignores them, and has only one setting.
    for off in ["group_limited_greedy", "mlp_bias", "moe_drop_tokens", "use_cla", "use_mla"] {
        config.allow_only(off, &[json!(false)])?;
    }
    for on in ["use_mixed_mlp_moe", "use_qk_norm", "use_rotary_pos_emb"] {
        config.allow_only(on, &[json!(true)])?;
    }
    config.allow_only("moe_layer_num_skipped", &[json!(0)])?;
    Decoder::new(config, json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}))
}

/// Queries and keys are normalized after RoPE, not before it.
fn layer(
    decoder: &Decoder,
    layer: &Module,
    index: usize,
    rope: &Rope,
    qkv: [Linear; 3],
    (experts, shared): (Vec<Mlp>, Mlp),
) -> Result<Layer> {
    let (config, module) = (&decoder.config, layer.child("self_attn"));
    let mut self_attn = decoder.attention(&module, qkv, config.flag("attention_bias")?)?;
    rotate(&mut self_attn, rope);
    let norm = |name| decoder.norm(&module, name, decoder.head_dim).map(HeadStep::Norm);
    self_attn.q.steps.push(norm("query_layernorm")?);
    self_attn.k.steps.push(norm("key_layernorm")?);
    let gate = layer.linear("mlp.gate.wg", decoder.hidden_size, experts.len(), false)?;
    let router = Router::new(gate, config.count_in_layer("moe_topk", index)?);
    let mlp = Moe { shared_expert: Some(shared), ..Moe::new(router, experts) };
    decoder.layer(layer, Operation::Attention(self_attn), Operation::Moe(mlp))
}
