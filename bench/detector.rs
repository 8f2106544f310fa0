//! Feeds the detector samples drawn from those that `bench/verdicts.py` measured on real servers.
//!
//!     cargo bench -p plumbline-verdict --bench detector -- RESULTS

use std::error::Error;
use std::path::Path;

use fastrand::Rng;
use plumbline_verdict::{Detector, Observation};
use serde_json::Value;

const HEALTHY_DRAWS: u64 = 100_000_000;
const RUNS: usize = 501;
/// A run that gets this far counts as never convicting.
const LONGEST_RUN: usize = 20_000;

/// Empty if the case was not run.
fn measured(folder: &Path, case: &str, traffic: &str) -> Result<Vec<Observation>, Box<dyn Error>> {
    let file = folder.join(format!("{case}.json"));
    if !file.exists() {
        return Ok(Vec::new());
    }
    let result: Value = serde_json::from_slice(&std::fs::read(file)?)?;
    let pairs: Option<Vec<[f64; 2]>> =
        serde_json::from_value(result["live"][traffic]["samples"].clone())?;
    Ok(pairs.into_iter().flatten().map(|[score, mild]| Observation { score, mild }).collect())
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let folder =
        &std::path::PathBuf::from(folder.ok_or("name the folder that bench/verdicts.py wrote")?);
    let mut random = Rng::with_seed(0);

    println!("healthy: samples, mean score, mean payoff, false convictions in a million");
    for case in ["healthy-vllm", "healthy-llamacpp", "healthy-granite"] {
        for traffic in ["mixed", "declared"] {
            let samples = measured(folder, case, traffic)?;
            if samples.is_empty() {
                continue;
            }
            let mean = |of: fn(&Observation) -> f64| {
                samples.iter().map(of).sum::<f64>() / samples.len() as f64
            };
            let mut detector = Detector::default();
            let alarms = (0..HEALTHY_DRAWS)
                .filter(|_| detector.observe(samples[random.usize(..samples.len())]));
            let rate = alarms.count() as f64 * 1e6 / HEALTHY_DRAWS as f64;
            let (count, score, payoff) =
                (samples.len(), mean(|it| it.score), mean(Observation::payoff));
            println!("{case:17} {traffic:9} {count:4} {score:.4} {payoff:.2} {rate:.2}");
        }
    }

    let healthy = measured(folder, "healthy-vllm", "mixed")?;
    println!(
        "median samples to a conviction, with the fault in every request, one of 10 and one of 20"
    );
    for case in ["int4", "rope", "rope-mild", "window", "penalty"] {
        for traffic in ["greedy", "sampled", "declared"] {
            let faulty = measured(folder, case, traffic)?;
            if faulty.is_empty() || healthy.is_empty() {
                continue;
            }
            let medians = [1.0, 0.1, 0.05].map(|share| {
                let run = |_| {
                    let mut detector = Detector::default();
                    let convicts = |_: &usize| {
                        let pool = if random.f64() < share { &faulty } else { &healthy };
                        detector.observe(pool[random.usize(..pool.len())])
                    };
                    (1..LONGEST_RUN).find(convicts).unwrap_or(LONGEST_RUN)
                };
                let mut lengths: Vec<usize> = (0..RUNS).map(run).collect();
                lengths.sort_unstable();
                lengths[RUNS / 2]
            });
            println!("{case:10} {traffic:8} {medians:?}");
        }
    }
    Ok(())
}
