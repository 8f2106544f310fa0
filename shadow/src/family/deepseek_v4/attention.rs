//! DeepSeek V4's attention: a window of tokens, and summaries at one of two rates.

use plumbline_kernels::{
    CompressedAttention, Compressor, HeadStep, Indexer, Operation, Pairing, Rope,
};
use serde_json::json;

use crate::Result;
use crate::config::unsupported;
use crate::family::Module;
use crate::family::decoder::{Decoder, heads};
use crate::rope::RopeParameters;

const SPARSE: &str = "compressed_sparse_attention";
const HEAVY: &str = "heavily_compressed_attention";
const SLIDING: &str = "sliding_attention";

pub fn describe(decoder: &Decoder, module: &Module, index: usize) -> Result<Operation> {
    let (config, hidden, dim) = (&decoder.config, decoder.hidden_size, decoder.head_dim);
    let (count, rank) = (decoder.num_attention_heads, config.size("q_lora_rank")?);
    let (groups, out_rank) = (config.count("o_groups")?, config.size("o_lora_rank")?);
    let kind = layer_type(decoder, index)?;
    let rope = rope(decoder, kind != SLIDING)?;
    let norm = |name, width| decoder.norm(module, name, width).map(HeadStep::Norm);
    let rates = config.section("compress_rates")?.unwrap_or_default();
    let rates = rates.with_defaults(json!({SPARSE: 4, HEAVY: 128}))?;

    let compressor = |module: Module, dim| -> Result<_> {
        let width = if kind == SPARSE { 2 * dim } else { dim };
        Ok(Compressor {
            kv_proj: module.linear("wkv", hidden, width, false)?,
            gate_proj: module.linear("wgate", hidden, width, false)?,
            position_bias: module.tensor("ape", &[rates.count(kind)?, width])?,
            dim,
            steps: vec![HeadStep::Norm(decoder.norm(&module, "norm", dim)?), at_end(&rope, dim)],
        })
    };
    let indexer = |module: Module| -> Result<_> {
        let (count, dim) = (config.count("index_n_heads")?, config.count("index_head_dim")?);
        Ok(Indexer {
            q: heads(module.linear("wq_b", rank, count * dim, false)?, dim, [at_end(&rope, dim)]),
            k: compressor(module.child("compressor"), dim)?,
            weights_proj: module.linear("weights_proj", hidden, count, false)?,
            top_k: config.size("index_topk")?,
        })
    };
    let q_norm = HeadStep::Norm(decoder.unweighted_norm(dim)?);
    let kv_norm = norm(module.either(&["kv_norm", "norm"]), dim)?;
    let backwards = Rope { inv_freq: rope.inv_freq.iter().map(|it| -it).collect(), ..rope.clone() };
    let wo_a = module.linear("wo_a", count * dim / groups, groups * out_rank, false)?.weight;
    let group = |group: usize| Ok(wo_a.rows(group * out_rank..(group + 1) * out_rank)?.into());
    Ok(Operation::CompressedAttention(CompressedAttention {
        q_latent: heads(module.linear("wq_a", hidden, rank, false)?, rank, [norm("q_norm", rank)?]),
        q: heads(
            module.linear("wq_b", rank, count * dim, false)?,
            dim,
            [q_norm, at_end(&rope, dim)],
        ),
        kv: heads(module.linear("wkv", hidden, dim, false)?, dim, [kv_norm, at_end(&rope, dim)]),
        sliding_window: config.size("sliding_window")?,
        compressor: (kind != SLIDING)
            .then(|| compressor(module.child("compressor"), dim))
            .transpose()?,
        indexer: (kind == SPARSE).then(|| indexer(module.child("indexer"))).transpose()?,
        scale: (dim as f64).powf(-0.5) as f32,
        sinks: module.tensor("attn_sink", &[count])?,
        output_steps: vec![at_end(&backwards, dim)],
        o_a_proj: (0..groups).map(group).collect::<Result<_>>()?,
        o_b_proj: module.linear("wo_b", groups * out_rank, hidden, false)?,
    }))
}

/// transformers names the kinds, and DeepSeek gives their rates.
fn layer_type(decoder: &Decoder, index: usize) -> Result<&'static str> {
    if let Some(name) = decoder.per_layer("layer_types", index)? {
        let known = [SPARSE, HEAVY, SLIDING].into_iter().find(|kind| *kind == name);
        return known.ok_or_else(|| unsupported("layer_types", json!(name)));
    }
    match decoder.config.entry::<usize>("compress_ratios", index)? {
        Some(0) => Ok(SLIDING),
        Some(4) => Ok(SPARSE),
        Some(128) => Ok(HEAVY),
        other => Err(unsupported("compress_ratios", json!(other))),
    }
}

/// Layers with summaries have a base of their own, and only they are scaled.
fn rope(decoder: &Decoder, compresses: bool) -> Result<Rope> {
    let config = &decoder.config;
    let nested = config.section("rope_parameters")?.unwrap_or_default();
    let own = match nested.section(if compresses { "compress" } else { "main" })? {
        Some(own) => own,
        None if compresses => {
            let theta = json!({"rope_theta": config.positive("compress_rope_theta")?});
            let flat = decoder.rope_parameters()?.parameters.without("partial_rotary_factor");
            flat.with(theta)?.with_defaults(json!({"attention_factor": 1.0}))?
        }
        None => Default::default(),
    };
    let rotary = config.count("qk_rope_head_dim")? as f64 / decoder.head_dim as f64;
    let config = config.without_nulls().with_defaults(json!({"partial_rotary_factor": rotary}))?;
    let rope = RopeParameters::of(&config, &own)?.partial(decoder.head_dim)?;
    Ok(Rope { pairing: Pairing::Interleaved, ..rope })
}

/// RoPE turns the end of a head, not its start.
fn at_end(rope: &Rope, dim: usize) -> HeadStep {
    HeadStep::Rope(Rope { offset: dim.saturating_sub(2 * rope.inv_freq.len()), ..rope.clone() })
}
