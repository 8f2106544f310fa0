//! Feeds the detector scores drawn from those that `bench/verdicts.py` measured on real servers.
//!
//!     cargo bench -p plumbline-verdict --bench detector -- RESULTS

use std::error::Error;
use std::path::Path;

use fastrand::Rng;
use plumbline_verdict::Detector;
use serde_json::Value;

const HEALTHY_DRAWS: u64 = 1_000_000_000;
const RUNS: usize = 2001;
/// A run that gets this far counts as never convicting.
const LONGEST_RUN: usize = 100_000;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let folder = folder.ok_or("name the folder that bench/verdicts.py wrote")?;
    let scores = |case: &str, traffic: &str| -> Result<Vec<f64>, Box<dyn Error>> {
        let result: Value = serde_json::from_slice(&std::fs::read(
            Path::new(&folder).join(format!("{case}.json")),
        )?)?;
        Ok(serde_json::from_value(result["live"][traffic]["scores"].clone())?)
    };
    let healthy = [scores("healthy-vllm", "mixed")?, scores("healthy-llamacpp", "mixed")?].concat();
    let mut random = Rng::with_seed(0);
    let mut mix = |share: f64, other: &[f64]| {
        let pool = if random.f64() < share { other } else { &healthy };
        pool[random.usize(..pool.len())]
    };

    let mut detector = Detector::default();
    let false_alarms = (0..HEALTHY_DRAWS).filter(|_| detector.observe(mix(0.01, &[1.0]))).count();
    println!(
        "{} healthy scores, mean {:.4}; with 1% replaced by 1: {:.2} false convictions in a million",
        healthy.len(),
        healthy.iter().sum::<f64>() / healthy.len() as f64,
        false_alarms as f64 * 1e6 / HEALTHY_DRAWS as f64,
    );

    println!("samples to a conviction: median (95th percentile)");
    for case in ["int4", "rope", "window", "penalty"] {
        for traffic in ["greedy", "sampled"] {
            let faulty = scores(case, traffic)?;
            let [always, sometimes] = [1.0, 0.1].map(|share| {
                let run = |_| {
                    let mut detector = Detector::default();
                    (1..LONGEST_RUN)
                        .find(|_| detector.observe(mix(share, &faulty)))
                        .unwrap_or(LONGEST_RUN)
                };
                let mut lengths: Vec<usize> = (0..RUNS).map(run).collect();
                lengths.sort_unstable();
                format!("{} ({})", lengths[RUNS / 2], lengths[RUNS * 95 / 100])
            });
            println!(
                "{case:8} {traffic:8} always faulty: {always:10} one request in ten: {sometimes}"
            );
        }
    }
    Ok(())
}
