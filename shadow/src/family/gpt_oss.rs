//! gpt-oss, after transformers' `modeling_gpt_oss.py`: attention with sinks, and experts with biases
//! and a clamped activation.

use plumbline_kernels::{Activation, Attention, Linear, Mlp, Moe, Nonlinearity, Operation, Router};
use serde_json::json;

use super::decoder::Decoder;
use super::{Description, Module};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

/// Neither transformers nor vLLM takes these from the config.
const ACTIVATION: Activation =
    Activation { function: Nonlinearity::Swish(1.702), limit: 7.0, up_offset: 1.0 };

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({
        "attention_bias": true,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": false,
        },
        "rope_theta": 150_000.0,
        "sliding_window": 128,
    });
    let decoder = Decoder::new(config, defaults)?;
    let (rope, bias) = (decoder.rope()?, decoder.config.flag("attention_bias")?);
    decoder.causal_lm(checkpoint, |layer, index| {
        let self_attn = Attention {
            sliding_window: decoder.sliding_window(index, index % 2 == 0)?,
            sinks: Some(layer.tensor("self_attn.sinks", &[decoder.num_attention_heads])?),
            ..decoder.self_attn(layer, &rope, [bias; 2])?
        };
        decoder.layer(layer, Operation::Attention(self_attn), moe(&decoder, &layer.child("mlp"))?)
    })
}

fn moe(decoder: &Decoder, module: &Module) -> Result<Operation> {
    let (config, hidden, experts) = (&decoder.config, decoder.hidden_size, module.child("experts"));
    let (count, width) = (config.count("num_local_experts")?, config.size("intermediate_size")?);
    let linears = |name: &str, outputs, inputs| -> Result<Vec<_>> {
        let biases = experts.tensor(&format!("{name}_bias"), &[count, outputs])?;
        let weights = experts.stack(name, [count, outputs, inputs], true)?;
        let linear = |(index, weight)| {
            Ok(Linear { weight, bias: Some(biases.rows(index..index + 1)?.reshaped(&[outputs])?) })
        };
        weights.into_iter().enumerate().map(linear).collect()
    };
    let (gate_up, down) =
        (linears("gate_up_proj", 2 * width, hidden)?, linears("down_proj", hidden, width)?);
    let experts = decoder.each_expert(count, |index| {
        // The two alternate output by output.
        let [gate, up] = gate_up[index].split([1, 1])?;
        Ok(Mlp::gated([gate, up, down[index].clone()], ACTIVATION))
    })?;
    let router = Router::new(
        module.linear("router", hidden, count, true)?,
        config.count("num_experts_per_tok")?,
    );
    Ok(Operation::Moe(Moe::new(router, experts)))
}
