//! Mistral, after transformers' `modeling_mistral.py`: Llama with a sliding window.

use plumbline_kernels::{Attention, Block};
use serde_json::json;

use super::Description;
use super::parts::Decoder;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    });
    let decoder = Decoder::new(config, defaults)?;
    decoder.causal_lm(checkpoint, |layer, index| {
        let self_attn = Attention {
            sliding_window: decoder.sliding_window(index, true)?,
            ..decoder.attention(layer, false, false)?
        };
        Ok([Block::Attention(self_attn), decoder.mlp(layer, false)?])
    })
}
