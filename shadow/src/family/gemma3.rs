//! The language model of Gemma 3, after transformers' `modeling_gemma3.py`: a norm on both sides of
//! every branch, and a RoPE for each kind of layer.

use plumbline_kernels::{Attention, Block, Branch, Layer, Operation};
use serde_json::{Value, json};

use super::decoder::Decoder;
use super::{Description, Module};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::rope::RopeParameters;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({
        "query_pre_attn_scalar": 256,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "vocab_size": 262_208,
    });
    let decoder = Decoder { norm_offset: 1.0, ..decoder(config, defaults)? };
    if config.section("text_config")?.is_some() {
        // Behind a tower, vLLM applies it and transformers does not.
        decoder.config.allow_only("final_logit_softcapping", &[])?;
    }
    let config = &decoder.config;
    config.allow_only("use_bidirectional_attention", &[json!(false)])?;
    // transformers 4 had `rope_scaling` and `rope_theta` for the full layers only.
    let nested = config.section("rope_parameters")?.unwrap_or_default();
    let full =
        config.section("rope_scaling")?.or(nested.section("full_attention")?).unwrap_or_default();
    let local = json!({"rope_theta": config.positive("rope_local_base_freq")?});
    let sliding = nested.section("sliding_attention")?.unwrap_or_default().with_defaults(local)?;

    let (bias, pattern) = (config.flag("attention_bias")?, config.size("sliding_window_pattern")?);
    describe_with(&decoder, checkpoint, |layer, index| {
        let sliding_window = decoder.sliding_window(index, !(index + 1).is_multiple_of(pattern))?;
        let parameters = if sliding_window.is_some() { &sliding } else { &full };
        let rope = RopeParameters::of(config, parameters)?.whole(decoder.head_dim)?;
        let self_attn = Attention {
            sliding_window,
            scale: config.positive("query_pre_attn_scalar")?.powf(-0.5) as f32,
            ..decoder.with_head_norms(layer, decoder.self_attn(layer, &rope, [bias; 2])?)?
        };
        let mlp = feed_forward(&decoder, layer, decoder.mlp(layer, false)?)?;
        Ok([attention(&decoder, layer, self_attn)?, mlp.into()].into())
    })
}

/// Vision models' configs leave out every value that is a default.
pub fn decoder(config: &Config, defaults: Value) -> Result<Decoder> {
    let shared = json!({
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6,
    });
    let text = config.with_defaults(json!({"tie_word_embeddings": true}))?.text()?;
    let text = text.with_defaults(defaults)?.with_defaults(shared)?;
    text.allow_only("attn_logit_softcapping", &[])?;
    text.allow_only("hidden_activation", &[json!("gelu_pytorch_tanh")])?;
    Decoder::new(&text.with(json!({"hidden_act": "gelu_pytorch_tanh"}))?, json!({}))
}

pub fn describe_with(
    decoder: &Decoder,
    checkpoint: &Checkpoint,
    layer: impl Fn(&Module, usize) -> Result<Layer>,
) -> Result<Description> {
    let (config, mut description) = (&decoder.config, decoder.causal_lm(checkpoint, layer)?);
    description.network.embed_scale = (decoder.hidden_size as f64).sqrt() as f32;
    if config.optional::<f64>("final_logit_softcapping")?.is_some() {
        description.network.logit_softcap =
            Some(config.positive("final_logit_softcapping")? as f32);
    }
    Ok(description)
}

pub fn attention(decoder: &Decoder, layer: &Module, attention: Attention) -> Result<Block> {
    let norms = ["input_layernorm", "post_attention_layernorm"];
    between(decoder, layer, norms, Operation::Attention(attention)).map(Block::from)
}

pub fn feed_forward(decoder: &Decoder, layer: &Module, operation: Operation) -> Result<Branch> {
    between(decoder, layer, ["pre_feedforward_layernorm", "post_feedforward_layernorm"], operation)
}

/// An operation between two of a layer's norms.
pub fn between(
    decoder: &Decoder,
    layer: &Module,
    [before, after]: [&str; 2],
    operation: Operation,
) -> Result<Branch> {
    let norm = |name| decoder.norm(layer, name, decoder.hidden_size).map(Some);
    Ok(Branch { norm: norm(before)?, operation, post_norm: norm(after)? })
}
