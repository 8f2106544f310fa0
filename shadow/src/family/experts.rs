//! The parts of a mixture of experts that families share.

use plumbline_kernels::{Choice, ExpertGroups, Linear, Mlp, Moe, Router, Scoring};
use serde_json::json;

use super::Module;
use super::decoder::Decoder;
use crate::{Error, Result};

/// Eight times what the largest published model has, over all its layers.
const MAX_EXPERTS: usize = 1 << 18;

impl Decoder {
    /// A module's gated experts, stored one by one or fused into two tensors.
    pub fn experts(&self, module: &Module, count: usize, width: usize) -> Result<Vec<Mlp>> {
        if module.shape("gate_up_proj").is_none() {
            return self.each_expert(count, |i| self.gated_mlp(&module.child(i), width, false));
        }
        // Qwen3-VL's are published with the inputs first. One matrix may be square, but not both.
        let hidden = self.hidden_size;
        let inputs_first = module.shape("gate_up_proj") == Some(&[count, hidden, 2 * width])
            && module.shape("down_proj") == Some(&[count, width, hidden]);
        self.fused_experts(module, ["gate_up_proj", "down_proj"], [count, width], inputs_first)
    }

    /// Experts in two tensors, of which the first has each one's gate and then its up projection.
    pub fn fused_experts(
        &self,
        module: &Module,
        [gate_up, down]: [&str; 2],
        [count, width]: [usize; 2],
        inputs_first: bool,
    ) -> Result<Vec<Mlp>> {
        let gate_up = module.stack(gate_up, [count, 2 * width, self.hidden_size], inputs_first)?;
        let down = module.stack(down, [count, self.hidden_size, width], inputs_first)?;
        self.each_expert(count, |index| {
            let [gate, up] = Linear::from(gate_up[index].clone()).split([width; 2])?;
            Ok(Mlp::gated([gate, up, down[index].clone().into()], self.activation))
        })
    }

    pub fn each_expert(
        &self,
        count: usize,
        expert: impl Fn(usize) -> Result<Mlp>,
    ) -> Result<Vec<Mlp>> {
        if count * self.num_hidden_layers > MAX_EXPERTS {
            return Err(Error::Config(format!("the layers have more than {MAX_EXPERTS} experts")));
        }
        (0..count).map(expert).collect()
    }

    /// A softmax router that chooses `num_experts_per_tok` of `count`.
    pub fn router(&self, module: &Module, name: &str, count: usize) -> Result<Router> {
        let linear = module.linear(name, self.hidden_size, count, false)?;
        Ok(Router::new(linear, self.config.count("num_experts_per_tok")?))
    }

    /// A module's `gate` with sigmoid scores, and a correction that only affects the choice.
    pub fn sigmoid_router(&self, module: &Module, count: usize) -> Result<Router> {
        // vLLM has these switches. transformers ignores them, and has only one setting.
        self.config.allow_only("scoring_func", &[json!("sigmoid")])?;
        self.config.allow_only("topk_method", &[json!("noaux_tc")])?;
        self.config.allow_only("use_routing_bias", &[json!(true)])?;
        let bias = module.either(&["gate.e_score_correction_bias", "e_score_correction_bias"]);
        Ok(Router {
            scoring: Scoring::Sigmoid,
            choice: Choice::Corrected(module.tensor(bias, &[count])?, None),
            ..self.router(module, "gate", count)?
        })
    }

    /// The same with DeepSeek V3's groups and scale.
    pub fn grouped_router(&self, module: &Module) -> Result<Router> {
        let config = &self.config;
        let mut router = self.sigmoid_router(module, config.count("n_routed_experts")?)?;
        let (count, kept) = (config.count("n_group")?, config.count("topk_group")?);
        if let Choice::Corrected(_, groups) = &mut router.choice {
            *groups = (count != kept).then_some(ExpertGroups { count, kept });
        }
        let scale = config.positive("routed_scaling_factor")? as f32;
        Ok(Router { normalize: config.flag("norm_topk_prob")?, scale, ..router })
    }

    /// DeepSeek V3's experts, behind its router and beside its shared ones.
    pub fn grouped_moe(&self, module: &Module) -> Result<Moe> {
        let config = &self.config;
        let (count, width) =
            (config.count("n_routed_experts")?, config.size("moe_intermediate_size")?);
        let shared_width = width * config.count("n_shared_experts")?;
        Ok(Moe {
            shared_expert: Some(self.gated_mlp(
                &module.child("shared_experts"),
                shared_width,
                false,
            )?),
            ..Moe::new(
                self.grouped_router(module)?,
                self.experts(&module.child("experts"), count, width)?,
            )
        })
    }

    /// Whether a layer has experts: as `mlp_layer_types` says, or without that list, as `usually` does.
    pub fn is_sparse(&self, index: usize, usually: bool) -> Result<bool> {
        match self.per_layer("mlp_layer_types", index)?.as_deref() {
            None => Ok(usually),
            Some("sparse") => Ok(true),
            Some("dense") => Ok(false),
            Some(other) => Err(crate::config::unsupported("mlp_layer_types", json!(other))),
        }
    }
}
