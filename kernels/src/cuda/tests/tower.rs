//! Vision towers. A merger after each layer shows where an error begins.

use super::*;
use crate::{Encoder, Patches, VisionTower};

const QWEN: NetworkSpec =
    NetworkSpec { blocks: "vv", heads: 3, head_dim: 72, rotary_pairs: 36, biases: true, ..SMALL };
const SIGLIP: NetworkSpec = NetworkSpec { heads: 2, head_dim: 64, rotary_pairs: 0, ..QWEN };

fn encode(
    encoder: &dyn Encoder,
    tower: &VisionTower,
    [rows, columns]: [usize; 2],
) -> Result<Features> {
    let mut random = fastrand::Rng::with_seed(5);
    let values = (0..rows * columns * tower.patch_values()).map(|_| 2.0 * random.f32() - 1.0);
    encoder.encode(Patches { values: &values.collect::<Vec<_>>(), rows, columns })
}

/// Features have a deviation near 1, and a wrong index moves some by about that much.
fn agrees(actual: &Features, expected: &Features, precision: Precision, case: &str) -> bool {
    assert_eq!(actual.deepstack.len(), expected.deepstack.len());
    let stages = actual.deepstack.iter().zip(&expected.deepstack);
    let errors =
        stages.chain([(&actual.embeddings, &expected.embeddings)]).map(|(ours, theirs)| {
            assert_eq!(ours.len(), theirs.len());
            ours.iter().zip(theirs).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
        });
    let errors: Vec<_> = errors.collect();
    println!("{errors:.5?} {precision:?} {case}");
    errors.iter().all(|&error| error < if precision == Precision::Exact { 5e-4 } else { 0.2 })
}

fn on_cpu(tower: &VisionTower, grid: [usize; 2]) -> Features {
    let encoder = cpu().load_tower(tower.clone(), Precision::Exact).unwrap();
    encode(&*encoder, tower, grid).unwrap()
}

fn check(mode: RunMode, cases: &[(VisionTower, &[[usize; 2]])]) {
    let mut all_agree = true;
    for precision in [Precision::Exact, Precision::Fast] {
        let model = load(&SMALL.network(), precision, mode, 0);
        for (index, (tower, grids)) in cases.iter().enumerate() {
            let encoder = model.load_tower(tower.clone()).unwrap();
            for &grid in *grids {
                let actual = encode(&*encoder, tower, grid).unwrap();
                let case = format!("tower {index} on {grid:?}");
                all_agree &= agrees(&actual, &on_cpu(tower, grid), precision, &case);
            }
        }
    }
    assert!(all_agree);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tower_matches_the_cpu_at_every_image_size() {
    check(
        RunMode::Resident,
        &[
            (NetworkSpec { blocks: "", ..QWEN }.tower(27, 2), &[[2, 2], [34, 38]]),
            (QWEN.tower(96, 2), &[[2, 2], [8, 8], [2, 34], [34, 38], [514, 2], [128, 128]]),
            (SIGLIP.tower(588, 3), &[[3, 3], [27, 27], [39, 33]]),
        ],
    );
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tower_matches_the_cpu_at_every_width_and_format() {
    let published = NetworkSpec { blocks: "v", heads: 16, intermediate: 4304, ..QWEN };
    let narrow = NetworkSpec { heads: 1, head_dim: 8, hidden: 1032, biases: false, ..SIGLIP };
    check(
        RunMode::Resident,
        &[
            (published.tower(1536, 2), &[[18, 22]]),
            (NetworkSpec { dtype: Dtype::F16, ..narrow }.tower(3, 1), &[[1, 1], [5, 13]]),
            (NetworkSpec { matrices: Some(Format::Fp8), ..QWEN }.tower(96, 2), &[[10, 14]]),
        ],
    );
}

/// Small enough for compute-sanitizer's slowest tools.
#[test]
#[ignore = "needs a GPU"]
fn gpu_tower_in_brief() {
    check(RunMode::Portable, &[(QWEN.tower(27, 2), &[[6, 14]])]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tower_takes_turns_with_batches_and_refuses_what_does_not_fit() {
    let (tower, batch) = (QWEN.tower(27, 2), SMALL.batch(LENGTHS, 5, 3));
    for precision in [Precision::Exact, Precision::Fast] {
        let model = load(&SMALL.network(), precision, SLICED, batch.tokens());
        let scores = model.score(&batch).unwrap();
        let encoder = model.load_tower(tower.clone()).unwrap();
        let run = |rows| encode(&*encoder, &tower, [rows, 6]);

        let refused = (2..9000).step_by(2).find(|&rows| run(rows).is_err()).unwrap();
        assert!(matches!(run(refused), Err(Error::Unsupported(text)) if text.contains("budget")));
        let (largest, grid) = (run(refused - 2).unwrap(), [refused - 2, 6]);
        assert!(agrees(&largest, &on_cpu(&tower, grid), precision, &format!("{grid:?}")));
        assert!(model.score(&batch).unwrap() == scores);
        assert!(run(refused - 2).unwrap().embeddings == largest.embeddings);
    }
}

#[test]
fn a_tower_with_widths_that_the_kernels_lack_is_refused_by_name() {
    for (spec, name) in [
        (NetworkSpec { head_dim: 36, ..SIGLIP }, "head width 36"),
        (NetworkSpec { hidden: 100, ..SIGLIP }, "output width 100"),
    ] {
        let refusal =
            crate::cuda::tower::lay_out(&spec.tower(3, 1), arithmetic(true)).err().unwrap();
        assert!(matches!(&refusal, Error::Unsupported(text) if text.contains(name)), "{refusal}");
    }
}
