//! Networks of no block, or of one, which single out the kernels.

use super::*;

#[test]
#[ignore = "needs a GPU"]
fn gpu_head_matches_the_cpu() {
    for (vocab, hidden, top, stride) in
        [(5, 8, 9, 1), (1003, 1032, 0, 1), (20_011, 72, MAX_TOP, 97), (151_936, 16, 20, 400)]
    {
        let spec = NetworkSpec { blocks: "", vocab, hidden, ..SMALL };
        check(spec, &spec.batch(LENGTHS, stride, top), &[RunMode::Resident, SLICED]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_head_ranks_rising_logits_and_ties_and_reports_nan() {
    let spec = NetworkSpec { blocks: "", vocab: 9001, hidden: 8, ..SMALL };
    let batch = spec.batch(&[9], 1, 100);
    let with_head = |weight: fn(usize) -> f32| {
        let row = |id| [weight(id), 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0];
        let values: Vec<f32> = (0..9001).flat_map(row).collect();
        Network {
            lm_head: crate::Tensor::from_f32(&values, Dtype::Bf16, &[9001, 8]).unwrap(),
            ..spec.network()
        }
    };
    let ids = |scores: Vec<Vec<Scores>>| -> Vec<u32> {
        scores[0].iter().flat_map(|row| &row.top).map(|token| token.0).collect()
    };
    for mode in [RunMode::Resident, SLICED] {
        let steps = with_head(|id| (id / 40) as f32);
        assert_eq!(
            ids(load(&steps, Precision::Exact, mode, 9).score(&batch).unwrap()),
            ids(on_cpu(&steps, &batch))
        );
        let spoilt = with_head(|id| if id == 4321 { f32::NAN } else { 1.0 });
        let scores = load(&spoilt, Precision::Fast, mode, 9).score(&batch).unwrap();
        assert!(scores[0].iter().all(|row| row.log_sum_exp.is_nan()));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_mlp_matches_the_cpu() {
    for (hidden, intermediate, biases) in [(8, 3, false), (136, 331, true), (1160, 2059, false)] {
        let spec = NetworkSpec { blocks: "m", hidden, intermediate, biases, ..SMALL };
        check(spec, &spec.batch(LENGTHS, 1, 3), &[RunMode::Resident]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_mlp_matches_the_cpu_at_every_tile_size() {
    let spec = NetworkSpec { blocks: "m", hidden: 328, intermediate: 8500, ..SMALL };
    let network = spec.network();
    let model = load(&network, Precision::Fast, RunMode::Resident, 0);
    for tokens in (191..330).step_by(13).chain([1178, 2500]) {
        let batch = spec.batch(&[tokens], 1, 3);
        let difference = difference(&model.score(&batch).unwrap(), &on_cpu(&network, &batch));
        assert!(difference < 0.1, "off by {difference} at {tokens} tokens");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_attention_matches_the_cpu_at_every_head_width() {
    for (head_dim, rotary_pairs, heads, kv_heads) in [
        (8, 4, 1, 1),
        (24, 12, 9, 3),
        (64, 16, 7, 1),
        (80, 40, 5, 5),
        (128, 64, 14, 2),
        (192, 32, 4, 2),
        (256, 37, 2, 1),
        (512, 256, 4, 1),
    ] {
        let (biases, head_norms) = (heads % 2 == 1, kv_heads < 5);
        let spec = NetworkSpec {
            blocks: "a",
            head_dim,
            rotary_pairs,
            heads,
            kv_heads,
            biases,
            head_norms,
            gated: matches!(head_dim, 24 | 256),
            norm_after_rope: matches!(head_dim, 24 | 128),
            ..SMALL
        };
        check(spec, &spec.batch(LENGTHS, 1, 3), &[RunMode::Resident, RunMode::Portable]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_attention_matches_the_cpu_under_a_sliding_window() {
    for window in [1, 37, 128, 300] {
        let spec = NetworkSpec { blocks: "a", window: Some(window), ..SMALL };
        check(spec, &spec.batch(LENGTHS, 1, 3), &[RunMode::Portable, SLICED]);
    }
}

/// Experts come first in these, so that both precisions route on the same values as the CPU.
#[test]
#[ignore = "needs a GPU"]
fn gpu_experts_match_the_cpu() {
    let moe = NetworkSpec { blocks: "e", intermediate: 77, ..SMALL };
    for spec in [
        NetworkSpec { experts: 1, top_k: 1, hidden: 8, intermediate: 3, ..moe },
        NetworkSpec { biases: true, shared_expert: true, gated: true, ..moe },
        NetworkSpec { experts: 130, top_k: 8, hidden: 72, shared_expert: true, ..moe },
        NetworkSpec {
            experts: 5,
            top_k: 2,
            hidden: 1032,
            intermediate: 200,
            matrices: Some(Format::Plain(Dtype::F16)),
            ..moe
        },
    ] {
        check(spec, &spec.batch(LENGTHS, 1, 3), &[RunMode::Resident, RunMode::Portable, SLICED]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_delta_rule_matches_the_cpu() {
    for (head_dim, value_dim, heads, kv_heads, taps) in
        [(8, 8, 1, 1, 1), (24, 40, 9, 3, 3), (128, 128, 6, 2, 4), (256, 72, 2, 2, 8)]
    {
        let spec = NetworkSpec {
            blocks: "d",
            head_dim,
            value_dim,
            heads,
            kv_heads,
            taps,
            rotary_pairs: 4,
            ..SMALL
        };
        check(spec, &spec.batch(LENGTHS, 1, 3), &[RunMode::Resident, SLICED]);
    }
}

/// In a loop a step's keys are nearly equal, which is the hardest case for its triangular system.
#[test]
#[ignore = "needs a GPU"]
fn gpu_delta_rule_matches_the_cpu_on_looping_text() {
    let spec = NetworkSpec { blocks: "d", head_dim: 128, value_dim: 128, ..SMALL };
    let mut batch = spec.batch(&[2000, 700, 700], 1, 3);
    for (sequence, period) in batch.sequences.iter_mut().zip([1, 2, 7]) {
        let tokens = &mut sequence.tokens;
        (period..tokens.len()).for_each(|index| tokens[index] = tokens[index - period]);
    }
    check(spec, &batch, &[RunMode::Resident]);
}
