//! Networks that between them use all that a description can say.

use std::sync::Arc;

use super::{Generator, NetworkSpec};
use crate::{
    Activation, Block, BlockIndexer, Branch, Choice, Dtype, ExpertGroups, HeadStep,
    HyperConnection, Moe, Network, Nonlinearity, Operation, PerLayerInput, Residual, Scoring,
    Selection, StreamWeights, Tensor,
};

type Change = fn(&mut Generator, &mut Network);

/// Binds the operation of one block of a layer.
macro_rules! operation {
    ($kind:ident, $network:expr, $layer:expr, $block:expr) => {
        match &mut $network.layers[$layer].blocks[$block].branch.operation {
            Operation::$kind(operation) => operation,
            _ => unreachable!(),
        }
    };
}

impl NetworkSpec {
    /// Each with a name. Where there is a top-k, it comes first and so sees the same values on
    /// every device.
    pub fn every_variation(self) -> impl Iterator<Item = (&'static str, Network)> {
        let all: [(_, _, Change); 15] = [
            ("the delta rule", "de", |_, _| {}),
            ("a window", "am", |_, network| {
                operation!(Attention, network, 0, 0).sliding_window = Some(150);
            }),
            ("Mamba2", "sm", |_, _| {}),
            ("latent attention", "lm", |_, _| {}),
            ("a shared indexer", "ll", shared_indexer),
            ("summaries", "cm", |_, _| {}),
            ("chosen summaries", "c", chosen_summaries),
            ("chosen blocks", "a", chosen_blocks),
            ("sinks and scales", "amam", sinks_and_scales),
            ("shared keys", "amam", shared_keys),
            ("streams", "ame", streams),
            ("a corrected router", "e", corrected_router),
            ("a router by token", "e", router_by_token),
            ("latent experts", "e", latent_experts),
            ("experts beside an MLP", "em", beside_an_mlp),
        ];
        all.into_iter().map(move |(name, blocks, change)| {
            let spec = Self { blocks, rotary_pairs: 16, experts: 12, shared_expert: true, ..self };
            let (mut network, mut generator) = (spec.network(), spec.generator());
            generator.random.seed(8);
            change(&mut generator, &mut network);
            (name, network)
        })
    }
}

fn shared_indexer(random: &mut Generator, network: &mut Network) {
    let NetworkSpec { hidden, head_dim, .. } = random.spec;
    let mut k = random.heads([1, head_dim, hidden], &[HeadStep::Rope(random.rope())]);
    k.steps[0] = HeadStep::LayerNorm(random.layer_norm(head_dim));
    operation!(LatentAttention, network, 0, 0).selection =
        Selection::Indexer(random.indexer(72, k).into());
    operation!(LatentAttention, network, 1, 0).selection = Selection::Shared(0);
}

fn chosen_summaries(random: &mut Generator, network: &mut Network) {
    let (attention, keys) =
        (operation!(CompressedAttention, network, 0, 0), random.compressor(4, true));
    attention.compressor = Some(random.compressor(4, true));
    attention.indexer = Some(random.indexer(72, keys));
}

fn chosen_blocks(random: &mut Generator, network: &mut Network) {
    let (NetworkSpec { hidden, kv_heads, .. }, rope) =
        (random.spec, [HeadStep::Rope(random.rope())]);
    let [q, k] = [kv_heads, 1].map(|count| random.heads([count, 40, hidden], &rope));
    operation!(Attention, network, 0, 0).indexer =
        Some(BlockIndexer { q, k, block_size: 8, top_k: 3, local_blocks: 1 });
}

fn sinks_and_scales(random: &mut Generator, network: &mut Network) {
    let NetworkSpec { hidden, heads, .. } = random.spec;
    let first = operation!(Attention, network, 0, 0);
    (first.sinks, first.sliding_window) = (Some(random.tensor(&[heads], 2.0, 1.0)), Some(23));
    first.q.steps.push(HeadStep::ScaleByPosition { beta: 0.3, period: 20 });
    let second = operation!(Attention, network, 1, 0);
    for heads in [&mut second.q, &mut second.k] {
        let mut rope = random.rope();
        rope.long = Some((40, rope.inv_freq.iter().map(|frequency| frequency / 3.0).collect()));
        heads.steps = vec![HeadStep::Norm(random.norm(heads.proj.outputs())), HeadStep::Rope(rope)];
    }
    operation!(Mlp, network, 0, 1).activation =
        Activation { function: Nonlinearity::Swish(1.7), limit: 1.5, up_offset: 1.0 };
    let ungated = operation!(Mlp, network, 1, 1);
    (ungated.gate_proj, ungated.activation) = (None, Activation::of(Nonlinearity::ReluSquared));
    network.layers[0].blocks.iter_mut().for_each(|block| block.residual = Residual::Add(0.4));
    network.layers[1]
        .blocks
        .iter_mut()
        .for_each(|block| block.branch.post_norm = Some(random.norm(hidden)));
    (network.layers[0].scale, network.embed_scale) = (0.7, 3.0);
    (network.logit_scale, network.logit_softcap) = (1.4, Some(3.0));
}

fn shared_keys(random: &mut Generator, network: &mut Network) {
    let NetworkSpec { vocab, hidden, head_dim, .. } = random.spec;
    operation!(Attention, network, 0, 0).v.steps.push(HeadStep::Norm(random.norm(head_dim)));
    operation!(Attention, network, 1, 0).kv_layer = Some(0);
    operation!(Mlp, network, 0, 1).activation = Activation::of(Nonlinearity::GeluTanh);
    let operation = Operation::PerLayerInput(PerLayerInput {
        gate_proj: random.unbiased(24, hidden),
        function: Nonlinearity::GeluTanh,
        embedding_proj: random.unbiased(24, hidden),
        norm: random.norm(24),
        table: random.tensor(&[2 * vocab, 24], 0.0, 0.3).rows_of_every(1..2, 2).unwrap(),
        table_scale: 3.0,
        scale: 0.7,
        out_proj: random.unbiased(hidden, 24),
    });
    network.layers[0]
        .blocks
        .push(Branch { norm: None, operation, post_norm: Some(random.norm(hidden)) }.into());
}

fn streams(random: &mut Generator, network: &mut Network) {
    let mut weights = |values| StreamWeights {
        linear: random.unbiased(values, 4 * random.spec.hidden),
        norm_eps: 1e-6,
        scales: random.tensor(&[values], 1.0, 0.3).to_f32(),
        base: random.tensor(&[values], 0.0, 0.3).to_f32(),
        eps: 1e-3,
    };
    for block in &mut network.layers[0].blocks {
        block.residual = Residual::Streams(
            HyperConnection { weights: weights(24), sinkhorn_iterations: 3 }.into(),
        );
    }
    network.join_streams = Some(weights(4));
}

fn corrected_router(random: &mut Generator, network: &mut Network) {
    let Moe { router, experts, .. } = operation!(Moe, network, 0, 0);
    let groups = ExpertGroups { count: 4, kept: 2 };
    (router.scoring, router.normalize, router.scale) = (Scoring::Sigmoid, true, 2.5);
    router.choice = Choice::Corrected(random.tensor(&[experts.len()], 0.0, 0.1), Some(groups));
    for expert in experts {
        expert.activation =
            Activation { function: Nonlinearity::Swish(1.7), limit: 1.5, up_offset: 1.0 };
        for linear in
            expert.gate_proj.iter_mut().chain([&mut expert.up_proj, &mut expert.down_proj])
        {
            linear.bias = Some(random.tensor(&[linear.outputs()], 0.0, 0.3));
        }
    }
}

fn router_by_token(random: &mut Generator, network: &mut Network) {
    let NetworkSpec { vocab, experts, top_k, .. } = random.spec;
    let table = (0..vocab * top_k).flat_map(|i| ((i * 5 % experts) as i64).to_le_bytes());
    let table = Tensor::new(Arc::new(table.collect::<Vec<_>>()), 0, Dtype::I64, &[vocab, top_k]);
    let router = &mut operation!(Moe, network, 0, 0).router;
    (router.scoring, router.choice) = (Scoring::SqrtSoftplus, Choice::ByToken(table.unwrap()));
}

fn latent_experts(random: &mut Generator, network: &mut Network) {
    let (moe, hidden) = (operation!(Moe, network, 0, 0), random.spec.hidden);
    moe.latent = Some([random.unbiased(56, hidden), random.unbiased(hidden, 56)]);
    moe.experts.fill_with(|| random.expert(56, 77));
    for expert in moe.experts.iter_mut().chain(&mut moe.shared_expert) {
        (expert.gate_proj, expert.activation) = (None, Activation::of(Nonlinearity::ReluSquared));
    }
}

fn beside_an_mlp(random: &mut Generator, network: &mut Network) {
    let (NetworkSpec { hidden, experts, .. }, moe) = (random.spec, operation!(Moe, network, 0, 0));
    (moe.shared_expert, moe.shared_expert_gate) = (None, None);
    moe.router.norm = Some(random.norm(hidden));
    moe.router.expert_scales = Some(random.tensor(&[experts], 1.0, 0.3));
    let blocks = network.layers[0].blocks.drain(..).rev();
    let both = blocks
        .map(|Block { branch, .. }| Branch { post_norm: Some(random.norm(hidden)), ..branch });
    let operation = Operation::Sum(both.collect());
    network.layers[0]
        .blocks
        .push(Branch { norm: None, operation, post_norm: Some(random.norm(hidden)) }.into());
}
