//! Each instruction set against plain fp64 loops, at sizes that fit no tile.

use fastrand::Rng;

use super::matrix::Matrix;
use super::*;
use crate::{
    Attention, Block, Dtype, Expert, GatedDeltaNet, GatedMlp, Linear, Moe, Readout, RmsNorm, Rope,
    Tensor,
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
    let mut blocks = Vec::new();
    for (dtype, sliding_window) in [(Dtype::Bf16, None), (Dtype::F16, Some(53))] {
        blocks.push(Block::Attention(Attention {
            norm: norm(rng, HIDDEN),
            q_proj: linear(rng, dtype, 6 * HEAD_DIM, HIDDEN),
            k_proj: linear(rng, dtype, 2 * HEAD_DIM, HIDDEN),
            v_proj: linear(rng, dtype, 2 * HEAD_DIM, HIDDEN),
            o_proj: linear(rng, dtype, HIDDEN, 6 * HEAD_DIM),
            q_norm: Some(norm(rng, HEAD_DIM)),
            k_norm: Some(norm(rng, HEAD_DIM)),
            norm_after_rope: false,
            gated: false,
            heads: 6,
            kv_heads: 2,
            head_dim: HEAD_DIM,
            scale: 0.6,
            sliding_window,
        }));
        blocks.push(Block::GatedMlp(GatedMlp {
            norm: norm(rng, HIDDEN),
            gate_proj: linear(rng, dtype, 75, HIDDEN),
            up_proj: linear(rng, dtype, 75, HIDDEN),
            down_proj: linear(rng, dtype, HIDDEN, 75),
        }));
    }
    Network {
        embed_tokens: random(rng, Dtype::Bf16, &[VOCAB, HIDDEN]),
        blocks,
        rope: Rope { inv_freq: (0..9).map(|i| 0.5f32.powi(i)).collect(), attention_factor: 1.1 },
        norm: norm(rng, HIDDEN),
        lm_head: random(rng, Dtype::F32, &[VOCAB, HIDDEN]),
    }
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

    fn attention(xs: &[Vec<f64>], block: &Attention, rope: &Rope) -> Vec<Vec<f64>> {
        let heads = |x: &[f64], position: usize, layer, head_norm: &Option<RmsNorm>| {
            let rotate = |head| {
                let (mut head, n) = (norm(head, head_norm.as_ref().unwrap()), rope.inv_freq.len());
                for (i, frequency) in rope.inv_freq.iter().enumerate() {
                    let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                    let [a, b] =
                        [head[i], head[i + n]].map(|x| x * f64::from(rope.attention_factor));
                    (head[i], head[i + n]) = (a * cos - b * sin, b * cos + a * sin);
                }
                head
            };
            linear(x, layer).chunks(HEAD_DIM).map(rotate).collect::<Vec<_>>()
        };
        let (mut past, mut outputs) = (Vec::new(), Vec::new());
        for (position, x) in xs.iter().enumerate() {
            let x = norm(x, &block.norm);
            past.push((
                heads(&x, position, &block.k_proj, &block.k_norm),
                linear(&x, &block.v_proj),
            ));
            let seen = || past.iter().rev().take(block.sliding_window.unwrap_or(usize::MAX));
            let mut mixed = Vec::new();
            for (head, q) in heads(&x, position, &block.q_proj, &block.q_norm).iter().enumerate() {
                let kv = head / (block.heads / block.kv_heads);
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

    fn mlp(x: &[f64], block: &GatedMlp) -> Vec<f64> {
        let x = norm(x, &block.norm);
        let pairs = linear(&x, &block.gate_proj).into_iter().zip(linear(&x, &block.up_proj));
        let gated: Vec<_> = pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        linear(&gated, &block.down_proj)
    }

    pub fn logits(tokens: &[u32]) -> Vec<Vec<f64>> {
        let network = network();
        let table = wide(&network.embed_tokens);
        let mut xs: Vec<_> =
            tokens.iter().map(|&id| table[id as usize * HIDDEN..][..HIDDEN].to_vec()).collect();
        for block in &network.blocks {
            let updates = match block {
                Block::Attention(block) => attention(&xs, block, &network.rope),
                Block::GatedMlp(block) => xs.iter().map(|x| mlp(x, block)).collect(),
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
        tokens: tokens(length),
        readouts: (0..length).map(readout).collect(),
    });
    let batch = Batch { sequences: sequences.into(), top: 5 };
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
fn a_delta_rule_and_experts_decode_as_they_prefill() {
    let (rng, mut network) = (&mut Rng::with_seed(3), network());
    let (key_heads, value_heads, key_dim, value_dim, channels) = (1, 2, 5, 19, 48);
    let out_norm = RmsNorm { weight: random(rng, Dtype::F32, &[value_dim]), eps: 1e-5 };
    let delta = GatedDeltaNet {
        norm: network.norm.clone(),
        in_proj_qkv: linear(rng, Dtype::Bf16, channels, HIDDEN),
        in_proj_z: linear(rng, Dtype::Bf16, value_heads * value_dim, HIDDEN),
        in_proj_b: linear(rng, Dtype::Bf16, value_heads, HIDDEN),
        in_proj_a: linear(rng, Dtype::Bf16, value_heads, HIDDEN),
        conv1d: random(rng, Dtype::Bf16, &[channels, 1, 4]),
        a_log: random(rng, Dtype::F32, &[value_heads]),
        dt_bias: random(rng, Dtype::F32, &[value_heads]),
        out_proj: linear(rng, Dtype::Bf16, HIDDEN, value_heads * value_dim),
        out_norm,
        key_heads,
        value_heads,
        key_dim,
        value_dim,
    };
    let router = linear(rng, Dtype::F32, 5, HIDDEN);
    let mut expert = || Expert {
        gate_proj: linear(rng, Dtype::Bf16, 7, HIDDEN),
        up_proj: linear(rng, Dtype::Bf16, 7, HIDDEN),
        down_proj: linear(rng, Dtype::Bf16, HIDDEN, 7),
    };
    let moe = Moe {
        norm: network.norm.clone(),
        router,
        shared_expert: Some(expert()),
        shared_expert_gate: None,
        experts: (0..5).map(|_| expert()).collect(),
        top_k: 2,
        norm_topk_prob: true,
    };
    network.blocks = vec![Block::GatedDeltaNet(delta), Block::Moe(moe)];

    let model = Cpu::new(NonZeroUsize::MIN).unwrap().load(network, Precision::Exact).unwrap();
    let (tokens, mut decoder) = (tokens(20), model.decoder().unwrap());
    for end in 1..=tokens.len() {
        let at_once = model.decoder().unwrap().extend(&tokens[..end]).unwrap();
        let at_once: Vec<_> = at_once.into_iter().map(f64::from).collect();
        assert_close(&decoder.extend(&tokens[end - 1..end]).unwrap(), &at_once);
    }
}

#[test]
fn a_nan_weight_shows_in_the_scores() {
    let mut network = network();
    let mut weight = network.norm.weight.to_f32();
    weight[3] = f32::NAN;
    let Block::Attention(attention) = &mut network.blocks[0] else { unreachable!() };
    attention.k_norm.as_mut().unwrap().weight =
        Tensor::from_f32(&weight, Dtype::F32, &[HEAD_DIM]).unwrap();
    let model = Cpu::new(NonZeroUsize::MIN).unwrap().load(network, Precision::Fast).unwrap();
    let sequences =
        vec![Sequence { tokens: tokens(9), readouts: vec![Readout::at(8)], images: None }];
    assert!(model.score(&Batch { sequences, top: 3 }).unwrap()[0][0].log_sum_exp.is_nan());
}
