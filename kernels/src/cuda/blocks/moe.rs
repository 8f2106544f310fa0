//! A mixture of experts, and its router.
//!
//! A layer of experts can be larger than the whole budget, so it may be cut into several stages.
//! The first one routes, and keeps every token's normed row and choices for the others.

use super::Sum;
use super::experts::Choices;
use crate::cuda::buffer::{OperandBuffer, PairedRows, Region, WideBuffer};
use crate::cuda::builder::{Builder, at_most, require, whole_vectors};
use crate::cuda::driver::Address;
use crate::cuda::kernel::{Source, VECTOR};
use crate::cuda::mirror::mirrored;
use crate::{Choice, Error, Mlp, Moe, Result, RmsNorm};

mirrored! {
    struct Route for "route" {
        choices: Address,
        shared: Address,
        logits: PairedRows,
        correction: Address,
        expert_scales: Address,
        listed: Address,
        favoured: Address,
        scale: f32,
        experts: u32,
        top_k: u32,
        scoring: u32,
        normalize: u32,
        groups: u32,
        kept_groups: u32,
        gate: u32,
    }
}

impl Builder {
    pub fn moe(
        &mut self,
        input: WideBuffer,
        norm: Option<&RmsNorm>,
        block: &Moe,
        sum: &mut Sum,
    ) -> Result<()> {
        at_most("num_experts", block.experts.len(), 1024)?;
        at_most("num_experts_per_tok", block.router.top_k, 32)?;
        let kind = |it: &Mlp| (it.gate_proj.is_some(), it.up_proj.outputs(), it.activation);
        let are_alike = block.experts.iter().all(|expert| kind(expert) == kind(&block.experts[0]));
        require(are_alike, "experts of different kinds in one layer")?;

        // Routing reads both planes at either precision.
        let mut routed = self.exact_operands(Region::Kept, input.width);
        self.round(routed, input, norm);
        let x = OperandBuffer { split: self.arithmetic.exact, ..routed };
        if let Some(own) = &block.router.norm {
            require(
                block.shared_expert_gate.is_none(),
                "a router's own norm beside a shared gate",
            )?;
            routed = self.exact_operands(Region::Scratch, input.width);
            self.round(routed, input, Some(own));
        }
        let (choices, shared_choices) = self.route(routed, block)?;
        self.coarsen(x, 1, |rounding| rounding.inputs);

        match (&block.shared_expert, shared_choices) {
            (Some(expert), Some(choices)) => {
                let activated = self.mlp_activations(x, expert);
                let outputs = self.project(activated, &[&expert.down_proj])[0];
                self.add_experts(sum, outputs, choices, None, 0..1);
            }
            (Some(expert), None) => self.mlp(x, expert, sum),
            (None, _) => {}
        }
        let Some([into, out_of]) = &block.latent else {
            self.experts(x, &block.experts, choices, sum);
            return Ok(());
        };
        whole_vectors("moe_latent_size", into.outputs())?;
        let narrow = self.project(x, &[into])[0];
        let narrow = self.operands_of(Region::Kept, narrow);
        let mut narrow_sum = self.empty_sum(Region::Kept, narrow.width);
        self.experts(narrow, &block.experts, choices, &mut narrow_sum);
        let narrow = self.normed(narrow_sum.rows, None);
        self.add_projection(sum, narrow, out_of);
        Ok(())
    }

    /// For each row, the experts that a server chose in this layer, or -1.
    fn servers_choices(&mut self, top_k: usize) -> WideBuffer {
        let (out, layer) = (self.wide(Region::Scratch, top_k), self.layer);
        self.step(move |ops, frame| {
            let mut values = vec![-1.0; frame.routes.len() * top_k];
            for (row, &(routes, position)) in values.chunks_exact_mut(top_k).zip(frame.routes) {
                let theirs = routes.map_or(&[][..], |routes| routes.at(position, layer));
                row.iter_mut().zip(theirs).for_each(|(value, &expert)| *value = expert.into());
            }
            ops.staging.send_values(&ops.stream, frame.at(out.buffer), &values)
        });
        out
    }

    /// Gives the experts' choices, and if the shared expert has a gate, that as a choice too.
    fn route(&mut self, x: OperandBuffer, block: &Moe) -> Result<(Choices, Option<Choices>)> {
        let (router, experts) = (&block.router, block.experts.len());
        let linears: Vec<_> =
            [&router.linear].into_iter().chain(&block.shared_expert_gate).collect();
        let logits = self.project_exactly(x, &linears);
        let (mut correction, mut groups, mut listed) = (None, [0; 2], None);
        match &router.choice {
            Choice::Largest => {}
            Choice::Corrected(bias, kept) => {
                correction = Some(self.stage.blob.vector(bias));
                groups = kept.map_or(groups, |it| [it.count as u32, it.kept as u32]);
            }
            Choice::ByToken(table) => {
                let stray =
                    table.to_f32().into_iter().find(|it| !(0.0..experts as f32).contains(it));
                if let Some(expert) = stray {
                    return Err(Error::Invalid(format!(
                        "tid2eid names expert {expert}, but there are {experts}"
                    )));
                }
                listed = Some(self.look_up(table));
            }
        }
        let expert_scales = router.expert_scales.as_ref().map(|it| self.stage.blob.vector(it));
        let (top_k, may_repeat) = (router.top_k, listed.is_some());
        let choices = Choices { buffer: self.buffer(Region::Kept, 8 * top_k), top_k, may_repeat };
        let shared = block.shared_expert_gate.as_ref().map(|_| self.buffer(Region::Scratch, 8));
        let (scale, scoring, normalize) =
            (router.scale, router.scoring as u32, router.normalize.into());

        let favoured = self.servers_choices(top_k);
        let kernel = self.kernels.add(Source::Route.into(), 32, 12 * experts);
        self.on_rows(kernel, 1, move |frame| Route {
            choices: frame.at(choices.buffer),
            shared: shared.map_or(0, |shared| frame.at(shared)),
            logits: logits.rows(frame),
            correction: frame.vector(correction),
            expert_scales: frame.vector(expert_scales),
            listed: listed.map_or(0, |listed| frame.at(listed.buffer)),
            favoured: if frame.routes.is_empty() { 0 } else { frame.at(favoured.buffer) },
            scale,
            experts: experts as u32,
            top_k: top_k as u32,
            scoring,
            normalize,
            groups: groups[0],
            kept_groups: groups[1],
            gate: experts.next_multiple_of(VECTOR) as u32,
        });
        Ok((choices, shared.map(|buffer| Choices { buffer, top_k: 1, may_repeat: false })))
    }
}
