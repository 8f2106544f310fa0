//! Phi-3 and Phi-4, after transformers' `modeling_phi3.py`: Mistral with fused projections and
//! LongRoPE.

use plumbline_kernels::Operation;
use serde_json::json;

use super::Description;
use super::decoder::{Decoder, rotate};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::rope::RopeParameters;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    });
    let decoder = Decoder::new(config, defaults)?;
    let original = decoder.config.size("original_max_position_embeddings")?;
    let mut parameters =
        RopeParameters::read(&decoder.config.without("original_max_position_embeddings"))?;
    parameters.parameters =
        parameters.parameters.with(json!({"original_max_position_embeddings": original}))?;
    // LongRoPE's earlier names.
    if matches!(parameters.rope_type.as_str(), "su" | "yarn") {
        parameters.rope_type = "longrope".into();
    }
    let mut rope = parameters.partial(decoder.head_dim)?;
    // transformers goes by each sequence's length, and vLLM by the longest that it would take.
    if let Some(longest) = config.optional_size("max_model_len")?
        && let Some((_, long)) = rope.long.take()
        && longest > original
    {
        rope.inv_freq = long;
    }

    decoder.causal_lm(checkpoint, |layer, _| {
        let (module, widths) = (layer.child("self_attn"), decoder.qkv_widths());
        let qkv = module.linear("qkv_proj", decoder.hidden_size, widths.iter().sum(), false)?;
        let mut self_attn = decoder.attention(&module, qkv.split(widths)?, false)?;
        self_attn.sliding_window = config.optional_size("sliding_window")?;
        rotate(&mut self_attn, &rope);
        decoder.layer(layer, Operation::Attention(self_attn), decoder.mlp(layer, false)?)
    })
}
