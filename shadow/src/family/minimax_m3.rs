//! The language model of MiniMax M3, after transformers' `modeling_minimax_m3_vl.py`.
//!
//! Most layers attend only to the blocks of keys that an indexer ranks first.

use plumbline_kernels::{
    Activation, BlockIndexer, HeadStep, Moe, Nonlinearity, Operation, Rope, Router,
};
use serde_json::json;

use super::decoder::{Decoder, heads};
use super::{Description, Module};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};

const FEED_FORWARD: &[&str] = &["block_sparse_moe", "mlp"];
/// transformers' keys for the indexer, and MiniMax's own within `sparse_attention_config`.
const INDEXER_KEYS: [(&str, &str); 5] = [
    ("index_block_size", "sparse_block_size"),
    ("index_head_dim", "sparse_index_dim"),
    ("index_local_blocks", "sparse_local_block"),
    ("index_n_heads", "sparse_num_index_heads"),
    ("index_topk_blocks", "sparse_topk_blocks"),
];

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let defaults = json!({
        "head_dim": 128,
        "index_local_blocks": 1,
        "max_position_embeddings": 524_288,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e6,
        "routed_scaling_factor": 2.0,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    });
    let mut config = config.text()?.with_defaults(defaults)?;
    let sparse = config.section("sparse_attention_config")?.unwrap_or_default();
    for (key, published) in INDEXER_KEYS {
        if let Some(value) = sparse.optional::<usize>(published)? {
            config = config.with(json!({key: value}))?;
        }
    }
    // vLLM has these switches. transformers ignores them, and has only one setting.
    config.allow_only("attention_output_gate", &[json!(false)])?;
    config.allow_only("n_shared_experts", &[json!(1)])?;
    config.allow_only("swiglu_beta", &[json!(1)])?;
    config.allow_only("use_gemma_norm", &[json!(true)])?;
    sparse.allow_only("sparse_init_block", &[json!(0)])?;
    sparse.allow_only("sparse_score_type", &[json!("max")])?;
    config.allow_only("hidden_act", &[json!("silu"), json!("swigluoai")])?;

    let function = Nonlinearity::Swish(config.positive("swiglu_alpha")? as f32);
    let activation =
        Activation { function, limit: config.positive("swiglu_limit")? as f32, up_offset: 1.0 };
    let decoder = Decoder {
        norm_offset: 1.0,
        activation,
        ..Decoder::new(&config.without("hidden_act"), json!({}))?
    };
    let rope = decoder.rope_parameters()?.partial(decoder.head_dim)?;
    decoder.causal_lm(checkpoint, |layer, index| {
        let mut self_attn =
            decoder.with_head_norms(layer, decoder.self_attn(layer, &rope, [false; 2])?)?;
        let is_indexed = match decoder.per_layer("layer_types", index)?.as_deref() {
            None => sparse.entry("sparse_attention_freq", index)?.unwrap_or(0) != 0,
            Some("minimax_m3_sparse") => true,
            Some("full_attention") => false,
            Some(other) => return Err(unsupported("layer_types", json!(other))),
        };
        self_attn.indexer = is_indexed.then(|| indexer(&decoder, layer, &rope)).transpose()?;
        let has_experts = config.entry("moe_layer_freq", index)?.unwrap_or(1) != 0;
        let mlp = if decoder.is_sparse(index, has_experts)? {
            Operation::Moe(moe(&decoder, layer)?)
        } else {
            let width = config.size("dense_intermediate_size")?;
            Operation::Mlp(decoder.gated_mlp(
                &layer.child(layer.either(FEED_FORWARD)),
                width,
                false,
            )?)
        };
        decoder.layer(layer, Operation::Attention(self_attn), mlp)
    })
}

fn indexer(decoder: &Decoder, layer: &Module, rope: &Rope) -> Result<BlockIndexer> {
    let (config, module) = (&decoder.config, layer.child("self_attn"));
    let dim = config.count("index_head_dim")?;
    let prefix = if module.has("indexer") { "indexer." } else { "index_" };
    let projected = |name: &str, count: usize| -> Result<_> {
        let proj = module.linear(
            &format!("{prefix}{name}_proj"),
            decoder.hidden_size,
            count * dim,
            false,
        )?;
        let norm = decoder.norm(&module, &format!("{prefix}{name}_norm"), dim)?;
        Ok(heads(proj, dim, [HeadStep::Norm(norm), HeadStep::Rope(rope.clone())]))
    };
    Ok(BlockIndexer {
        q: projected("q", config.count("index_n_heads")?)?,
        k: projected("k", 1)?,
        block_size: config.size("index_block_size")?,
        top_k: config.size("index_topk_blocks")?,
        local_blocks: config.required("index_local_blocks")?,
    })
}

fn moe(decoder: &Decoder, layer: &Module) -> Result<Moe> {
    let (config, module) = (&decoder.config, layer.child(layer.either(FEED_FORWARD)));
    let (count, scale) =
        (config.count("num_local_experts")?, config.positive("routed_scaling_factor")?);
    let router = Router { scale: scale as f32, ..decoder.sigmoid_router(&module, count)? };
    let experts =
        decoder.experts(&module.child("experts"), count, config.size("intermediate_size")?)?;
    let shared = decoder.gated_mlp(
        &module.child("shared_experts"),
        config.size("shared_intermediate_size")?,
        false,
    )?;
    Ok(Moe { shared_expert: Some(shared), ..Moe::new(router, experts) })
}
