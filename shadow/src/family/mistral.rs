//! Mistral and its successors, after transformers' `modeling_mistral.py`, `modeling_mixtral.py`,
//! `modeling_ministral3.py` and `modeling_mistral3.py`: Llama with a sliding window.

use plumbline_kernels::{Attention, HeadStep, Moe, Operation};
use serde_json::{Value, json};

use super::decoder::Decoder;
use super::{Description, Module};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let decoder = decoder(config, json!({"rms_norm_eps": 1e-6, "sliding_window": 4096}))?;
    describe_with(&decoder, checkpoint, None, |layer| decoder.mlp(layer, false))
}

pub fn describe_mixtral(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let decoder = decoder(config, json!({"rope_theta": 1e6}))?;
    let (count, width) = (config.count("num_local_experts")?, config.size("intermediate_size")?);
    describe_with(&decoder, checkpoint, None, |layer| {
        let module = layer.child(layer.either(&["block_sparse_moe", "mlp"]));
        let experts = decoder.experts(&module.child("experts"), count, width)?;
        Ok(Operation::Moe(Moe::new(decoder.router(&module, "gate", count)?, experts)))
    })
}

/// Queries grow with the logarithm of their position, as in Llama 4.
pub fn describe_ministral3(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let decoder = decoder(config, json!({"head_dim": 128, "max_position_embeddings": 262_144}))?;
    let parameters = decoder.rope_parameters()?.parameters;
    let step = HeadStep::ScaleByPosition {
        beta: parameters.required("llama_4_scaling_beta")?,
        period: parameters.size("original_max_position_embeddings")?,
    };
    describe_with(&decoder, checkpoint, Some(step), |layer| decoder.mlp(layer, false))
}

/// The language model of Mistral 3.
pub fn describe_mistral3(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let text = config.with_defaults(json!({"tie_word_embeddings": true}))?.text()?;
    match text.optional::<String>("model_type")?.as_deref() {
        None | Some("mistral") => describe(&text, checkpoint),
        Some("ministral3") => describe_ministral3(&text, checkpoint),
        Some(other) => Err(unsupported("text_config.model_type", json!(other))),
    }
}

fn decoder(config: &Config, defaults: Value) -> Result<Decoder> {
    // vLLM has these switches. transformers ignores them, and has only one setting.
    for off in ["ada_rms_norm_t_cond", "attention_bias", "bias", "mlp_bias", "qkv_bias"] {
        config.allow_only(off, &[json!(false)])?;
    }
    let shared =
        json!({"max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5});
    Decoder::new(&config.with_defaults(defaults)?, shared)
}

fn describe_with(
    decoder: &Decoder,
    checkpoint: &Checkpoint,
    query_step: Option<HeadStep>,
    feed_forward: impl Fn(&Module) -> Result<Operation>,
) -> Result<Description> {
    let rope = decoder.rope()?;
    decoder.causal_lm(checkpoint, |layer, index| {
        let mut self_attn = Attention {
            sliding_window: decoder.sliding_window(index, true)?,
            ..decoder.self_attn(layer, &rope, [false; 2])?
        };
        self_attn.q.steps.extend(query_step.clone());
        decoder.layer(layer, Operation::Attention(self_attn), feed_forward(layer)?)
    })
}
