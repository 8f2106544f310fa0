//! All that a network's description can say, in every way of running it.

use std::ops::ControlFlow;

use super::*;
use crate::{HeadStep, Operation, Rounding, Routes, Sequence};

/// The variations that have kernels of their own for the widths at which they are published.
pub fn published_widths() -> impl Iterator<Item = (&'static str, Network)> {
    let one = |spec: NetworkSpec, name| spec.every_variation().find(|it| it.0 == name).unwrap();
    let mut sparse = one(NetworkSpec { heads: 66, ..SMALL }, "a shared indexer");
    let wide = |width| crate::Tensor::filled(0.7, &[width]).unwrap();
    for layer in &mut sparse.1.layers {
        let Operation::LatentAttention(it) = &mut layer.blocks[0].branch.operation else {
            unreachable!()
        };
        let weights =
            |vocab, hidden| NetworkSpec { blocks: "", vocab, hidden, ..SMALL }.network().lm_head;
        (it.latent.dim, it.latent.proj) = (512, weights(512, SMALL.hidden).into());
        it.latent.steps = vec![HeadStep::Norm(crate::RmsNorm { weight: wide(512), eps: 1e-6 })];
        it.kv_b_proj = weights(it.kv_b_proj.outputs(), 512).into();
    }
    [
        sparse,
        one(NetworkSpec { heads: 34, head_dim: 512, ..SMALL }, "summaries"),
        one(NetworkSpec { heads: 32, ..SMALL }, "chosen blocks"),
        one(NetworkSpec { heads: 16, value_dim: 64, ..SMALL }, "Mamba2"),
        one(NetworkSpec { head_dim: 224, value_dim: 256, ..SMALL }, "latent attention"),
        one(NetworkSpec { head_dim: 64, ..SMALL }, "sinks and scales"),
        one(NetworkSpec { head_dim: 512, ..SMALL }, "shared keys"),
    ]
    .into_iter()
}

/// Rounding tips a few of an indexer's choices, and of a router's that doesn't come first. With so few
/// keys and experts, each changes its row by as much as a fault would, but a fault changes many rows.
fn check_all(
    networks: impl Iterator<Item = (&'static str, Network)>,
    batch: &Batch,
    modes: &[RunMode],
) {
    let check = |name: &str, network: Network| {
        let (expected, mut faults) = (on_cpu(&network, batch).concat(), Vec::new());
        let tips = ["indexer", "chosen", "streams", "delta"].iter().any(|part| name.contains(part));
        for (precision, tolerance, tipped) in
            [(Precision::Exact, 5e-4, 0.01), (Precision::Fast, 0.2, 0.5)]
        {
            for &mode in modes {
                let model = load(&network, precision, mode, batch.tokens());
                let actual = model.score(batch).unwrap();
                let rows = actual.concat().into_iter().zip(expected.clone());
                let mut errors: Vec<_> =
                    rows.map(|(a, b)| difference(&[vec![a]], &[vec![b]])).collect();
                errors.sort_by(f32::total_cmp);
                let last = errors.len() - 1;
                let error =
                    errors[last - if tips { (tipped * last as f32).ceil() as usize } else { 0 }];
                println!("{error:.1e} {:.1e} {precision:?} {mode:?} {name}", errors[last]);
                if error >= tolerance
                    || errors[last].is_nan()
                    || model.score(batch).unwrap() != actual
                {
                    faults.push(format!(
                        "{name} is off by {error} or varies: {precision:?}, {mode:?}"
                    ));
                }
            }
        }
        faults
    };
    let faults: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            networks.map(|(name, it)| scope.spawn(move || check(name, it))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(faults.is_empty(), "{faults:#?}");
}

const EVERY_MODE: &[RunMode] = &[RunMode::Resident, RunMode::Portable, SLICED, RunMode::Spilled];

#[test]
#[ignore = "needs a GPU"]
fn gpu_every_variation_matches_the_cpu() {
    check_all(SMALL.every_variation(), &SMALL.batch(LENGTHS, 1, 3), EVERY_MODE);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_every_variation_matches_the_cpu_when_quantized() {
    let spec = NetworkSpec { matrices: Some(Format::Mxfp4), biases: true, ..SMALL };
    check_all(
        spec.every_variation(),
        &spec.batch(&[3, 600, 70], 1, 3),
        &[RunMode::Resident, RunMode::Spilled],
    );
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_variations_match_the_cpu_at_published_widths() {
    check_all(published_widths(), &SMALL.batch(&[3, 600, 70], 1, 3), EVERY_MODE);
}

/// An indexer's lists are found in several rounds only among thousands of keys.
#[test]
#[ignore = "needs a GPU"]
fn gpu_indexers_match_the_cpu_on_a_long_prompt() {
    let networks =
        SMALL.every_variation().filter(|it| it.0.contains("indexer") || it.0.contains("chosen"));
    check_all(networks, &SMALL.batch(&[9000], 7, 3), &[RunMode::Resident, RunMode::Spilled]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_prompts_that_share_prefixes_score_as_they_do_alone() {
    let mut batch = SMALL.batch(&[900, 700, 703, 450, 450, 200, 90, 41, 30], 1, 3);
    for (to, from, shared) in
        [(1, 0, 601), (2, 1, 700), (3, 0, 77), (4, 3, 450), (5, 0, 77), (7, 0, 40), (8, 0, 30)]
    {
        let prefix = batch.sequences[from].tokens[..shared].to_vec();
        batch.sequences[to].tokens[..shared].copy_from_slice(&prefix);
    }
    let prompts: Vec<_> =
        batch.sequences.iter().map(|Sequence { tokens, .. }| &tokens[..]).collect();
    let model = load(&SMALL.network(), Precision::Fast, RunMode::Resident, 0);
    assert_eq!(
        model.tokens_to_compute(&prompts),
        Some(batch.tokens() - 601 - 700 - 77 - 450 - 77 - 40)
    );
    check_all(SMALL.every_variation(), &batch, &[RunMode::Resident, RunMode::Spilled]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_batch_that_is_no_longer_wanted_ends_and_leaves_the_next_whole() {
    let (network, batch) = (SMALL.network(), SMALL.batch(LENGTHS, 9, 3));
    let model = load(&network, Precision::Exact, RunMode::Spilled, batch.tokens());
    let halfway =
        |done| if done < 0.5 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
    assert_eq!(model.score_with(&batch, &halfway), Err(Error::Cancelled));
    assert!(difference(&model.score(&batch).unwrap(), &on_cpu(&network, &batch)) < 5e-4);
}

/// Small enough for compute-sanitizer's slowest tools.
#[test]
#[ignore = "needs a GPU"]
fn gpu_every_kernel_in_brief() {
    let spec = NetworkSpec { heads: 2, kv_heads: 1, intermediate: 40, gated: true, ..SMALL };
    let quantized = NetworkSpec { blocks: "am", matrices: Some(Format::Fp8), biases: true, ..spec };
    let networks = || spec.every_variation().chain([("quantized", quantized.network())]);
    check_all(networks(), &spec.batch(&[3, 200], 9, 5), &[RunMode::Resident, RunMode::Portable]);
}

/// Rounding is chaotic, so two devices agree only in how far it moves the logits.
#[test]
#[ignore = "needs a GPU"]
fn gpu_rounding_moves_logits_as_far_as_on_the_cpu() {
    let plain = SMALL.batch(&[300, 700], 1, 1);
    for (name, network) in SMALL.every_variation() {
        let exact = on_cpu(&network, &plain).concat();
        let moved = |scores: Vec<Vec<Scores>>| {
            let rows = scores.concat().into_iter().zip(&exact);
            let mut errors: Vec<_> = rows.map(|(a, b)| (a.top[0].1 - b.top[0].1).abs()).collect();
            errors.sort_by(f32::total_cmp);
            errors[errors.len() / 2]
        };
        let model = load(&network, Precision::Exact, SLICED, plain.tokens());
        for (inputs, cache) in [(0.177, 0.0), (0.0, 0.125)] {
            let batch = Batch { rounding: Rounding { inputs, cache }, ..plain.clone() };
            let (ours, cpu) =
                (moved(model.score(&batch).unwrap()), moved(on_cpu(&network, &batch)));
            assert!((ours - cpu).abs() < 0.25 * cpu + 1e-4, "{name}: {ours} and {cpu} at {inputs}");
        }
        assert!(moved(model.score(&plain).unwrap()) < 1e-4, "{name} is rounded for good");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_routes_and_rounding_in_brief() {
    let plain = SMALL.batch(&[40, 200], 1, 3);
    let names = ["a corrected router", "latent experts", "experts beside an MLP"];
    for (name, network) in SMALL.every_variation().filter(|it| names.contains(&it.0)) {
        let (mut batch, mut random) = (plain.clone(), fastrand::Rng::with_seed(4));
        let experts = (0..150 * 2 * 3).map(|_| random.u16(..14)).collect();
        batch.sequences[1].routes = Some(Routes { start: 30, layers: 2, top_k: 3, experts });
        let expected = on_cpu(&network, &batch);
        assert!(difference(&expected, &on_cpu(&network, &plain)) > 0.01, "{name} has no near tie");
        for mode in [RunMode::Resident, SLICED] {
            let model = load(&network, Precision::Exact, mode, batch.tokens());
            assert!(difference(&model.score(&batch).unwrap(), &expected) < 5e-4, "{name}");
        }
        batch.rounding = Rounding { inputs: 0.03, cache: 0.03 };
        let fast = load(&network, Precision::Fast, RunMode::Resident, batch.tokens());
        assert!(difference(&fast.score(&batch).unwrap(), &expected).is_finite());
    }
}
