//! Qwen3, after transformers' `modeling_qwen3.py`: Llama with a norm on each query and key head.

use plumbline_kernels::{Attention, Operation, Rope};
use serde_json::json;

use super::decoder::{Decoder, Names};
use super::{Description, Module, qwen2};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    describe_at(config, checkpoint, Names::USUAL)
}

/// The language model of Qwen3-ASR, which its makers publish as a `thinker`.
pub fn describe_asr(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let thinker = config.section("thinker_config")?;
    let thinker = thinker.as_ref().unwrap_or(config);
    let names = Names {
        model: &["thinker.model", "model.language_model"],
        lm_head: &["thinker.lm_head", "lm_head"],
        ..Names::USUAL
    };
    let text = thinker.with_defaults(json!({"tie_word_embeddings": true}))?.text()?;
    let placeholder_ids = [None, None, thinker.optional("audio_token_id")?];
    Ok(Description { placeholder_ids, ..describe_at(&text, checkpoint, names)? })
}

fn describe_at(config: &Config, checkpoint: &Checkpoint, names: Names) -> Result<Description> {
    let config = config.with_defaults(json!({"head_dim": 128}))?;
    let decoder = Decoder { names, ..Decoder::new(&config, qwen2::defaults())? };
    let rope = decoder.rope()?;
    decoder.causal_lm(checkpoint, |layer, index| {
        let self_attn = attention(&decoder, layer, &rope, qwen2::sliding_window(&decoder, index)?)?;
        decoder.layer(layer, self_attn, decoder.mlp(layer, false)?)
    })
}

pub fn attention(
    decoder: &Decoder,
    layer: &Module,
    rope: &Rope,
    sliding_window: Option<usize>,
) -> Result<Operation> {
    let bias = decoder.config.flag("attention_bias")?;
    let attention = Attention { sliding_window, ..decoder.self_attn(layer, rope, [bias; 2])? };
    decoder.with_head_norms(layer, attention).map(Operation::Attention)
}
