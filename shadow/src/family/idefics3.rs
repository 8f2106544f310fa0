//! Idefics3 and SmolVLM, after transformers' `modeling_idefics3.py`: a SigLIP tower before Llama.

use plumbline_kernels::{Merger, VisionLayer, VisionTower};
use serde_json::json;

use super::decoder::{Decoder, Names};
use super::{Description, Module, VisionDescription, llama};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::Config;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let config = config.with_defaults(json!({"scale_factor": 2}))?;
    let tied = json!({"tie_word_embeddings": config.flag("tie_word_embeddings")?});
    let text = Config::new(config.required("text_config")?)?.with_defaults(tied)?;
    text.allow_only("model_type", &[json!("llama")])?;
    let model = Module::root(checkpoint).child("model");
    let names = Names { model: &["model.text_model"], ..Names::USUAL };
    let description =
        llama::describe_with(&Decoder { names, ..llama::decoder(&text)? }, checkpoint)?;
    let vision = tower(&config, &model, description.network.hidden())
        .map(|tower| VisionDescription { tower, mrope_axes: None });
    Ok(Description { vision: Some(vision), ..description })
}

fn tower(config: &Config, model: &Module, text_width: usize) -> Result<VisionTower> {
    let vision = Config::new(config.required("vision_config")?)?.with_defaults(json!({
        "hidden_size": 1152,
        "image_size": 224,
        "intermediate_size": 3072,
        "layer_norm_eps": 1e-6,
        "num_attention_heads": 16,
        "num_hidden_layers": 12,
        "patch_size": 32,
    }))?;
    vision.allow_only("hidden_act", &[json!("gelu_pytorch_tanh")])?;
    let (width, intermediate) = (vision.size("hidden_size")?, vision.size("intermediate_size")?);
    let (patch, merge_size) = (vision.count("patch_size")?, config.count("scale_factor")?);
    let (eps, side) =
        (vision.positive("layer_norm_eps")? as f32, vision.size("image_size")? / patch);

    let module = model.child("vision_model");
    let layers = (0..vision.count("num_hidden_layers")?).map(|index| {
        let layer = module.child("encoder.layers").child(index);
        let projection = |name| layer.child("self_attn").linear(name, width, width, true);
        Ok(VisionLayer {
            norm1: layer.layer_norm("layer_norm1", width, eps)?,
            qkv: [projection("q_proj")?, projection("k_proj")?, projection("v_proj")?],
            out_proj: projection("out_proj")?,
            norm2: layer.layer_norm("layer_norm2", width, eps)?,
            fc1: layer.linear("mlp.fc1", width, intermediate, true)?,
            fc2: layer.linear("mlp.fc2", intermediate, width, true)?,
        })
    });
    let merged = width * merge_size * merge_size;
    Ok(VisionTower {
        patch_embed: module.convolution("embeddings.patch_embedding", &[width, 3, patch, patch])?,
        position_embedding: module
            .tensor("embeddings.position_embedding.weight", &[side * side, width])?,
        inv_freq: Vec::new(),
        heads: vision.size("num_attention_heads")?,
        layers: layers.collect::<Result<_>>()?,
        // The pixel shuffle is what lays a square's patches end to end.
        merge_size,
        merger: Merger {
            norm: module.layer_norm("post_layernorm", width, eps)?,
            fc1: None,
            fc2: model.linear("connector.modality_projection.proj", merged, text_width, false)?,
        },
        deepstack: Vec::new(),
    })
}
