//! The CUDA device against the CPU device, at sizes that fit no tile.
//!
//! On a GPU: `cargo test -p plumbline-kernels -- --ignored gpu_`.

mod blocks;
mod tower;
mod variations;

use std::sync::OnceLock;

use super::driver::{Address, Stream, call};
use super::*;
use crate::random::{Format, NetworkSpec, SMALL};
use crate::{Batch, Cpu, Dtype, Features, Images, MAX_TOP, Mrope, Scores};

/// Around the edges of tiles of 16, 64 and 128.
const LENGTHS: &[usize] = &[1, 2, 17, 63, 64, 65, 127, 129, 128, 391, 700];

/// Fills activations with NaN before each batch, so that reading what nothing wrote shows.
pub fn poison(stream: &Stream, start: Address, bytes: usize) {
    // SAFETY: it touches only GPU memory.
    unsafe { call!(cuMemsetD8Async(start, 0xff, bytes, stream.raw())).unwrap() };
}

/// The ways in which the same network can run.
#[derive(Clone, Copy, Debug)]
enum RunMode {
    Resident,
    /// As on a GPU that has none of Hopper's instructions.
    Portable,
    /// In small chunks, with little of the residual stream on the GPU.
    Spilled,
    /// In small chunks, through stream buffers of this many tenths of a stage, with this much pinned.
    Streamed {
        tenths: usize,
        pinned: usize,
    },
}

fn load(network: &Network, precision: Precision, mode: RunMode, tokens: usize) -> Engine {
    let pinned = if let RunMode::Streamed { pinned, .. } = mode { pinned } else { 1 << 20 };
    let options = CudaOptions { pinned_memory: pinned as u64, ..CudaOptions::default() };
    let mut cuda = Cuda::open(options).unwrap();
    if matches!(mode, RunMode::Portable) {
        cuda.target = Target::Portable;
    }
    let arithmetic = cuda.arithmetic(precision);
    let mut plan = match mode {
        RunMode::Resident | RunMode::Portable => {
            MemoryPlan::new(&Network { context: 1, ..network.clone() }, arithmetic, 1 << 30)
        }
        RunMode::Spilled | RunMode::Streamed { .. } => MemoryPlan::streamed(network, arithmetic, 0),
    }
    .unwrap();
    let footprint = plan.footprint;
    if let RunMode::Streamed { tenths, .. } = mode {
        plan.buffers = plan.buffers.map(|it| (it * tenths / 10).next_multiple_of(blob::ALIGNMENT));
        plan.activations = footprint.bytes(tokens, tokens, 300) + 2048 * footprint.hidden.per_row;
        plan.resident = 1;
    } else if let RunMode::Spilled = mode {
        plan.activations =
            footprint.bytes(tokens, plan::MIN_WINDOW, plan::MIN_ROWS) + 8 * footprint.carried;
    }
    // Making a context takes longer than most tests, so one stays.
    static CONTEXT: OnceLock<Arc<Context>> = OnceLock::new();
    let context = CONTEXT.get_or_init(|| Context::new(&cuda.gpu).unwrap()).clone();
    context.bind().unwrap();
    let ops = Ops::new(&cuda, &context, precision, plan.program.kernels.clone()).unwrap();
    Engine::new(context, ops, network.clone(), plan, pinned).unwrap()
}

fn arithmetic(exact: bool) -> Arithmetic {
    Arithmetic { exact, target: Target::Native(90) }
}

fn cpu() -> &'static Cpu {
    static CPU: OnceLock<Cpu> = OnceLock::new();
    CPU.get_or_init(|| Cpu::new(std::thread::available_parallelism().unwrap()).unwrap())
}

fn on_cpu(network: &Network, batch: &Batch) -> Vec<Vec<Scores>> {
    cpu().load(network.clone(), Precision::Exact).unwrap().score(batch).unwrap()
}

/// The largest difference in any figure. NaN counts as larger than all.
fn difference(actual: &[Vec<Scores>], expected: &[Vec<Scores>]) -> f32 {
    assert!(actual.iter().map(Vec::len).eq(expected.iter().map(Vec::len)));
    let mut differences = Vec::new();
    for (actual, expected) in actual.iter().flatten().zip(expected.iter().flatten()) {
        assert_eq!(
            (actual.top.len(), actual.chosen.len()),
            (expected.top.len(), expected.chosen.len())
        );
        differences.push(actual.log_sum_exp - expected.log_sum_exp);
        differences.push(actual.tempered_log_sum_exp - expected.tempered_log_sum_exp);
        differences.extend(actual.chosen.iter().zip(&expected.chosen).map(|(a, b)| a - b));
        for (&(id, logit), &(_, at_same_rank)) in actual.top.iter().zip(&expected.top) {
            // Near ties may swap, and one at the end of the list may drop out of it.
            let same_id = expected.top.iter().find(|token| token.0 == id).or(expected.top.last());
            differences.extend([logit - at_same_rank, logit - same_id.unwrap().1]);
        }
    }
    differences.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap()
}

/// Logits here have a deviation near 1.3, and a wrong index moves some by about that much. `fast`
/// rounds to 8 bits a dozen times over, and `exact` to 16.
fn check(spec: NetworkSpec, batch: &Batch, ways: &[RunMode]) {
    let network = spec.network();
    let expected = on_cpu(&network, batch);
    for (precision, tolerance) in [(Precision::Exact, 5e-4), (Precision::Fast, 0.2)] {
        for &mode in ways {
            let model = load(&network, precision, mode, batch.tokens());
            let actual = model.score(batch).unwrap();
            let difference = difference(&actual, &expected);
            println!(
                "{difference:.1e} {precision:?} {mode:?} {} {} {:?}",
                spec.blocks, spec.head_dim, spec.window
            );
            assert!(
                difference < tolerance,
                "off by {difference}: {precision:?}, {mode:?}, {spec:?}"
            );
            assert!(
                model.score(batch).unwrap() == actual,
                "a second run differs: {mode:?}, {spec:?}"
            );
        }
    }
}

const SLICED: RunMode = RunMode::Streamed { tenths: 15, pinned: 1 << 20 };

#[test]
#[ignore = "needs a GPU"]
fn gpu_quantized_weights_match_the_cpu() {
    for (matrices, intermediate, tied) in [
        (Format::Fp8, 331, false),
        (Format::Fp8, 1096, true),
        (Format::Nvfp4, 330, false),
        (Format::Mxfp4, 352, true),
        (Format::Transposed, 331, false),
        (Format::TransposedFp8, 328, false),
        (Format::Int4, 330, false),
        (Format::Int8, 328, false),
        (Format::Gptq, 328, false),
        (Format::Awq, 328, false),
    ] {
        let spec = NetworkSpec {
            blocks: "edam",
            matrices: Some(matrices),
            intermediate,
            tied,
            top_k: 13,
            ..SMALL
        };
        check(spec, &spec.batch(LENGTHS, 5, 10), &[RunMode::Resident, SLICED]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_prompts_with_images_match_the_cpu() {
    let spec = NetworkSpec { blocks: "amaedm", experts: 3, ..SMALL };
    let mut batch = spec.batch(LENGTHS, 3, 3);
    let mut random = fastrand::Rng::with_seed(3);
    for sequence in batch.sequences.iter_mut().step_by(2) {
        let length = sequence.tokens.len();
        let tokens: Vec<_> =
            (0..length).filter(|index| index % 400 < 330 && index % 391 != 5).collect();
        let mut rows =
            || (0..tokens.len() * spec.hidden).map(|_| 2.0 * random.f32() - 1.0).collect();
        let features = Features { embeddings: rows(), deepstack: vec![rows(), rows()] };
        let positions = (0..length).map(|index| [index / 50, index / 7, index % 7]).collect();
        let axes = (0..spec.rotary_pairs).map(|pair| pair % 3).collect();
        sequence.images = Some(Images {
            tokens,
            features,
            mrope: (length != 64).then_some(Mrope { positions, axes }),
        });
    }
    check(spec, &batch, &[RunMode::Resident, SLICED, RunMode::Spilled]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_long_prompt_matches_the_cpu() {
    let spec =
        NetworkSpec { blocks: "edam", top_k: 13, intermediate: 40, heads: 2, kv_heads: 1, ..SMALL };
    check(spec, &spec.batch(&[32_768], 331, 5), &[RunMode::Resident, RunMode::Portable]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_checkpoints_of_every_format_match_the_cpu() {
    for (dtype, tied) in [(Dtype::Bf16, true), (Dtype::F16, false), (Dtype::F32, true)] {
        let spec = NetworkSpec { dtype, tied, biases: true, ..SMALL };
        check(spec, &spec.batch(LENGTHS, 5, 10), &[RunMode::Resident, SLICED]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_streaming_changes_no_bit_whatever_the_lanes_and_pinning() {
    let spec = NetworkSpec {
        blocks: "amamdeaeammadm",
        experts: 4,
        top_k: 4,
        shared_expert: true,
        hidden: 520,
        intermediate: 1500,
        vocab: 9001,
        ..SMALL
    };
    let (network, batch) = (spec.network(), spec.batch(LENGTHS, 300, 10));
    let run = |tenths, pinned| {
        load(&network, Precision::Exact, RunMode::Streamed { tenths, pinned }, batch.tokens())
            .score(&batch)
            .unwrap()
    };
    let first = run(10, 1 << 20);
    assert!(difference(&first, &on_cpu(&network, &batch)) < 1e-3);
    for (tenths, pinned) in [(10, 1 << 30), (14, 140 << 20), (20, 1 << 30), (20, 3 << 20)] {
        assert!(run(tenths, pinned) == first, "{tenths} tenths, {pinned} bytes pinned");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_refuses_what_does_not_fit_and_goes_on() {
    let network = SMALL.network();
    let cuda = Cuda::open(CudaOptions { gpu_memory: 64 << 20, ..CudaOptions::default() }).unwrap();
    let refusal = cuda.load(network.clone(), Precision::Fast).err().unwrap().to_string();
    assert!(refusal.contains("gpu_memory is 64 MiB, but this model needs at least"), "{refusal}");

    let model = load(&network, Precision::Exact, RunMode::Spilled, 900);
    let most = model.max_batch_tokens();
    assert!(matches!(model.score(&SMALL.batch(&[most + 1], 1, 1)), Err(Error::Invalid(_))));
    let mut greedy = SMALL.batch(&[9], 9, 1);
    greedy.sequences[0].readouts[0].chosen = vec![0; 1 << 22];
    assert!(matches!(model.score(&greedy), Err(Error::Invalid(_))));
    for lengths in [vec![most], vec![1; most]] {
        let full = SMALL.batch(&lengths, 1, MAX_TOP);
        assert!(difference(&model.score(&full).unwrap(), &on_cpu(&network, &full)) < 1e-3);
    }
}

/// The compiler also checks each kernel's parameters against their Rust twin, field by field.
#[test]
#[ignore = "needs NVRTC, though no GPU"]
fn gpu_kernels_compile_with_their_parameters_for_every_architecture() {
    let nvrtc = Nvrtc::open(13).unwrap();
    let architectures =
        std::env::var("PLUMBLINE_ARCHITECTURES").unwrap_or("80 86 89 90 100 110 120".into());
    for architecture in architectures.split(' ') {
        for exact in [false, true] {
            let arithmetic =
                Arithmetic { exact, target: nvrtc.target_for(architecture.parse().unwrap()) };
            let mut kernels = super::tower::lay_out(&SMALL.tower(3, 1), arithmetic).unwrap().1;
            Ops::add_kernels(&mut kernels);
            nvrtc.compile_all(arithmetic, &kernels).unwrap();
            for (_, network) in SMALL.every_variation().chain(variations::published_widths()) {
                let program = super::blocks::lay_out(&network, arithmetic, usize::MAX).unwrap();
                nvrtc.compile_all(arithmetic, &program.kernels).unwrap();
            }
        }
    }
}

#[test]
#[ignore = "needs NVRTC, though no GPU"]
fn gpu_parameters_that_differ_from_their_twin_do_not_compile() {
    macro_rules! compile {
        ($($field:ident: $type:ty,)*) => {{
            mirror::mirrored! { struct WriteStreams for "write_streams" { $($field: $type,)* } }
            let mut kernels = kernel::Kernels::default();
            kernels.on_rows::<WriteStreams>(kernel::Source::Streams.with(&[("STREAMS", 2)]));
            Nvrtc::open(13).unwrap().compile_all(arithmetic(false), &kernels)
        }};
    }
    compile!(streams: Address, branch: Address, mixing: Address, width: u32,).unwrap();
    for refusal in [
        compile!(branch: Address, streams: Address, mixing: Address, width: u32,),
        compile!(streams: Address, branch: Address, mixing: Address, width: f32,),
        compile!(streams: Address, branch: Address, mixing: Address,),
    ] {
        assert!(refusal.unwrap_err().to_string().contains("Rust and CUDA differ"));
    }
}

#[test]
fn a_plan_stays_within_its_room_and_gives_prompts_theirs_first() {
    let network =
        NetworkSpec { blocks: "amamamamamam", hidden: 520, intermediate: 1500, ..SMALL }.network();
    let plan = |room| MemoryPlan::new(&network, arithmetic(true), room).unwrap();
    let mut last_tokens = plan::MIN_ROWS;
    for room in (plan(0).bytes()..900 << 20).step_by(3_234_567) {
        let (plan, footprint) = (plan(room), plan(room).footprint);
        assert!(plan.bytes() <= room);
        assert!(plan.max_tokens() >= last_tokens.min(131_072));
        assert!(plan.resident == 0 || plan.max_tokens() >= 131_072);
        last_tokens = plan.max_tokens();
        for tokens in [1, 1000, last_tokens / 2, last_tokens].map(|it| it.min(last_tokens)) {
            let sizes = footprint.sizes(plan.activations, tokens, 0).unwrap();
            assert!(footprint.bytes(tokens, sizes.window, plan::MIN_ROWS) <= plan.activations);
            assert!(sizes.chunk >= plan::MIN_ROWS && sizes.window >= sizes.chunk.min(tokens));
        }
    }
    assert_eq!(plan(900 << 20).streamed_bytes(), 0);
}

#[test]
fn widths_that_the_kernels_lack_are_refused_by_name() {
    for (spec, name) in [
        (NetworkSpec { hidden: 100, ..SMALL }, "hidden_size 100"),
        (NetworkSpec { head_dim: 132, ..SMALL }, "head_dim 132"),
        (NetworkSpec { head_dim: 520, ..SMALL }, "head_dim 520"),
        (NetworkSpec { blocks: "d", value_dim: 20, ..SMALL }, "linear_value_head_dim 20"),
        (NetworkSpec { blocks: "e", experts: 40, top_k: 33, ..SMALL }, "num_experts_per_tok 33"),
    ] {
        let refusal = super::blocks::lay_out(&spec.network(), arithmetic(false), 0).err().unwrap();
        assert!(matches!(&refusal, Error::Unsupported(text) if text.contains(name)), "{refusal}");
    }
}
