//! DeepSeek V3.2 and GLM-5, after transformers' `modeling_deepseek_v32.py` and
//! `modeling_glm_moe_dsa.py`: DeepSeek V3 with an indexer that chooses the tokens to attend to.

use plumbline_kernels::{HeadStep, Indexer, Pairing, Rope, Selection};
use serde_json::json;

use super::decoder::{Decoder, heads};
use super::{Description, Module, deepseek_v3};
use crate::Error;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};

const KEY_NORM_EPS: f32 = 1e-6;

pub fn describe(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    // vLLM has these switches for both models. transformers has them only for GLM-5.
    config.allow_only("index_topk_freq", &[json!(1)])?;
    config.allow_only("index_topk_pattern", &[])?;
    let config = config.with_defaults(json!({"max_position_embeddings": 163_840}))?;
    describe_with(&config, checkpoint, Pairing::Halves, |_| Ok(true))
}

pub fn describe_glm(config: &Config, checkpoint: &Checkpoint) -> Result<Description> {
    let config = config.with_defaults(deepseek_v3::glm_defaults())?;
    describe_with(&config, checkpoint, Pairing::Interleaved, |index| {
        has_own_indexer(&config, index)
    })
}

/// A layer without an indexer of its own sees what the last one chose.
fn describe_with(
    config: &Config,
    checkpoint: &Checkpoint,
    pairing: Pairing,
    has_indexer: impl Fn(usize) -> Result<bool>,
) -> Result<Description> {
    // transformers ignores these, and has only one setting for each model.
    config.allow_only("indexer_rope_interleave", &[json!(pairing == Pairing::Interleaved)])?;
    config.allow_only("rope_interleave", &[json!(true)])?;
    let decoder = deepseek_v3::decoder(config)?;
    let owners = (0..decoder.num_hidden_layers).map(has_indexer).collect::<Result<Vec<_>>>()?;
    deepseek_v3::describe_with(&decoder, checkpoint, |module, index, rope| {
        match owners[..=index].iter().rposition(|&owns| owns) {
            Some(owner) if owner < index => Ok(Selection::Shared(owner)),
            Some(_) => {
                indexer(&decoder, &module.child("indexer"), Rope { pairing, ..rope.clone() })
            }
            None => Err(Error::Config("the first layer has no indexer".into())),
        }
    })
}

/// Three generations of GLM-5's config say this in three ways.
fn has_own_indexer(config: &Config, index: usize) -> Result<bool> {
    let listed = match config.entry::<String>("indexer_types", index)? {
        None => config.letter_or_entry("index_topk_pattern", index)?,
        listed => listed,
    };
    match listed.as_deref() {
        Some("full" | "F") => Ok(true),
        Some("shared" | "S") => Ok(false),
        Some(other) => Err(unsupported("indexer_types", json!(other))),
        None => {
            let every = config.optional("index_topk_freq")?.unwrap_or(1_usize).max(1);
            let offset = config.optional("index_skip_topk_offset")?.unwrap_or(2);
            Ok((index + 1).saturating_sub(offset).is_multiple_of(every))
        }
    }
}

fn indexer(decoder: &Decoder, module: &Module, rope: Rope) -> Result<Selection> {
    let (config, hidden, rope) = (&decoder.config, decoder.hidden_size, HeadStep::Rope(rope));
    let (count, dim) = (config.count("index_n_heads")?, config.count("index_head_dim")?);
    let q_proj = module.linear("wq_b", config.size("q_lora_rank")?, count * dim, false)?;
    let k_norm = HeadStep::LayerNorm(module.layer_norm("k_norm", dim, KEY_NORM_EPS)?);
    Ok(Selection::Indexer(Box::new(Indexer {
        q: heads(q_proj, dim, [rope.clone()]),
        k: heads(module.linear("wk", hidden, dim, false)?, dim, [k_norm, rope]),
        weights_proj: module.linear("weights_proj", hidden, count, false)?,
        top_k: config.size("index_topk")?,
    })))
}
