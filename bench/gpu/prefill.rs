//! Times the CUDA device's prefill on random weights, and prints a line of JSON for each case.
//!
//! `prefill.py` runs this beside transformers. The arguments are a model type, then `name=number`
//! pairs: the shape, in the names of transformers' config, and the settings that `main` reads. Each
//! case is `PROMPTS:TOKENS:RUNS:PAUSE_MS`.

mod floor;
mod networks;

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use plumbline_kernels::{Batch, Cuda, CudaOptions, Device, Precision, Readout, Result, Sequence};

struct Settings(HashMap<String, usize>);

impl Settings {
    /// 0 if absent.
    fn get(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or(0)
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let number = |text: &str| text.parse::<usize>().expect("expected a number");
    let pairs = arguments.iter().filter_map(|text| text.split_once('='));
    let settings = &Settings(pairs.map(|(name, value)| (name.into(), number(value))).collect());
    let cuda = Cuda::open(CudaOptions {
        gpu_memory: (settings.get("gpu_mib") as u64) << 20,
        pinned_memory: (settings.get("pinned_mib") as u64) << 20,
        ..CudaOptions::default()
    })?;
    let network = networks::random(&arguments[0], settings)?;
    let precision = if settings.get("exact") == 1 { Precision::Exact } else { Precision::Fast };
    let model = cuda.load(network.clone(), precision)?;

    for case in arguments.iter().filter(|text| text.contains(':')) {
        let case: Vec<_> = case.split(':').map(number).collect();
        let [prompts, tokens, runs, pause_ms] = case.try_into().expect("expected four numbers");
        let ids = |count| (0..count).map(|_| fastrand::u32(..network.vocab() as u32));
        let prefix: Vec<_> = ids(settings.get("shared_tokens")).collect();
        let batch = |tokens: usize| {
            let sequence = |_| Sequence {
                images: None,
                routes: None,
                tokens: prefix.iter().copied().chain(ids(tokens)).take(tokens).collect(),
                readouts: vec![Readout::at(tokens - 1)],
            };
            Batch { sequences: (0..prompts).map(sequence).collect(), top: 20, ..Batch::default() }
        };
        // This warms up.
        model.score(&batch(tokens.min(8192)))?;
        let (batch, mut times) = (batch(tokens), Vec::new());
        for _ in 0..runs {
            thread::sleep(Duration::from_millis(pause_ms as u64));
            let start = Instant::now();
            let scores = model.score(&batch)?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
            assert!(scores.iter().flatten().all(|row| row.log_sum_exp.is_finite()));
        }
        let floor::Cost { flops, bytes } = floor::of(&network, tokens);
        println!(r#"{{"ms": {times:.2?}, "flops": {}, "bytes": {bytes}}}"#, prompts * flops);
    }
    Ok(())
}
