//! Qwen3.5, after transformers' `modeling_qwen3_5.py` and `modeling_qwen3_5_moe.py`: Qwen3-Next with
//! Qwen3-VL's tower and M-RoPE, and without the deep stack.

use plumbline_kernels::{Linear, Operation};
use serde_json::json;

use super::decoder::Decoder;
use super::{Description, Module, VisionDescription, qwen3_next, qwen3_vl};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    describe_with(config, checkpoint, |decoder, layer, _| decoder.mlp(layer, false))
}

pub fn describe_moe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    describe_with(config, checkpoint, |decoder, layer, index| {
        decoder.config.allow_only("norm_topk_prob", &[json!(true)])?;
        decoder.config.allow_only("mlp_only_layers", &[json!([])])?;
        decoder.config.allow_only("decoder_sparse_step", &[json!(1)])?;
        qwen3_next::feed_forward(decoder, layer, index, true)
    })
}

fn describe_with(
    config: &Config,
    checkpoint: &Checkpoint,
    mlp: impl Fn(&Decoder, &Module, usize) -> Result<Operation>,
) -> Result<Description> {
    let decoder = qwen3_next::decoder(&config.text()?)?;
    let description = qwen3_next::describe_with(&decoder, checkpoint, in_proj, |layer, index| {
        mlp(&decoder, layer, index)
    })?;
    let vision = config.section("vision_config")?.map(|vision| {
        Ok(VisionDescription {
            tower: qwen3_vl::tower(&vision, &Module::root(checkpoint).child("model.visual"), &[])?,
            mrope_axes: Some(qwen3_vl::mrope_axes(&decoder, &description.network, [11, 11, 10])?),
        })
    });
    Ok(Description { vision, ..description })
}

fn in_proj(decoder: &Decoder, module: &Module, widths: [usize; 6]) -> Result<[Linear; 6]> {
    let [q, k, v, z, b, a] = widths;
    let linear = |name, width| module.linear(name, decoder.hidden_size, width, false);
    let [q, k, v] = linear("in_proj_qkv", q + k + v)?.split([q, k, v])?;
    Ok([q, k, v, linear("in_proj_z", z)?, linear("in_proj_b", b)?, linear("in_proj_a", a)?])
}
