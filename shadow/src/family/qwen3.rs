//! Qwen3, after transformers' `modeling_qwen3.py`: Llama with a norm on each query and key head.

use plumbline_kernels::{Attention, Block};
use serde_json::json;

use super::parts::Decoder;
use super::{Description, Module, qwen2};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let config = config.with_defaults(json!({"head_dim": 128}))?;
    let decoder = Decoder::new(&config, qwen2::defaults())?;
    decoder.causal_lm(checkpoint, |layer, index| {
        let sliding_window = qwen2::sliding_window(&decoder, index)?;
        Ok([attention(&decoder, layer, sliding_window)?, decoder.mlp(layer, false)?])
    })
}

pub fn attention(
    decoder: &Decoder,
    layer: &Module,
    sliding_window: Option<usize>,
) -> Result<Block> {
    let bias = decoder.config.flag("attention_bias")?;
    Ok(Block::Attention(Attention {
        q_norm: Some(decoder.norm(layer, "self_attn.q_norm", decoder.head_dim)?),
        k_norm: Some(decoder.norm(layer, "self_attn.k_norm", decoder.head_dim)?),
        sliding_window,
        ..decoder.attention(layer, bias, bias)?
    }))
}
