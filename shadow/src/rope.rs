//! Rotary frequencies and their scalings, after transformers' `modeling_rope_utils.py`.
//!
//! Each step rounds to fp32 where torch does. A frequency is multiplied by positions in the tens of
//! thousands, so being more exact than the oracle would show up as an error.

use std::f64::consts::TAU;

use plumbline_kernels::Rope;
use serde_json::json;

use crate::config::{Config, unsupported};
use crate::{Error, Result};

/// A config's rotary settings, gathered from wherever its version of transformers put them.
pub struct RopeParameters {
    pub parameters: Config,
    pub rope_type: String,
    max_position_embeddings: usize,
}

impl RopeParameters {
    pub fn read(config: &Config) -> Result<Self> {
        let max_position_embeddings = config.size("max_position_embeddings")?;
        let parameters =
            match config.section("rope_scaling")?.or(config.section("rope_parameters")?) {
                Some(parameters) => parameters,
                None => Config::new(json!({}))?,
            };
        for per_layer_type in ["full_attention", "sliding_attention"] {
            if parameters.section(per_layer_type)?.is_some() {
                return Err(unsupported("rope_parameters", "set for each type of layer"));
            }
        }
        config.allow_only("original_max_position_embeddings", &[])?;
        let parameters = parameters.with_defaults(json!({
            "rope_type": parameters.optional("type")?.unwrap_or("default".to_owned()),
            "rope_theta": config.optional("rope_theta")?.unwrap_or(10_000.0),
            "partial_rotary_factor": config.optional::<f64>("partial_rotary_factor")?,
            "original_max_position_embeddings": max_position_embeddings,
        }))?;
        Ok(Self {
            rope_type: parameters.required("rope_type")?,
            parameters,
            max_position_embeddings,
        })
    }

    /// The longest sequence that the model is meant for.
    pub fn context(&self) -> Result<usize> {
        // Models are often given YaRN without a change to `max_position_embeddings`.
        let stretched = match self.rope_type.as_str() {
            "yarn" => (self.original_context()? * self.yarn_factor()?) as usize,
            "linear" => (self.original_context()? * self.parameters.positive("factor")?) as usize,
            _ => 0,
        };
        Ok(stretched.max(self.max_position_embeddings))
    }

    /// The embedding for a family that rotates whole heads.
    pub fn whole(&self, head_dim: usize) -> Result<Rope> {
        self.parameters.allow_only("partial_rotary_factor", &[json!(1), json!(1.0)])?;
        self.rope(head_dim)
    }

    /// The embedding that rotates the first `dim` elements of each head.
    pub fn rope(&self, dim: usize) -> Result<Rope> {
        if !dim.is_multiple_of(2) {
            return Err(Error::Config(format!("RoPE cannot pair up {dim} elements of a head")));
        }
        let base = self.parameters.positive("rope_theta")?;
        let mut rope = unscaled(base, dim);
        match self.rope_type.as_str() {
            // Dynamic scaling starts only past `max_position_embeddings`, where the context ends.
            "default" | "dynamic" => {}
            "linear" => {
                let factor = self.parameters.positive("factor")? as f32;
                rope.inv_freq.iter_mut().for_each(|inv_freq| *inv_freq /= factor);
            }
            "llama3" => self.llama3(&mut rope.inv_freq)?,
            "yarn" => rope = self.yarn(base, dim)?,
            other => return Err(unsupported("rope_type", json!(other))),
        }
        Ok(rope)
    }

    fn llama3(&self, inv_freq: &mut [f32]) -> Result<()> {
        let factor = self.parameters.positive("factor")? as f32;
        let low = self.parameters.positive("low_freq_factor")? as f32;
        let high = self.parameters.positive("high_freq_factor")? as f32;
        let context = self.original_context()? as f32;
        for inv_freq in inv_freq {
            let wavelen = inv_freq.recip() * TAU as f32;
            if wavelen > context / low {
                *inv_freq /= factor;
            } else if wavelen >= context / high {
                let smooth = (wavelen.recip() * context - low) / (high - low);
                *inv_freq = (1.0 - smooth) * *inv_freq / factor + smooth * *inv_freq;
            }
        }
        Ok(())
    }

    fn yarn(&self, base: f64, dim: usize) -> Result<Rope> {
        let (factor, context) = (self.yarn_factor()?, self.original_context()?);
        let nonzero =
            |key| Ok::<_, Error>(self.parameters.optional::<f64>(key)?.filter(|&x| x != 0.0));

        let mscale =
            |mscale: f64| if factor <= 1.0 { 1.0 } else { 0.1 * mscale * factor.ln() + 1.0 };
        let suggested = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(one), Some(all)) => mscale(one) / mscale(all),
            _ => mscale(1.0),
        };
        let attention_factor = self.parameters.optional("attention_factor")?.unwrap_or(suggested);

        let correction_dim =
            |turns: f64| dim as f64 * (context / (turns * TAU)).ln() / (2.0 * base.ln());
        let mut low = correction_dim(nonzero("beta_fast")?.unwrap_or(32.0));
        let mut high = correction_dim(nonzero("beta_slow")?.unwrap_or(1.0));
        if self.parameters.optional("truncate")?.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(dim as f64 - 1.0));
        let ramp = if low == high { 0.001 } else { (high - low) as f32 };

        let inv_freq = powers(base, dim).enumerate().map(|(i, power)| {
            let extrapolated = 1.0 - ((i as f32 - low as f32) / ramp).clamp(0.0, 1.0);
            (factor as f32 * power).recip() * (1.0 - extrapolated) + power.recip() * extrapolated
        });
        Ok(Rope { inv_freq: inv_freq.collect(), attention_factor: attention_factor as f32 })
    }

    fn yarn_factor(&self) -> Result<f64> {
        match self.parameters.optional::<f64>("factor")? {
            Some(_) => self.parameters.positive("factor"),
            None => Ok(self.max_position_embeddings as f64 / self.original_context()?),
        }
    }

    fn original_context(&self) -> Result<f64> {
        self.parameters.positive("original_max_position_embeddings")
    }
}

pub fn unscaled(base: f64, dim: usize) -> Rope {
    Rope { inv_freq: powers(base, dim).map(f32::recip).collect(), attention_factor: 1.0 }
}

/// `base ** (arange(0, dim, 2) / dim)`.
fn powers(base: f64, dim: usize) -> impl Iterator<Item = f32> {
    let power = move |i| f64::from(base as f32).powf(f64::from(i as f32 / dim as f32)) as f32;
    (0..dim).step_by(2).map(power)
}
