//! Which networks the CUDA device runs, and the widths that its kernels are compiled for.

use crate::{
    Activation, Attention, Block, Choice, Error, GatedDeltaNet, HeadStep, Mlp, Moe, Network,
    Operation, Pairing, Precision, Residual, Result, RmsNorm, Router, Scoring, VisionTower,
};

/// Kernels move eight elements at a time.
pub const VECTOR: usize = 8;

/// What is the same for every block of a network. A width is 0 if no block has it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    pub exact: bool,
    pub hidden: usize,
    pub head_dim: usize,
    pub rotary_pairs: usize,
    /// The width to which the delta rule's heads are padded.
    pub delta_dim: usize,
    pub delta_taps: usize,
    pub has_experts: bool,
    /// Whether these are a vision tower's widths.
    pub tower: bool,
}

impl Shape {
    /// The width of a head inside attention.
    pub fn padded_dim(&self) -> usize {
        self.head_dim.next_power_of_two().max(64)
    }

    /// How many bf16 values stand for one operand of a product.
    pub fn planes(&self) -> usize {
        if self.exact { 2 } else { 1 }
    }

    /// The bytes of `width` activations, whether operands or products.
    pub fn bytes(&self, width: usize) -> usize {
        2 * self.planes() * width
    }

    fn add_attention(&mut self, block: &Attention) -> Result<()> {
        use HeadStep::{Norm, Rope};
        head_width("head_dim", block.q.dim)?;
        same_in_all("head_dim", &mut self.head_dim, block.q.dim)?;
        let fits = |norm: &RmsNorm| norm.weight.shape() == [block.q.dim];
        let known = match [&block.q, &block.k, &block.v].map(|heads| &heads.steps[..]) {
            [[Rope(_)], [Rope(_)], []] => true,
            [[Norm(q), Rope(_)], [Norm(k), Rope(_)], []]
            | [[Rope(_), Norm(q)], [Rope(_), Norm(k)], []] => fits(q) && fits(k),
            _ => false,
        };
        require(known, || "these norms or scales of heads".into())?;
        require(block.sinks.is_none(), || "attention sinks".into())?;
        require(block.indexer.is_none(), || "an indexer".into())?;
        require(block.kv_layer.is_none(), || "keys that layers share".into())
    }

    fn add_delta(&mut self, block: &GatedDeltaNet) -> Result<()> {
        head_width("linear_key_head_dim", block.key_dim)?;
        head_width("linear_value_head_dim", block.value_dim)?;
        self.delta_dim =
            self.delta_dim.max(block.key_dim).max(block.value_dim).max(64).next_power_of_two();
        at_most("linear_conv_kernel_dim", block.conv1d.taps(), 8)?;
        same_in_all("linear_conv_kernel_dim", &mut self.delta_taps, block.conv1d.taps())?;
        let others = [&block.in_proj_z, &block.in_proj_b, &block.in_proj_a];
        let mut biases = block.in_proj_qkv.iter().chain(others).map(|linear| &linear.bias);
        require(biases.all(Option::is_none) && block.conv1d.bias.is_none(), || {
            "a bias in the delta rule".into()
        })
    }

    fn add_moe(&mut self, block: &Moe) -> Result<()> {
        let router = &block.router;
        self.has_experts = true;
        at_most("num_experts", block.experts.len(), 1024)?;
        at_most("num_experts_per_tok", router.top_k, 32)?;
        let is_plain = matches!(
            router,
            Router {
                norm: None,
                scoring: Scoring::Softmax,
                choice: Choice::Largest,
                scale: 1.0,
                expert_scales: None,
                ..
            }
        );
        require(is_plain && block.latent.is_none(), || "this router".into())?;
        let mut width = 0;
        for expert in &block.experts {
            same_in_all("moe_intermediate_size", &mut width, expert.up_proj.outputs())?;
        }
        block.experts.iter().chain(&block.shared_expert).try_for_each(|expert| {
            swiglu(expert)?;
            let mut linears = expert.gate_proj.iter().chain([&expert.up_proj, &expert.down_proj]);
            require(linears.all(|linear| linear.bias.is_none()), || "a bias in an expert".into())
        })
    }
}

/// Refuses by name whatever the kernels don't implement.
pub fn supported(network: &Network, precision: Precision) -> Result<Shape> {
    let hidden = network.hidden();
    whole_vectors("hidden_size", hidden)?;
    let mut shape = Shape { exact: precision == Precision::Exact, hidden, ..Shape::default() };
    let scales = network.layers.iter().map(|layer| layer.scale);
    let is_unscaled = scales.chain([network.embed_scale, network.logit_scale]).all(|it| it == 1.0);
    require(is_unscaled && network.logit_softcap.is_none(), || "a multiplier or a softcap".into())?;
    for Block { branch, residual } in network.blocks() {
        let is_plain = branch.norm.is_some() && branch.post_norm.is_none();
        require(is_plain && matches!(residual, Residual::Add(1.0)), || "this residual".into())?;
        match &branch.operation {
            Operation::Attention(block) => shape.add_attention(block)?,
            Operation::GatedDeltaNet(block) => shape.add_delta(block)?,
            Operation::Mlp(block) => swiglu(block)?,
            Operation::Moe(block) => shape.add_moe(block)?,
            _ => require(false, || "this kind of layer".into())?,
        }
    }
    if let Some(first) = network.ropes().next() {
        let is_plain =
            first.long.is_none() && (first.pairing, first.offset) == (Pairing::Halves, 0);
        require(is_plain && network.ropes().all(|rope| rope == first), || "this RoPE".into())?;
        shape.rotary_pairs = first.inv_freq.len();
    }
    Ok(shape)
}

fn swiglu(mlp: &Mlp) -> Result<()> {
    require(mlp.gate_proj.is_some() && mlp.activation == Activation::SILU, || {
        "this activation".into()
    })
}

/// The same for a vision tower.
pub fn supported_tower(tower: &VisionTower, exact: bool) -> Result<Shape> {
    let (hidden, outputs) = (tower.width(), tower.merger.fc2.weight.shape()[0]);
    let (head_dim, rotary_pairs) = (hidden / tower.heads, 2 * tower.inv_freq.len());
    head_width("a vision tower's head width", head_dim)?;
    whole_vectors("a vision tower's output width", outputs)?;
    Ok(Shape { exact, hidden, head_dim, rotary_pairs, tower: true, ..Shape::default() })
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Unsupported(format!("{} on CUDA", otherwise()))) }
}

fn at_most(name: &str, value: usize, limit: usize) -> Result<()> {
    require(value <= limit, || format!("{name} {value}, which is above {limit},"))
}

fn head_width(name: &str, width: usize) -> Result<()> {
    at_most(name, width, 256)?;
    whole_vectors(name, width)
}

fn whole_vectors(name: &str, width: usize) -> Result<()> {
    require(width.is_multiple_of(VECTOR), || {
        format!("{name} {width}, which is not a multiple of {VECTOR},")
    })
}

fn same_in_all(name: &str, seen: &mut usize, value: usize) -> Result<()> {
    require([0, value].contains(&std::mem::replace(seen, value)), || {
        format!("more than one {name}")
    })
}
