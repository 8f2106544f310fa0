//! Networks of random weights, with the blocks of each model type that the benchmark has.

use std::cell::Cell;
use std::sync::Arc;

use half::bf16;
use plumbline_kernels::{
    Activation, Attention, Block, Choice, Convolution, Dtype, ExpertGroups, GatedDeltaNet,
    HeadStep, Heads, Indexer, LatentAttention, Layer, Linear, Mamba2, Mlp, Moe, Network,
    Nonlinearity, Operation, Pairing, Result, RmsNorm, Rope, Router, Scoring, Selection, Storage,
    Tensor,
};
use rayon::prelude::*;

use crate::Settings;

/// All matrices are cut from this many bytes of normal values: far more than any cache holds, and far
/// quicker to make than 64 GB.
const POOL_BYTES: usize = 3 << 30;

struct Maker<'a> {
    model_type: &'a str,
    config: &'a Settings,
    hidden: usize,
    pool: Storage,
    next: Cell<usize>,
}

pub fn random(model_type: &str, config: &Settings) -> Result<Network> {
    let normal = |_| (0..12).map(|_| fastrand::f32() - 0.5).sum::<f32>() * 0.02;
    let values: Vec<_> =
        (0..1 << 16).map(normal).map(|x| bf16::from_f32(x).to_le_bytes()).collect();
    let mut pool = vec![0; POOL_BYTES];
    pool.par_chunks_mut(1 << 20).enumerate().for_each(|(seed, bytes)| {
        fastrand::Rng::with_seed(seed as u64).fill(bytes);
        for pair in bytes.as_chunks_mut().0 {
            *pair = values[usize::from(u16::from_le_bytes(*pair))];
        }
    });
    let (hidden, pool) = (config.get("hidden_size"), Arc::new(pool));
    let maker = Maker { model_type, config, hidden, pool, next: Cell::new(0) };
    let layers = (0..config.get("num_hidden_layers")).map(|index| maker.layer(index));
    let table = || Ok(maker.linear(config.get("vocab_size"), hidden)?.weight);
    let network =
        Network::new(table()?, layers.collect::<Result<_>>()?, norm(1.0, hidden)?, table()?);
    Ok(Network { context: 131_072, ..network })
}

fn norm(weight: f32, width: usize) -> Result<RmsNorm> {
    Ok(RmsNorm { weight: Tensor::filled(weight, &[width])?, eps: 1e-6 })
}

fn rope(pairs: usize) -> Rope {
    Rope::new((0..pairs).map(|pair| 1e6f32.powf(-(pair as f32) / pairs as f32)))
}

impl Maker<'_> {
    fn layer(&self, index: usize) -> Result<Layer> {
        let dense = || Ok(Operation::Mlp(self.mlp("intermediate_size")?));
        let operations = match self.model_type {
            "qwen3" | "gemma4_text" => vec![self.attention(index)?, dense()?],
            "qwen3_moe" | "gpt_oss" => vec![self.attention(index)?, self.moe()?],
            "qwen3_5_text" if index % 4 < 3 => vec![self.delta()?, dense()?],
            "qwen3_5_text" => vec![self.attention(index)?, dense()?],
            "nemotron_h" if index % 2 == 1 => vec![self.moe()?],
            "nemotron_h" if index == 0 => vec![self.mamba()?],
            "nemotron_h" => vec![self.attention(index)?],
            _ if index < self.config.get("first_k_dense_replace") => vec![self.latent()?, dense()?],
            _ => vec![self.latent()?, self.moe()?],
        };
        // Random layers soon make all tokens alike, and they would then share a few experts. Small
        // norms keep them apart, so that every expert's weights are read, as in a trained model.
        let weight = if self.config.get("num_experts_per_tok") > 0 { 0.01 } else { 1.0 };
        let is_gemma = self.model_type == "gemma4_text";
        let block = |operation| {
            let mut block = Block::new(norm(weight, self.hidden)?, operation);
            block.branch.post_norm = is_gemma.then_some(norm(1.0, self.hidden)?);
            Ok(block)
        };
        let blocks = operations.into_iter().map(block).collect::<Result<_>>()?;
        Ok(Layer { blocks, scale: if is_gemma { 0.9 } else { 1.0 } })
    }

    fn linear(&self, outputs: usize, inputs: usize) -> Result<Linear> {
        let bytes = 2 * outputs * inputs;
        let start = Some(self.next.get()).filter(|start| start + bytes <= POOL_BYTES).unwrap_or(0);
        self.next.set(start + bytes);
        Ok(Linear {
            weight: Tensor::new(self.pool.clone(), start, Dtype::Bf16, &[outputs, inputs])?,
            bias: (self.model_type == "gpt_oss").then_some(Tensor::filled(0.0, &[outputs])?),
        })
    }

    fn heads(&self, [count, dim, inputs]: [usize; 3], steps: &[HeadStep]) -> Result<Heads> {
        Ok(Heads { proj: self.linear(count * dim, inputs)?, dim, steps: steps.to_vec() })
    }

    fn attention(&self, index: usize) -> Result<Operation> {
        let get = |name| self.config.get(name);
        let [heads, mut kv_heads, mut dim] =
            ["num_attention_heads", "num_key_value_heads", "head_dim"].map(get);
        let is_full = match self.model_type {
            "gemma4_text" => index % 6 == 5,
            "gpt_oss" => index % 2 == 1,
            _ => true,
        };
        if is_full && self.model_type == "gemma4_text" {
            [kv_heads, dim] = ["num_global_key_value_heads", "global_head_dim"].map(get);
        }
        let is_hybrid = self.model_type == "qwen3_5_text";
        let steps = [
            HeadStep::Norm(norm(1.0, dim)?),
            HeadStep::Rope(rope(dim / if is_hybrid { 8 } else { 2 })),
        ];
        let (of_keys, of_values) = match self.model_type {
            "gemma4_text" => (&steps[..], &steps[..1]),
            "gpt_oss" => (&steps[1..], &steps[..0]),
            "nemotron_h" => (&steps[..0], &steps[..0]),
            _ => (&steps[..], &steps[..0]),
        };
        let project = |count, steps| self.heads([count, dim, self.hidden], steps);
        let qkv =
            [project(heads, of_keys)?, project(kv_heads, of_keys)?, project(kv_heads, of_values)?];
        Ok(Operation::Attention(Attention {
            gate_proj: is_hybrid.then(|| self.linear(heads * dim, self.hidden)).transpose()?,
            sliding_window: (!is_full).then_some(get("sliding_window")),
            sinks: (self.model_type == "gpt_oss").then_some(Tensor::filled(0.5, &[heads])?),
            ..Attention::new(qkv, self.linear(self.hidden, heads * dim)?)
        }))
    }

    fn latent(&self) -> Result<Operation> {
        let (get, hidden) = (|name| self.config.get(name), self.hidden);
        let [heads, q_rank, rank] = ["num_attention_heads", "q_lora_rank", "kv_lora_rank"].map(get);
        let [nope, rotary, value] = ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"].map(get);
        let turn = |offset| {
            [HeadStep::Rope(Rope { pairing: Pairing::Interleaved, offset, ..rope(rotary / 2) })]
        };
        let latent = |dim| self.heads([1, dim, hidden], &[HeadStep::Norm(norm(0.01, dim)?)]);
        let selection = match ["index_n_heads", "index_head_dim", "index_topk"].map(get) {
            [0, ..] => Selection::All,
            [count, dim, top_k] => Selection::Indexer(Box::new(Indexer {
                q: self.heads([count, dim, q_rank], &turn(0))?,
                k: self.heads([1, dim, hidden], &turn(0))?,
                weights_proj: self.linear(count, hidden)?,
                top_k,
            })),
        };
        Ok(Operation::LatentAttention(LatentAttention {
            q_latent: Some(latent(q_rank)?),
            q: self.heads([heads, nope + rotary, q_rank], &turn(nope))?,
            latent: latent(rank)?,
            k_rope: self.heads([1, rotary, hidden], &turn(0))?,
            kv_b_proj: self.linear(heads * (nope + value), rank)?,
            scale: ((nope + rotary) as f32).sqrt().recip(),
            selection,
            o_proj: self.linear(hidden, heads * value)?,
        }))
    }

    fn convolution(&self, channels: usize) -> Result<Convolution> {
        Ok(Convolution { weight: Tensor::filled(0.3, &[channels, 1, 4])?, bias: None })
    }

    fn delta(&self) -> Result<Operation> {
        let [key_heads, value_heads, key_dim, value_dim] =
            ["num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"]
                .map(|name| self.config.get(&format!("linear_{name}")));
        let widths @ [keys, _, values] =
            [key_heads * key_dim, key_heads * key_dim, value_heads * value_dim];
        Ok(Operation::GatedDeltaNet(GatedDeltaNet {
            in_proj_qkv: self.linear(2 * keys + values, self.hidden)?.split(widths)?,
            in_proj_z: self.linear(values, self.hidden)?,
            in_proj_b: self.linear(value_heads, self.hidden)?,
            in_proj_a: self.linear(value_heads, self.hidden)?,
            conv1d: self.convolution(2 * keys + values)?,
            a_log: Tensor::filled(-2.0, &[value_heads])?,
            dt_bias: Tensor::filled(1.0, &[value_heads])?,
            out_norm: norm(1.0, value_dim)?,
            out_proj: self.linear(self.hidden, values)?,
            key_heads,
            value_heads,
            key_dim,
            value_dim,
        }))
    }

    fn mamba(&self) -> Result<Operation> {
        let [heads, head_dim, groups, state_dim] =
            ["mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size"]
                .map(|it| self.config.get(it));
        let (width, channels) = (heads * head_dim, heads * head_dim + 2 * groups * state_dim);
        Ok(Operation::Mamba2(Mamba2 {
            in_proj_z: self.linear(width, self.hidden)?,
            in_proj_ubc: self.linear(channels, self.hidden)?,
            in_proj_dt: self.linear(heads, self.hidden)?,
            conv1d: self.convolution(channels)?,
            a_log: Tensor::filled(-2.0, &[heads])?,
            d: Tensor::filled(1.0, &[heads])?,
            dt_bias: Tensor::filled(1.0, &[heads])?,
            out_norm: norm(0.01, width)?,
            out_proj: self.linear(self.hidden, width)?,
            groups,
            head_dim,
            state_dim,
        }))
    }

    fn mlp(&self, width: &str) -> Result<Mlp> {
        let (width, hidden) = (self.config.get(width), self.hidden);
        let activation = match self.model_type {
            "gemma4_text" => Activation::of(Nonlinearity::GeluTanh),
            "gpt_oss" => {
                Activation { function: Nonlinearity::Swish(1.702), limit: 7.0, up_offset: 1.0 }
            }
            "nemotron_h" => Activation::of(Nonlinearity::ReluSquared),
            _ => Activation::SILU,
        };
        Ok(Mlp {
            gate_proj: (self.model_type != "nemotron_h")
                .then(|| self.linear(width, hidden))
                .transpose()?,
            up_proj: self.linear(width, hidden)?,
            down_proj: self.linear(hidden, width)?,
            activation,
        })
    }

    fn moe(&self) -> Result<Operation> {
        let get = |name| self.config.get(name);
        let count = ["num_experts", "num_local_experts", "n_routed_experts"].map(get).iter().sum();
        let [width, shared] = match self.model_type {
            "gpt_oss" => ["intermediate_size"; 2],
            "nemotron_h" => ["moe_intermediate_size", "moe_shared_expert_intermediate_size"],
            _ => ["moe_intermediate_size"; 2],
        };
        let experts = (0..count).map(|_| self.mlp(width)).collect::<Result<_>>()?;
        let mut moe = Moe::new(
            Router::new(self.linear(count, self.hidden)?, get("num_experts_per_tok")),
            experts,
        );
        if get("n_routed_experts") > 0 {
            let groups = ExpertGroups { count: get("n_group"), kept: get("topk_group") };
            moe.router.scoring = Scoring::Sigmoid;
            moe.router.choice = Choice::Corrected(Tensor::filled(0.0, &[count])?, Some(groups));
            moe.shared_expert = Some(self.mlp(shared)?);
        }
        Ok(Operation::Moe(moe))
    }
}
