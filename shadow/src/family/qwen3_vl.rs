//! Qwen3-VL and Qwen3-VL-MoE, after transformers' `modeling_qwen3_vl.py` and
//! `modeling_qwen3_vl_moe.py`: Qwen3 or Qwen3-MoE with a tower, a deep stack and M-RoPE.

use plumbline_kernels::{Merger, Network, Operation, VisionLayer, VisionTower};
use serde_json::json;

use super::decoder::Decoder;
use super::{Description, Module, VisionDescription, qwen3, qwen3_moe};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::{Error, Result, rope};

const LAYER_NORM_EPS: f32 = 1e-6;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let text = config.text()?.with_defaults(json!({"head_dim": 128}))?;
    describe_with(config, &text, checkpoint, |decoder, layer, _| decoder.mlp(layer, false))
}

pub fn describe_moe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let text = config.text()?;
    // vLLM has this switch. transformers ignores it, and has only one setting.
    text.allow_only("norm_topk_prob", &[json!(true)])?;
    describe_with(config, &text, checkpoint, |decoder, layer, index| {
        qwen3_moe::feed_forward(decoder, layer, index, true)
    })
}

fn describe_with(
    config: &Config,
    text: &Config,
    checkpoint: &Checkpoint,
    mlp: impl Fn(&Decoder, &Module, usize) -> Result<Operation>,
) -> Result<Description> {
    let defaults =
        json!({"max_position_embeddings": 128_000, "rms_norm_eps": 1e-6, "rope_theta": 500_000.0});
    let decoder = Decoder::new(text, defaults)?;
    let rope = decoder.rope()?;
    let description = decoder.causal_lm(checkpoint, |layer, index| {
        let self_attn = qwen3::attention(&decoder, layer, &rope, None)?;
        decoder.layer(layer, self_attn, mlp(&decoder, layer, index)?)
    })?;
    let vision = || {
        let vision = Config::new(config.required("vision_config")?)?;
        let deepstack = vision.optional("deepstack_visual_indexes")?.unwrap_or(vec![8, 16, 24]);
        Ok(VisionDescription {
            tower: tower(&vision, &Module::root(checkpoint).child("model.visual"), &deepstack)?,
            mrope_axes: Some(mrope_axes(&decoder, &description.network, [24, 20, 20])?),
        })
    };
    Ok(Description { vision: Some(vision()), ..description })
}

/// The axes take turns, and time takes over from one whose section has run out.
pub fn mrope_axes(decoder: &Decoder, network: &Network, default: [usize; 3]) -> Result<Vec<usize>> {
    let parameters = decoder.rope_parameters()?.parameters;
    parameters.allow_only("mrope_interleaved", &[json!(true)])?;
    let section = parameters.optional("mrope_section")?.unwrap_or(default);
    let frequencies = network.ropes().next().map_or(0, |rope| rope.inv_freq.len());
    Ok((0..frequencies).map(|i| if i / 3 < section[i % 3] { i % 3 } else { 0 }).collect())
}

pub fn tower(vision: &Config, module: &Module, deepstack: &[usize]) -> Result<VisionTower> {
    vision.allow_only("hidden_act", &[json!("gelu_pytorch_tanh")])?;
    let (width, intermediate) = (vision.size("hidden_size")?, vision.size("intermediate_size")?);
    let (heads, merge_size) = (vision.size("num_heads")?, vision.count("spatial_merge_size")?);
    let (patch, frames) = (vision.count("patch_size")?, vision.count("temporal_patch_size")?);
    let merged = width * merge_size * merge_size;
    let mut theta = 10_000.0;
    if let Some(parameters) = vision.section("rope_parameters")? {
        parameters.allow_only("rope_type", &[json!("axial"), json!("default")])?;
        theta = parameters.positive("rope_theta")?;
    }

    let layers = (0..vision.count("depth")?).map(|index| {
        let block = module.child("blocks").child(index);
        Ok(VisionLayer {
            norm1: block.layer_norm("norm1", width, LAYER_NORM_EPS)?,
            qkv: block.linear("attn.qkv", width, 3 * width, true)?.split([width; 3])?,
            out_proj: block.linear("attn.proj", width, width, true)?,
            norm2: block.layer_norm("norm2", width, LAYER_NORM_EPS)?,
            fc1: block.linear("mlp.linear_fc1", width, intermediate, true)?,
            fc2: block.linear("mlp.linear_fc2", intermediate, width, true)?,
        })
    });
    let merger = |module: Module, norm_width| {
        Ok::<_, Error>(Merger {
            norm: module.layer_norm("norm", norm_width, LAYER_NORM_EPS)?,
            fc1: Some(module.linear("linear_fc1", merged, merged, true)?),
            fc2: module.linear("linear_fc2", merged, vision.size("out_hidden_size")?, true)?,
        })
    };
    let deepstack = deepstack.iter().enumerate().map(|(index, &layer)| {
        Ok((layer, merger(module.child("deepstack_merger_list").child(index), merged)?))
    });
    Ok(VisionTower {
        patch_embed: module.convolution("patch_embed.proj", &[width, 3, frames, patch, patch])?,
        position_embedding: module
            .tensor("pos_embed.weight", &[vision.size("num_position_embeddings")?, width])?,
        inv_freq: rope::unscaled(theta, width / heads / 2).inv_freq.to_vec(),
        heads,
        layers: layers.collect::<Result<_>>()?,
        merge_size,
        merger: merger(module.child("merger"), width)?,
        deepstack: deepstack.collect::<Result<_>>()?,
    })
}
