//! The language model of Gemma 4, after transformers' `modeling_gemma4.py`.
//!
//! It is Gemma 3 with wider heads in the full layers. The small models share keys between layers and
//! give each an input of its own, and one has experts beside its MLP.

mod attention;

use std::f32::consts::FRAC_1_SQRT_2;

use plumbline_kernels::{
    Block, Branch, Dtype, Layer, Moe, Operation, PerLayerInput, Router, Tensor,
};
use serde_json::json;

use super::decoder::Decoder;
use super::{Description, Module, gemma3};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    describe_with(
        config,
        checkpoint,
        json!({"hidden_size_per_layer_input": 256, "sliding_window": 512}),
    )
}

/// The model without towers, whose language part lacks the small models' extras.
pub fn describe_unified(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    describe_with(
        config,
        checkpoint,
        json!({"max_position_embeddings": 262_144, "sliding_window": 1024}),
    )
}

fn describe_with(
    config: &Config,
    checkpoint: &Checkpoint,
    defaults: serde_json::Value,
) -> Result<Description> {
    let text = config.with_defaults(json!({"tie_word_embeddings": true}))?.text()?;
    let text = text.with_defaults(defaults)?;
    text.allow_only("use_bidirectional_attention", &[json!("vision")])?;
    let shared = json!({"num_hidden_layers": 30, "vocab_size": 262_144});
    let decoder = gemma3::decoder(&text.without("per_layer_config"), shared)?;
    let layers = attention::Layers::new(&decoder, &text, checkpoint)?;

    gemma3::describe_with(&decoder, checkpoint, |layer, index| {
        let self_attn = layers.attention(layer, index)?;
        let doubles = self_attn.kv_layer.is_some() && text.flag("use_double_wide_mlp")?;
        let width = decoder.config.size("intermediate_size")? * (1 + usize::from(doubles));
        let mlp = Operation::Mlp(decoder.gated_mlp(&layer.child("mlp"), width, false)?);
        let feed_forward = if text.flag("enable_moe_block")? {
            beside_experts(&decoder, layer, mlp)?
        } else {
            gemma3::feed_forward(&decoder, layer, mlp)?
        };
        let mut blocks = vec![gemma3::attention(&decoder, layer, self_attn)?, feed_forward.into()];
        if text.optional("hidden_size_per_layer_input")?.unwrap_or(0_usize) > 0 {
            blocks.push(per_layer_input(&decoder, layer, index)?);
        }
        Ok(Layer { blocks, scale: layer.tensor("layer_scalar", &[1])?.to_f32()[0] })
    })
}

fn beside_experts(decoder: &Decoder, layer: &Module, mlp: Operation) -> Result<Branch> {
    let (config, hidden) = (&decoder.config, decoder.hidden_size);
    let count = config.count("num_experts")?;
    let mut norm = decoder.unweighted_norm(hidden)?;
    let scale = layer.tensor("router.scale", &[hidden])?;
    if layer.has("router") {
        let factors: Vec<_> = scale.to_f32().iter().map(|it| it / (hidden as f32).sqrt()).collect();
        norm.weight = Tensor::from_f32(&factors, Dtype::F32, &[hidden])?;
    }
    let router = Router {
        norm: Some(norm),
        expert_scales: Some(layer.tensor("router.per_expert_scale", &[count])?),
        ..Router::new(
            layer.linear("router.proj", hidden, count, false)?,
            config.count("top_k_experts")?,
        )
    };
    let experts =
        decoder.experts(&layer.child("experts"), count, config.size("moe_intermediate_size")?)?;
    let experts = Operation::Moe(Moe::new(router, experts));
    let both = vec![
        gemma3::between(
            decoder,
            layer,
            ["pre_feedforward_layernorm", "post_feedforward_layernorm_1"],
            mlp,
        )?,
        gemma3::between(
            decoder,
            layer,
            ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"],
            experts,
        )?,
    ];
    let post_norm = Some(decoder.norm(layer, "post_feedforward_layernorm", hidden)?);
    Ok(Branch { norm: None, operation: Operation::Sum(both), post_norm })
}

fn per_layer_input(decoder: &Decoder, layer: &Module, index: usize) -> Result<Block> {
    let (config, hidden, model) =
        (&decoder.config, decoder.hidden_size, decoder.model(layer.checkpoint));
    let (layers, vocab) = (decoder.num_hidden_layers, config.size("vocab_size")?);
    let width = config.count("hidden_size_per_layer_input")?;
    config.allow_only("vocab_size_per_layer_input", &[json!(vocab)])?;
    // Both hold the parts of all layers.
    let projection = model.linear("per_layer_model_projection", hidden, layers * width, false)?;
    let table = model.tensor("embed_tokens_per_layer.weight", &[vocab, layers * width])?;
    let operation = Operation::PerLayerInput(PerLayerInput {
        gate_proj: layer.linear("per_layer_input_gate", hidden, width, false)?,
        function: decoder.activation.function,
        // Its own scale and the embeddings' cancel.
        embedding_proj: projection.weight.rows(index * width..(index + 1) * width)?.into(),
        norm: decoder.norm(&model, "per_layer_projection_norm", width)?,
        table: table.reshaped(&[vocab * layers, width])?.rows_of_every(index..index + 1, layers)?,
        table_scale: (width as f32).sqrt(),
        scale: FRAC_1_SQRT_2,
        out_proj: layer.linear("per_layer_projection", width, hidden, false)?,
    });
    let post_norm = Some(decoder.norm(layer, "post_per_layer_input_norm", hidden)?);
    Ok(Branch { norm: None, operation, post_norm }.into())
}
