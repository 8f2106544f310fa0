//! Each instruction set against plain fp64 loops, at sizes that fit no tile.

use fastrand::Rng;

use super::matrix::Matrix;
use super::*;
use crate::random::SMALL;
use crate::{
    Activation, Attention, Block, Dtype, HeadStep, Heads, Linear, Mlp, Operation, Readout, RmsNorm,
    Rope, Tensor,
};

const VOCAB: usize = 131;
const HIDDEN: usize = 44;
const HEAD_DIM: usize = 22;

fn random(rng: &mut Rng, dtype: Dtype, shape: &[usize]) -> Tensor {
    let scale = if let [_, inputs] = shape { 4.0 / (*inputs as f32).sqrt() } else { 3.0 };
    let values: Vec<_> = (0..shape.iter().product()).map(|_| (rng.f32() - 0.5) * scale).collect();
    Tensor::from_f32(&values, dtype, shape).unwrap()
}

fn linear(rng: &mut Rng, dtype: Dtype, outputs: usize, inputs: usize) -> Linear {
    let weight = random(rng, dtype, &[outputs, inputs]);
    Linear { weight, bias: Some(random(rng, dtype, &[outputs])) }
}

fn network() -> Network {
    let rng = &mut Rng::with_seed(1);
    let norm =
        |rng: &mut Rng, width| RmsNorm { weight: random(rng, Dtype::F32, &[width]), eps: 1e-5 };
    let rope = Rope { attention_factor: 1.1, ..Rope::new((0..9).map(|i| 0.5f32.powi(i))) };
    let mut layers = Vec::new();
    for (dtype, sliding_window) in [(Dtype::Bf16, None), (Dtype::F16, Some(53))] {
        let [q, k, mut v] = [6, 2, 2].map(|count| Heads {
            proj: linear(rng, dtype, count * HEAD_DIM, HIDDEN),
            dim: HEAD_DIM,
            steps: vec![HeadStep::Norm(norm(rng, HEAD_DIM)), HeadStep::Rope(rope.clone())],
        });
        v.steps.clear();
        let o_proj = linear(rng, dtype, HIDDEN, 6 * HEAD_DIM);
        let attention =
            Attention { scale: 0.6, sliding_window, ..Attention::new([q, k, v], o_proj) };
        let linears = [[75, HIDDEN], [75, HIDDEN], [HIDDEN, 75]]
            .map(|[to, from]| linear(rng, dtype, to, from));
        let operations = [
            Operation::Attention(attention),
            Operation::Mlp(Mlp::gated(linears, Activation::SILU)),
        ];
        layers.push(operations.map(|operation| Block::new(norm(rng, HIDDEN), operation)).into());
    }
    let [embed_tokens, lm_head] =
        [Dtype::Bf16, Dtype::F32].map(|it| random(rng, it, &[VOCAB, HIDDEN]));
    Network::new(embed_tokens, layers, norm(rng, HIDDEN), lm_head)
}

fn tokens(count: usize) -> Vec<u32> {
    let mut rng = Rng::with_seed(count as u64);
    (0..count).map(|_| rng.u32(..VOCAB as u32)).collect()
}

fn models() -> impl Iterator<Item = Box<dyn Model>> {
    let load = |isa| Cpu::with_isa(3, isa).unwrap().load(network(), Precision::Exact).unwrap();
    Isa::available().map(load)
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f64]) {
    assert_eq!(actual.len(), expected.len());
    for (&actual, expected) in actual.iter().zip(expected) {
        assert!((f64::from(actual) - expected).abs() < 1e-4, "{actual} is not {expected}");
    }
}

/// The network as its documentation reads, a token at a time.
mod plain {
    use super::*;

    pub fn wide(tensor: &Tensor) -> Vec<f64> {
        tensor.to_f32().into_iter().map(f64::from).collect()
    }

    fn dot(a: &[f64], b: &[f64]) -> f64 {
        a.iter().zip(b).map(|(a, b)| a * b).sum()
    }

    pub fn linear(x: &[f64], layer: &Linear) -> Vec<f64> {
        let mut y: Vec<_> = wide(&layer.weight).chunks(x.len()).map(|row| dot(row, x)).collect();
        y.iter_mut().zip(layer.bias.iter().flat_map(wide)).for_each(|(y, bias)| *y += bias);
        y
    }

    fn norm(x: &[f64], norm: &RmsNorm) -> Vec<f64> {
        let rms = (dot(x, x) / x.len() as f64 + f64::from(norm.eps)).sqrt();
        x.iter().zip(wide(&norm.weight)).map(|(x, weight)| x / rms * weight).collect()
    }

    fn attention(xs: &[Vec<f64>], block: &Attention) -> Vec<Vec<f64>> {
        let heads = |x: &[f64], position: usize, heads: &Heads| {
            let [HeadStep::Norm(head_norm), HeadStep::Rope(rope)] = &heads.steps[..] else {
                unreachable!()
            };
            let rotate = |head| {
                let (mut head, n) = (norm(head, head_norm), rope.inv_freq.len());
                for (i, frequency) in rope.inv_freq.iter().enumerate() {
                    let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                    let [a, b] =
                        [head[i], head[i + n]].map(|x| x * f64::from(rope.attention_factor));
                    (head[i], head[i + n]) = (a * cos - b * sin, b * cos + a * sin);
                }
                head
            };
            linear(x, &heads.proj).chunks(HEAD_DIM).map(rotate).collect::<Vec<_>>()
        };
        let (mut past, mut outputs) = (Vec::new(), Vec::new());
        for (position, x) in xs.iter().enumerate() {
            past.push((heads(x, position, &block.k), linear(x, &block.v.proj)));
            let seen = || past.iter().rev().take(block.sliding_window.unwrap_or(usize::MAX));
            let mut mixed = Vec::new();
            for (head, q) in heads(x, position, &block.q).iter().enumerate() {
                let kv = head / (block.q.count() / block.k.count());
                let weights: Vec<_> =
                    seen().map(|(k, _)| (dot(q, &k[kv]) * f64::from(block.scale)).exp()).collect();
                mixed.extend((kv * HEAD_DIM..).take(HEAD_DIM).map(|i| {
                    let values: Vec<_> = seen().map(|(_, v)| v[i]).collect();
                    dot(&weights, &values) / weights.iter().sum::<f64>()
                }));
            }
            outputs.push(linear(&mixed, &block.o_proj));
        }
        outputs
    }

    fn mlp(x: &[f64], block: &Mlp) -> Vec<f64> {
        let pairs =
            linear(x, block.gate_proj.as_ref().unwrap()).into_iter().zip(linear(x, &block.up_proj));
        let gated: Vec<_> = pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        linear(&gated, &block.down_proj)
    }

    pub fn logits(tokens: &[u32]) -> Vec<Vec<f64>> {
        let network = network();
        let table = wide(&network.embed_tokens);
        let mut xs: Vec<_> =
            tokens.iter().map(|&id| table[id as usize * HIDDEN..][..HIDDEN].to_vec()).collect();
        for Block { branch, .. } in network.blocks() {
            let normed: Vec<_> =
                xs.iter().map(|x| norm(x, branch.norm.as_ref().unwrap())).collect();
            let updates = match &branch.operation {
                Operation::Attention(block) => attention(&normed, block),
                Operation::Mlp(block) => normed.iter().map(|x| mlp(x, block)).collect(),
                _ => unreachable!("the network has no other blocks"),
            };
            xs.iter_mut().flatten().zip(updates.concat()).for_each(|(x, update)| *x += update);
        }
        let head = Linear { weight: network.lm_head, bias: None };
        xs.iter().map(|x| linear(&norm(x, &network.norm), &head)).collect()
    }
}

#[test]
fn products_match_in_every_format_and_shape() {
    let rng = &mut Rng::with_seed(2);
    for isa in Isa::available() {
        let cpu = Cpu::with_isa(2, isa).unwrap();
        for dtype in [Dtype::Bf16, Dtype::F16, Dtype::F32] {
            for (rows, outputs, inputs) in
                [(1, 1, 1), (1, 205, 64), (5, 7, 95), (6, 11, 3), (35, 803, 701)]
            {
                let layer = linear(rng, dtype, outputs, inputs);
                let x = random(rng, Dtype::F32, &[rows * inputs]);
                let y =
                    cpu.cores.lock().linear(&Matrix { width: inputs, values: x.to_f32() }, &layer);
                for (y, x) in y.rows().zip(plain::wide(&x).chunks(inputs)) {
                    assert_close(y, &plain::linear(x, &layer));
                }
            }
        }
    }
}

#[test]
fn an_uneven_batch_is_scored_at_every_position() {
    let readout =
        |position| Readout { position, chosen: (0..VOCAB as u32).collect(), temperature: 0.5 };
    let sequences = [1, 300, 17, 2].map(|length| Sequence {
        images: None,
        routes: None,
        tokens: tokens(length),
        readouts: (0..length).map(readout).collect(),
    });
    let batch = Batch { sequences: sequences.into(), top: 5, ..Batch::default() };
    let expected: Vec<_> = batch.sequences.iter().flat_map(|s| plain::logits(&s.tokens)).collect();
    for model in models() {
        let scores = model.score(&batch).unwrap().concat();
        assert_eq!(scores.len(), expected.len());
        for (scores, logits) in scores.iter().zip(&expected) {
            assert_close(&scores.chosen, logits);
            let totals = [1.0, 0.5].map(|t| logits.iter().map(|x| (x / t).exp()).sum::<f64>().ln());
            assert_close(&[scores.log_sum_exp, scores.tempered_log_sum_exp], &totals);
            let mut ranked: Vec<_> = (0..).zip(scores.chosen.iter().copied()).collect();
            ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
            assert_eq!(scores.top, ranked[..5]);
        }
    }
}

#[test]
fn decoding_in_any_steps_equals_one_prefill() {
    let tokens = tokens(130);
    let expected = plain::logits(&tokens);
    for model in models() {
        let (mut decoder, mut done) = (model.decoder().unwrap(), 0);
        for step in [1, 1, 45, 1, 1, 3, 70, 1, 7] {
            let logits = decoder.extend(&tokens[done..][..step]).unwrap();
            done += step;
            assert_close(&logits, &expected[done - 1]);
        }
        assert!(matches!(decoder.extend(&[]), Err(Error::Invalid(_))));
        assert!(matches!(decoder.extend(&[VOCAB as u32]), Err(Error::Invalid(_))));
    }
}

#[test]
fn every_kind_of_layer_decodes_as_it_prefills() {
    for (name, network) in SMALL.every_variation() {
        let model = Cpu::new(NonZeroUsize::MIN).unwrap().load(network, Precision::Exact).unwrap();
        let (tokens, mut decoder, mut done) = (tokens(60), model.decoder().unwrap(), 0);
        for step in [41, 1, 1, 1, 1, 5, 1, 9] {
            let at_once = model.decoder().unwrap().extend(&tokens[..done + step]).unwrap();
            let stepwise = decoder.extend(&tokens[done..][..step]).unwrap();
            let error = at_once.iter().zip(&stepwise).map(|(a, b)| (a - b).abs()).sum::<f32>();
            assert!(error / (at_once.len() as f32) < 1e-4, "{name} is off by {error}");
            done += step;
        }
    }
}

#[test]
fn a_batch_that_is_no_longer_wanted_ends() {
    let sequences = vec![Sequence {
        tokens: tokens(600),
        readouts: vec![Readout::at(8)],
        images: None,
        routes: None,
    }];
    let halfway =
        |done| if done < 0.5 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
    let model = models().next().unwrap();
    assert_eq!(
        model.score_with(&Batch { sequences, top: 1, ..Batch::default() }, &halfway),
        Err(Error::Cancelled)
    );
}

#[test]
fn a_nan_weight_shows_in_the_scores() {
    let mut network = network();
    let mut weight = network.norm.weight.to_f32();
    weight[3] = f32::NAN;
    let Operation::Attention(attention) = &mut network.layers[0].blocks[0].branch.operation else {
        unreachable!()
    };
    let weight = Tensor::from_f32(&weight, Dtype::F32, &[HEAD_DIM]).unwrap();
    attention.k.steps[0] = HeadStep::Norm(RmsNorm { weight, eps: 1e-5 });
    let model = Cpu::new(NonZeroUsize::MIN).unwrap().load(network, Precision::Fast).unwrap();
    let sequences = vec![Sequence {
        tokens: tokens(9),
        readouts: vec![Readout::at(8)],
        images: None,
        routes: None,
    }];
    assert!(
        model.score(&Batch { sequences, top: 3, ..Batch::default() }).unwrap()[0][0]
            .log_sum_exp
            .is_nan()
    );
}
