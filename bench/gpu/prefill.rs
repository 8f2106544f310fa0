//! Times the CUDA device's prefill on random weights, and prints the times in milliseconds.
//!
//! `prefill.py` runs this beside transformers. The arguments are `name=number` pairs: the shape, in
//! the names of transformers' config, and the settings that `main` reads.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use half::bf16;
use plumbline_kernels::{
    Activation, Attention, Batch, Block, Convolution, Cuda, CudaOptions, Device, Dtype,
    GatedDeltaNet, HeadStep, Heads, Linear, Mlp, Moe, Network, Operation, Precision, Readout,
    Result, RmsNorm, Rope, Router, Sequence, Storage, Tensor,
};
use rayon::prelude::*;

struct Arguments(HashMap<String, usize>);

impl Arguments {
    fn parse() -> Self {
        let pair = |text: &str| {
            let (name, number) = text.split_once('=')?;
            Some((name.to_owned(), number.parse().ok()?))
        };
        Self(
            std::env::args()
                .skip(1)
                .map(|text| pair(&text).expect("expected name=number"))
                .collect(),
        )
    }

    /// 0 if absent.
    fn get(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or(0)
    }
}

/// Normal values that all matrices are cut from: far more than any cache holds, and far quicker to
/// make than 64 GB.
struct RandomValues {
    storage: Storage,
    next: usize,
}

impl RandomValues {
    const BYTES: usize = 2 << 30;

    fn new() -> Self {
        let normal = |_| (0..12).map(|_| fastrand::f32() - 0.5).sum::<f32>() * 0.02;
        let values: Vec<_> =
            (0..1 << 16).map(normal).map(|x| bf16::from_f32(x).to_le_bytes()).collect();
        let mut bytes = vec![0; Self::BYTES];
        bytes.par_chunks_mut(1 << 20).enumerate().for_each(|(seed, bytes)| {
            fastrand::Rng::with_seed(seed as u64).fill(bytes);
            for pair in bytes.as_chunks_mut().0 {
                *pair = values[usize::from(u16::from_le_bytes(*pair))];
            }
        });
        Self { storage: Arc::new(bytes), next: 0 }
    }

    fn linear(&mut self, outputs: usize, inputs: usize) -> Result<Linear> {
        let bytes = 2 * outputs * inputs;
        let start = if self.next + bytes > Self::BYTES { 0 } else { self.next };
        self.next = start + bytes;
        Ok(Linear {
            weight: Tensor::new(self.storage.clone(), start, Dtype::Bf16, &[outputs, inputs])?,
            bias: None,
        })
    }
}

fn filled(value: f32, shape: &[usize]) -> Result<Tensor> {
    Tensor::from_f32(&vec![value; shape.iter().product()], Dtype::Bf16, shape)
}

fn norm(weight: f32, width: usize) -> Result<RmsNorm> {
    Ok(RmsNorm { weight: filled(weight, &[width])?, eps: 1e-6 })
}

/// Builds Qwen3, Qwen3-MoE or Qwen3.5, by what the arguments have.
struct Builder<'a> {
    config: &'a Arguments,
    random: RandomValues,
    hidden: usize,
    hybrid: bool,
}

impl Builder<'_> {
    /// Random layers soon make all tokens alike, and they would then share a few experts. Small
    /// norms keep them apart, so that every expert's weights are read, as in a trained model.
    fn input_norm(&self) -> Result<RmsNorm> {
        norm(if self.config.get("num_experts") > 0 { 0.01 } else { 1.0 }, self.hidden)
    }

    fn attention(&mut self) -> Result<Block> {
        let [heads, kv_heads, head_dim] =
            ["num_attention_heads", "num_key_value_heads", "head_dim"]
                .map(|name| self.config.get(name));
        let pairs = head_dim / if self.hybrid { 8 } else { 2 };
        let rope = Rope::new((0..pairs).map(|pair| 1e6f32.powf(-(pair as f32) / pairs as f32)));
        let steps = vec![HeadStep::Norm(norm(1.0, head_dim)?), HeadStep::Rope(rope)];
        let mut project = |count: usize, steps| -> Result<Heads> {
            Ok(Heads {
                proj: self.random.linear(count * head_dim, self.hidden)?,
                dim: head_dim,
                steps,
            })
        };
        let qkv = [
            project(heads, steps.clone())?,
            project(kv_heads, steps)?,
            project(kv_heads, Vec::new())?,
        ];
        let gate_proj =
            self.hybrid.then(|| self.random.linear(heads * head_dim, self.hidden)).transpose()?;
        let attention = Attention::new(qkv, self.random.linear(self.hidden, heads * head_dim)?);
        Ok(Block::new(
            self.input_norm()?,
            Operation::Attention(Attention { gate_proj, ..attention }),
        ))
    }

    fn delta(&mut self) -> Result<Block> {
        let [key_heads, value_heads, key_dim, value_dim, taps] = [
            "num_key_heads",
            "num_value_heads",
            "key_head_dim",
            "value_head_dim",
            "conv_kernel_dim",
        ]
        .map(|name| self.config.get(&format!("linear_{name}")));
        let values = value_heads * value_dim;
        let channels = 2 * key_heads * key_dim + values;
        let widths = [key_heads * key_dim, key_heads * key_dim, values];
        Ok(Block::new(
            self.input_norm()?,
            Operation::GatedDeltaNet(GatedDeltaNet {
                in_proj_qkv: self.random.linear(channels, self.hidden)?.split(widths)?,
                in_proj_z: self.random.linear(values, self.hidden)?,
                in_proj_b: self.random.linear(value_heads, self.hidden)?,
                in_proj_a: self.random.linear(value_heads, self.hidden)?,
                conv1d: Convolution { weight: filled(0.3, &[channels, 1, taps])?, bias: None },
                a_log: filled(-2.0, &[value_heads])?,
                dt_bias: filled(1.0, &[value_heads])?,
                out_norm: norm(1.0, value_dim)?,
                out_proj: self.random.linear(self.hidden, values)?,
                key_heads,
                value_heads,
                key_dim,
                value_dim,
            }),
        ))
    }

    fn expert(&mut self, width: &str) -> Result<Mlp> {
        let intermediate = self.config.get(width);
        let linears = [
            self.random.linear(intermediate, self.hidden)?,
            self.random.linear(intermediate, self.hidden)?,
            self.random.linear(self.hidden, intermediate)?,
        ];
        Ok(Mlp::gated(linears, Activation::SILU))
    }

    fn feed_forward(&mut self) -> Result<Block> {
        let (norm, count) = (self.input_norm()?, self.config.get("num_experts"));
        if count == 0 {
            return Ok(Block::new(norm, Operation::Mlp(self.expert("intermediate_size")?)));
        }
        let router = Router::new(
            self.random.linear(count, self.hidden)?,
            self.config.get("num_experts_per_tok"),
        );
        let experts = (0..count).map(|_| self.expert("moe_intermediate_size"));
        Ok(Block::new(norm, Operation::Moe(Moe::new(router, experts.collect::<Result<_>>()?))))
    }

    fn network(mut self) -> Result<Network> {
        let mut layers = Vec::new();
        for layer in 1..=self.config.get("num_hidden_layers") {
            let mixer =
                if self.hybrid && layer % 4 != 0 { self.delta()? } else { self.attention()? };
            layers.push([mixer, self.feed_forward()?].into());
        }
        let vocab = self.config.get("vocab_size");
        let embed_tokens = self.random.linear(vocab, self.hidden)?.weight;
        Ok(Network::new(
            embed_tokens,
            layers,
            norm(1.0, self.hidden)?,
            self.random.linear(vocab, self.hidden)?.weight,
        ))
    }
}

fn main() -> Result<()> {
    let config = &Arguments::parse();
    let [exact, prompts, tokens, runs, gpu_mib, pinned_mib] =
        ["exact", "prompts", "tokens", "runs", "gpu_mib", "pinned_mib"]
            .map(|name| config.get(name));
    let cuda = Cuda::open(CudaOptions {
        gpu_memory: (gpu_mib as u64) << 20,
        pinned_memory: (pinned_mib as u64) << 20,
    })?;
    let hybrid = config.get("linear_num_value_heads") > 0;
    let network =
        Builder { config, random: RandomValues::new(), hidden: config.get("hidden_size"), hybrid }
            .network()?;
    let sequence = |_| Sequence {
        images: None,
        tokens: (0..tokens).map(|_| fastrand::u32(..network.vocab() as u32)).collect(),
        readouts: vec![Readout::at(tokens - 1)],
    };
    let batch = Batch { sequences: (0..prompts).map(sequence).collect(), top: 20 };
    let model = cuda.load(network, if exact == 1 { Precision::Exact } else { Precision::Fast })?;

    let mut times = Vec::new();
    for _ in 0..=runs {
        thread::sleep(Duration::from_millis(config.get("pause_ms") as u64));
        let start = Instant::now();
        let scores = model.score(&batch)?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
        assert!(scores.iter().flatten().all(|row| row.log_sum_exp.is_finite()));
    }
    // The first run warms up.
    println!("{:.2?}", &times[1..]);
    Ok(())
}
