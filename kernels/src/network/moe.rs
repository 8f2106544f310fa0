//! A mixture of experts.

use super::{Linear, Mlp, RmsNorm, expect, require};
use crate::{Result, Tensor};

/// `Σ weight · expert(x)` over the experts that the router chooses.
#[derive(Clone, Debug)]
pub struct Moe {
    /// Chooses experts for a token, and weighs them.
    pub router: Router,
    /// At least as many as a token goes through.
    pub experts: Vec<Mlp>,
    /// The projections into and out of a narrower width, if the experts work in one.
    pub latent: Option<[Linear; 2]>,
    /// An expert that every token goes through as well, at the full width.
    pub shared_expert: Option<Mlp>,
    /// `[1, hidden]`. Its sigmoid is the shared expert's weight, which is otherwise 1.
    pub shared_expert_gate: Option<Linear>,
}

/// A chosen expert's weight is its score, normalized or not, times `scale` and its own factor.
///
/// Routing is done in fp32 at every precision: a flipped choice is a large error, not a small one.
#[derive(Clone, Debug)]
pub struct Router {
    /// A norm of its own, which it uses in place of the branch's.
    pub norm: Option<RmsNorm>,
    /// `[experts, hidden]`.
    pub linear: Linear,
    /// From its logits to scores.
    pub scoring: Scoring,
    /// Which experts a token goes through.
    pub choice: Choice,
    /// How many.
    pub top_k: usize,
    /// Whether the chosen scores are scaled to add up to 1.
    pub normalize: bool,
    /// `routed_scaling_factor`.
    pub scale: f32,
    /// `[experts]`.
    pub expert_scales: Option<Tensor>,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// Over all experts.
    Softmax,
    /// Of each logit.
    Sigmoid,
    /// The square root of each logit's softplus.
    SqrtSoftplus,
}

/// How a router chooses. Of equals, the first is chosen.
#[derive(Clone, Debug)]
pub enum Choice {
    /// The largest scores.
    Largest,
    /// The largest after a correction, `[experts]`, that has no part in the weights.
    Corrected(Tensor, Option<ExpertGroups>),
    /// Those in the token's row of this table, `[vocab, top_k]`.
    ByToken(Tensor),
}

/// Keeps a choice to the groups of neighbouring experts whose best two add up to most.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroups {
    /// `n_group`.
    pub count: usize,
    /// `topk_group`.
    pub kept: usize,
}

impl Router {
    /// The largest of a softmax, normalized.
    pub fn new(linear: Linear, top_k: usize) -> Self {
        Self {
            norm: None,
            linear,
            scoring: Scoring::Softmax,
            choice: Choice::Largest,
            top_k,
            normalize: true,
            scale: 1.0,
            expert_scales: None,
        }
    }

    fn validate(&self, experts: usize, vocab: usize, hidden: usize) -> Result<()> {
        let (top_k, mut eligible) = (self.top_k, experts);
        self.linear.validate("the router", experts, hidden)?;
        self.norm
            .iter()
            .try_for_each(|norm| expect("the router's norm", &norm.weight, &[hidden]))?;
        self.expert_scales.iter().try_for_each(|it| expect("per_expert_scale", it, &[experts]))?;
        match &self.choice {
            Choice::Largest => {}
            Choice::ByToken(table) => expect("tid2eid", table, &[vocab, top_k])?,
            Choice::Corrected(bias, groups) => {
                expect("e_score_correction_bias", bias, &[experts])?;
                if let &Some(ExpertGroups { count, kept }) = groups {
                    require(
                        experts.is_multiple_of(count) && experts / count >= 2 && kept <= count,
                        format_args!("{experts} experts have no {kept} of {count} groups"),
                    )?;
                    eligible = experts / count * kept;
                }
            }
        }
        require(
            (1..=eligible).contains(&top_k),
            format_args!("a token can't choose {top_k} of {eligible} experts"),
        )
    }
}

impl Moe {
    /// With no shared expert, at the full width.
    pub fn new(router: Router, experts: Vec<Mlp>) -> Self {
        Self { router, experts, latent: None, shared_expert: None, shared_expert_gate: None }
    }

    pub(super) fn validate(&self, vocab: usize, hidden: usize) -> Result<()> {
        self.router.validate(self.experts.len(), vocab, hidden)?;
        let mut width = hidden;
        if let Some([into, out_of]) = &self.latent {
            width = into.outputs();
            into.validate("fc1_latent_proj", width, hidden)?;
            out_of.validate("fc2_latent_proj", hidden, width)?;
        }
        self.experts.iter().try_for_each(|expert| expert.validate(width))?;
        self.shared_expert.iter().try_for_each(|expert| expert.validate(hidden))?;
        self.shared_expert_gate
            .iter()
            .try_for_each(|it| it.validate("shared_expert_gate", 1, hidden))
    }
}
