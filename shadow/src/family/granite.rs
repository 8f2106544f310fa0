//! Granite and Granite MoE, after transformers' `modeling_granite.py` and `modeling_granitemoe.py`:
//! Llama with four multipliers.

use plumbline_kernels::{Attention, Moe, Operation, Residual};
use serde_json::json;

use super::decoder::Decoder;
use super::{Description, Module, llama};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    describe_with(config, checkpoint, |decoder, layer| decoder.mlp(layer, config.flag("mlp_bias")?))
}

pub fn describe_moe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    describe_with(config, checkpoint, |decoder, layer| {
        let (config, module) = (&decoder.config, layer.child("block_sparse_moe"));
        let (count, width) =
            (config.count("num_local_experts")?, config.size("intermediate_size")?);
        let experts = if module.has("experts") {
            decoder.experts(&module.child("experts"), count, width)?
        } else {
            let names = ["input_linear.weight", "output_linear.weight"];
            decoder.fused_experts(&module, names, [count, width], false)?
        };
        let router = decoder.router(&module, module.either(&["router.layer", "router"]), count)?;
        Ok(Operation::Moe(Moe::new(router, experts)))
    })
}

fn describe_with(
    config: &Config,
    checkpoint: &Checkpoint,
    feed_forward: impl Fn(&Decoder, &Module) -> Result<Operation>,
) -> Result<Description> {
    // vLLM gives effect to these, and transformers does not.
    config.allow_only("attention_sinks", &[json!(false)])?;
    config.allow_only("layer_rope_theta", &[])?;
    config.allow_only("layer_types", &[])?;
    let decoder = llama::decoder(config)?;
    let multiplier = |key: &str| {
        config.with_defaults(json!({key: 1}))?.positive(key).map(|multiplier| multiplier as f32)
    };
    let (rope, bias) = (decoder.rope()?, config.flag("attention_bias")?);
    let mut description = decoder.causal_lm(checkpoint, |module, _| {
        let self_attn = Attention {
            scale: multiplier("attention_multiplier")?,
            ..decoder.self_attn(module, &rope, [bias; 2])?
        };
        let feed_forward = feed_forward(&decoder, module)?;
        let mut layer = decoder.layer(module, Operation::Attention(self_attn), feed_forward)?;
        for block in &mut layer.blocks {
            block.residual = Residual::Add(multiplier("residual_multiplier")?);
        }
        Ok(layer)
    })?;
    description.network.embed_scale = multiplier("embedding_multiplier")?;
    description.network.logit_scale = multiplier("logits_scaling")?.recip();
    Ok(description)
}
