//! Times the CUDA device's prefill on random weights, and prints the times in milliseconds.
//! `prefill.py` runs this beside transformers.

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use half::bf16;
use plumbline_kernels::{
    Attention, Batch, Block, Cuda, CudaOptions, Device, Dtype, GatedMlp, Linear, Network,
    Precision, Readout, Result, RmsNorm, Rope, Sequence, Storage, Tensor,
};
use rayon::prelude::*;

const USAGE: &str = "usage: gpu_prefill fast|exact LAYERS HIDDEN INTERMEDIATE HEADS PROMPTS TOKENS GPU_MIB PINNED_MIB RUNS";
const VOCAB: usize = 151_936;
const KV_HEADS: usize = 8;
const HEAD_DIM: usize = 128;

/// Normal values that all matrices are cut from: far more than any cache holds, and far quicker to
/// make than 64 GB.
struct Pool {
    storage: Storage,
    next: usize,
}

impl Pool {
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

fn qwen3(layers: usize, hidden: usize, intermediate: usize, heads: usize) -> Result<Network> {
    let mut pool = Pool::new();
    let norm = |width| {
        Ok(RmsNorm {
            weight: Tensor::from_f32(&vec![1.0; width], Dtype::Bf16, &[width])?,
            eps: 1e-6,
        })
    };
    let mut blocks = Vec::new();
    for _ in 0..layers {
        blocks.push(Block::Attention(Attention {
            norm: norm(hidden)?,
            q_proj: pool.linear(heads * HEAD_DIM, hidden)?,
            k_proj: pool.linear(KV_HEADS * HEAD_DIM, hidden)?,
            v_proj: pool.linear(KV_HEADS * HEAD_DIM, hidden)?,
            o_proj: pool.linear(hidden, heads * HEAD_DIM)?,
            q_norm: Some(norm(HEAD_DIM)?),
            k_norm: Some(norm(HEAD_DIM)?),
            norm_after_rope: false,
            gated: false,
            heads,
            kv_heads: KV_HEADS,
            head_dim: HEAD_DIM,
            scale: (HEAD_DIM as f32).sqrt().recip(),
            sliding_window: None,
        }));
        blocks.push(Block::GatedMlp(GatedMlp {
            norm: norm(hidden)?,
            gate_proj: pool.linear(intermediate, hidden)?,
            up_proj: pool.linear(intermediate, hidden)?,
            down_proj: pool.linear(hidden, intermediate)?,
        }));
    }
    let frequency = |pair| 1e6f32.powf(-2.0 * pair as f32 / HEAD_DIM as f32);
    Ok(Network {
        embed_tokens: pool.linear(VOCAB, hidden)?.weight,
        blocks,
        rope: Rope { inv_freq: (0..HEAD_DIM / 2).map(frequency).collect(), attention_factor: 1.0 },
        norm: norm(hidden)?,
        lm_head: pool.linear(VOCAB, hidden)?.weight,
    })
}

fn main() -> std::result::Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let precision = match arguments.next().as_deref() {
        Some("fast") => Precision::Fast,
        Some("exact") => Precision::Exact,
        _ => return Err(USAGE.into()),
    };
    let numbers: Vec<usize> = arguments
        .map(|text| text.parse().map_err(|_| USAGE))
        .collect::<std::result::Result<_, _>>()?;
    let [layers, hidden, intermediate, heads, prompts, tokens, gpu_mib, pinned_mib, runs] =
        numbers[..]
    else {
        return Err(USAGE.into());
    };

    let options = CudaOptions {
        gpu_memory: (gpu_mib as u64) << 20,
        pinned_memory: (pinned_mib as u64) << 20,
    };
    let model =
        Cuda::open(options)?.load(qwen3(layers, hidden, intermediate, heads)?, precision)?;
    let sequence = |_| Sequence {
        tokens: (0..tokens).map(|_| fastrand::u32(..VOCAB as u32)).collect(),
        readouts: vec![Readout::at(tokens - 1)],
    };
    let batch = Batch { sequences: (0..prompts).map(sequence).collect(), top: 20 };

    let mut times = Vec::new();
    for _ in 0..=runs {
        let start = Instant::now();
        let scores = model.score(&batch)?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
        assert!(scores.iter().flatten().all(|row| row.log_sum_exp.is_finite()));
    }
    // The first run warms up.
    println!("{:.2?}", &times[1..]);
    Ok(())
}
