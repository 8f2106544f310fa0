//! DeepSeek V4, after transformers' `modeling_deepseek_v4.py`, under the names that DeepSeek publishes.
//!
//! It has four residual streams, compressed attention, and in its first layers a router that goes
//! by the token alone.

mod attention;

use plumbline_kernels::{
    Block, Choice, HyperConnection, Moe, Operation, Residual, Router, Scoring, StreamWeights,
};
use serde_json::json;

use super::decoder::{Decoder, Names};
use super::{Description, Module};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};

const NAMES: Names = Names {
    model: &["", "model"],
    embed_tokens: &["embed", "embed_tokens"],
    lm_head: &["head", "lm_head"],
    ..Names::USUAL
};

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({
        "compress_rope_theta": 160_000.0,
        "hc_eps": 1e-6,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "head_dim": 512,
        "max_position_embeddings": 1_048_576,
        "num_hash_layers": 3,
        "qk_rope_head_dim": 64,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "routed_scaling_factor": 1.5,
        "sliding_window": 128,
        "swiglu_limit": 10.0,
    });
    let mut decoder = Decoder { names: NAMES, ..Decoder::new(config, defaults)? };
    decoder.activation.limit = decoder.config.positive("swiglu_limit")? as f32;
    // vLLM has these switches. transformers ignores them, and has only one setting.
    config.allow_only("n_shared_experts", &[json!(1)])?;
    config.allow_only("norm_topk_prob", &[json!(true)])?;
    config.allow_only("topk_method", &[json!("noaux_tc")])?;
    config.allow_only("mlp_bias", &[json!(false)])?;
    config.allow_only("vision_n_layers", &[json!(0)])?;

    let streams = decoder.config.count_up_to("hc_mult", 16)?;
    let mut description = decoder.causal_lm(checkpoint, |layer, index| {
        let block = |name: &str, operation| -> Result<_> {
            let connection = HyperConnection {
                weights: stream_weights(
                    &decoder,
                    layer,
                    &format!("hc_{name}_"),
                    &[streams, streams, streams * streams],
                )?,
                sinkhorn_iterations: decoder.config.count("hc_sinkhorn_iters")?,
            };
            let norm = decoder.norm(layer, &format!("{name}_norm"), decoder.hidden_size)?;
            Ok(Block {
                residual: Residual::Streams(connection.into()),
                ..Block::new(norm, operation)
            })
        };
        let attn = attention::describe(&decoder, &layer.child("attn"), index)?;
        Ok([block("attn", attn)?, block("ffn", moe(&decoder, &layer.child("ffn"), index)?)?].into())
    })?;
    let model = decoder.model(checkpoint);
    let prefix = if model.has("hc_head") { "hc_head.hc_" } else { "hc_head_" };
    description.network.join_streams = Some(stream_weights(&decoder, &model, prefix, &[streams])?);
    Ok(description)
}

/// Each of `parts` is a number of values that share a scale. The first is the number of streams.
fn stream_weights(
    decoder: &Decoder,
    module: &Module,
    prefix: &str,
    parts: &[usize],
) -> Result<StreamWeights> {
    let tensor = |name: &str, shape: &[usize]| module.tensor(&format!("{prefix}{name}"), shape);
    let (values, scales) = (parts.iter().sum(), tensor("scale", &[parts.len()])?.to_f32());
    Ok(StreamWeights {
        linear: tensor("fn", &[values, parts[0] * decoder.hidden_size])?.into(),
        norm_eps: decoder.rms_norm_eps,
        scales: parts.iter().zip(scales).flat_map(|(&count, scale)| vec![scale; count]).collect(),
        base: tensor("base", &[values])?.to_f32(),
        eps: decoder.config.positive("hc_eps")? as f32,
    })
}

fn moe(decoder: &Decoder, module: &Module, index: usize) -> Result<Operation> {
    let config = &decoder.config;
    let (count, width) = (config.count("n_routed_experts")?, config.size("moe_intermediate_size")?);
    let router = decoder.router(module, "gate", count)?;
    let is_hashed = match decoder.per_layer("mlp_layer_types", index)?.as_deref() {
        None => index < config.required("num_hash_layers")?,
        Some("hash_moe") => true,
        Some("moe") => false,
        Some(other) => return Err(unsupported("mlp_layer_types", json!(other))),
    };
    let choice = if is_hashed {
        Choice::ByToken(
            module.indices("gate.tid2eid", &[config.size("vocab_size")?, router.top_k])?,
        )
    } else {
        Choice::Corrected(module.tensor("gate.bias", &[count])?, None)
    };
    let scoring = match config.optional::<String>("scoring_func")?.as_deref() {
        None | Some("sqrtsoftplus") => Scoring::SqrtSoftplus,
        Some("sigmoid") => Scoring::Sigmoid,
        Some(other) => return Err(unsupported("scoring_func", json!(other))),
    };
    let router = Router {
        scoring,
        choice,
        scale: config.positive("routed_scaling_factor")? as f32,
        ..router
    };
    Ok(Operation::Moe(Moe {
        shared_expert: Some(decoder.gated_mlp(&module.child("shared_experts"), width, false)?),
        ..Moe::new(router, decoder.experts(&module.child("experts"), count, width)?)
    }))
}
