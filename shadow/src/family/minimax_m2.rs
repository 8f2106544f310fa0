//! MiniMax M2, after transformers' `modeling_minimax_m2.py`: Mixtral with a sigmoid router, and one
//! norm over all query heads and one over all key heads.

use plumbline_kernels::{HeadStep, Moe, Operation};
use serde_json::json;

use super::Description;
use super::decoder::Decoder;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({
        "head_dim": 128,
        "max_position_embeddings": 196_608,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e6,
    });
    let mut decoder = Decoder::new(config, defaults)?;
    // vLLM or MiniMax's own code has these switches. transformers has only one setting.
    config.allow_only("attention_bias", &[json!(false)])?;
    config.allow_only("qk_norm_type", &[json!("per_layer")])?;
    config.allow_only("use_qk_norm", &[json!(true)])?;
    // Published configs have only this key for it, which transformers reads from 5.19 on.
    if let Some(dim) = config.optional_size("rotary_dim")? {
        let part = json!({"partial_rotary_factor": dim as f64 / decoder.head_dim as f64});
        decoder.config = decoder.config.with_defaults(part)?;
    }
    let rope = decoder.rope_parameters()?.partial(decoder.head_dim)?;
    let (count, width) = (config.count("num_local_experts")?, config.size("intermediate_size")?);

    decoder.causal_lm(checkpoint, |layer, _| {
        let mut self_attn = decoder.self_attn(layer, &rope, [false; 2])?;
        for (heads, name) in [(&mut self_attn.q, "q_norm"), (&mut self_attn.k, "k_norm")] {
            let norm = decoder.norm(&layer.child("self_attn"), name, heads.proj.outputs())?;
            heads.steps.insert(0, HeadStep::Norm(norm));
        }
        let module = layer.child(layer.either(&["block_sparse_moe", "mlp"]));
        let experts = decoder.experts(&module.child("experts"), count, width)?;
        let moe = Moe::new(decoder.sigmoid_router(&module, count)?, experts);
        decoder.layer(layer, Operation::Attention(self_attn), Operation::Moe(moe))
    })
}
