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
        let parameters = flat(config)?;
        for per_layer_type in ["full_attention", "sliding_attention"] {
            if parameters.section(per_layer_type)?.is_some() {
                return Err(unsupported("rope_parameters", "set for each type of layer"));
            }
        }
        config.allow_only("original_max_position_embeddings", &[])?;
        Self::of(config, &parameters)
    }

    /// The given settings, completed from the config's own.
    pub fn of(config: &Config, parameters: &Config) -> Result<Self> {
        let max_position_embeddings = config.size("max_position_embeddings")?;
        let parameters = parameters.with_defaults(json!({
            "rope_type": parameters.optional("type")?.unwrap_or("default".to_owned()),
            "rope_theta": config.optional("rope_theta")?.unwrap_or(10_000.0),
            "partial_rotary_factor": config.optional::<f64>("partial_rotary_factor")?,
            "original_max_position_embeddings": max_position_embeddings,
            "truncate": true,
        }))?;
        Ok(Self {
            rope_type: parameters.required("rope_type")?,
            parameters,
            max_position_embeddings,
        })
    }

    /// The longest sequence that a model is meant for.
    pub fn context(config: &Config) -> Result<usize> {
        let rope = Self::of(config, &flat(config)?)?;
        // Models are often given YaRN without a change to `max_position_embeddings`.
        let stretched = match rope.rope_type.as_str() {
            "yarn" | "linear" => (rope.original_context()? * rope.factor()?) as usize,
            _ => 0,
        };
        Ok(stretched.max(rope.max_position_embeddings))
    }

    /// The embedding for a family that takes whole heads for RoPE.
    pub fn whole(&self, head_dim: usize) -> Result<Rope> {
        if self.rope_type != "proportional" {
            self.parameters.allow_only("partial_rotary_factor", &[json!(1)])?;
        }
        self.rope(head_dim)
    }

    /// The embedding that turns the first `partial_rotary_factor` of each head.
    pub fn partial(&self, head_dim: usize) -> Result<Rope> {
        self.rope((head_dim as f64 * self.rotary_part()?) as usize)
    }

    fn rope(&self, dim: usize) -> Result<Rope> {
        if !dim.is_multiple_of(2) {
            return Err(Error::Config(format!("RoPE cannot pair up {dim} elements of a head")));
        }
        // vLLM gives effect to these, and transformers does not.
        for key in ["long_mscale", "max_trained_positions", "rope_dim", "short_mscale"] {
            self.parameters.allow_only(key, &[])?;
        }
        self.parameters.allow_only("use_fope", &[json!(false)])?;
        let base = self.parameters.positive("rope_theta")?;
        let mut inv_freq: Vec<_> = powers(base, dim).map(f32::recip).collect();
        match self.rope_type.as_str() {
            "default" | "mrope" => {}
            // It starts only past `max_position_embeddings`, where the context ends.
            "dynamic" => self.parameters.allow_only("alpha", &[json!(1)])?,
            "linear" => {
                let factor = self.parameters.positive("factor")? as f32;
                inv_freq.iter_mut().for_each(|inv_freq| *inv_freq /= factor);
            }
            // Only the fastest pairs turn.
            "proportional" => {
                self.parameters.allow_only("factor", &[json!(1)])?;
                inv_freq[(self.rotary_part()? * dim as f64 / 2.0) as usize..].fill(0.0);
            }
            "llama3" => self.llama3(&mut inv_freq)?,
            "longrope" => return self.longrope(base, dim),
            "yarn" => return self.yarn(base, dim),
            other => return Err(unsupported("rope_type", json!(other))),
        }
        Ok(Rope::new(inv_freq))
    }

    fn rotary_part(&self) -> Result<f64> {
        match self.parameters.optional("partial_rotary_factor")?.unwrap_or(1.0) {
            part if part > 0.0 && part <= 1.0 => Ok(part),
            part => Err(unsupported("partial_rotary_factor", part)),
        }
    }

    fn longrope(&self, base: f64, dim: usize) -> Result<Rope> {
        let stretched = |key: &str| match self.parameters.required::<Vec<f32>>(key)? {
            factors if factors.len() == dim / 2 => {
                Ok(powers(base, dim).zip(factors).map(|(power, factor)| (factor * power).recip()))
            }
            _ => Err(Error::Config(format!("`{key}` needs {} entries", dim / 2))),
        };
        let (factor, context) = (self.factor()?, self.original_context()?);
        let suggested = (1.0 + factor.max(1.0).ln() / context.ln()).sqrt();
        let short = Rope::new(stretched("short_factor")?);
        let long = (context as usize, stretched("long_factor")?.collect());
        Ok(Rope {
            attention_factor: self.parameters.optional("attention_factor")?.unwrap_or(suggested)
                as f32,
            long: Some(long).filter(|(_, long)| *long != short.inv_freq),
            ..short
        })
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
        let (factor, context) = (self.factor()?, self.original_context()?);
        let nonzero =
            |key| Ok::<_, Error>(self.parameters.optional::<f64>(key)?.filter(|&x| x != 0.0));

        let mscale = |mscale| yarn_mscale(factor, mscale);
        let suggested = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(one), Some(all)) => mscale(one) / mscale(all),
            _ => mscale(1.0),
        };
        let attention_factor = self.parameters.optional("attention_factor")?.unwrap_or(suggested);

        let correction_dim =
            |turns: f64| dim as f64 * (context / (turns * TAU)).ln() / (2.0 * base.ln());
        let mut low = correction_dim(nonzero("beta_fast")?.unwrap_or(32.0));
        let mut high = correction_dim(nonzero("beta_slow")?.unwrap_or(1.0));
        if self.parameters.flag("truncate")? {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(dim as f64 - 1.0));
        let ramp = if low == high { 0.001 } else { (high - low) as f32 };

        let inv_freq = powers(base, dim).enumerate().map(|(i, power)| {
            let extrapolated = 1.0 - ((i as f32 - low as f32) / ramp).clamp(0.0, 1.0);
            (factor as f32 * power).recip() * (1.0 - extrapolated) + power.recip() * extrapolated
        });
        Ok(Rope { attention_factor: attention_factor as f32, ..Rope::new(inv_freq) })
    }

    fn factor(&self) -> Result<f64> {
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
    Rope::new(powers(base, dim).map(f32::recip))
}

pub fn yarn_mscale(factor: f64, mscale: f64) -> f64 {
    if factor <= 1.0 { 1.0 } else { 0.1 * mscale * factor.ln() + 1.0 }
}

fn flat(config: &Config) -> Result<Config> {
    Ok(config.section("rope_scaling")?.or(config.section("rope_parameters")?).unwrap_or_default())
}

/// `base ** (arange(0, dim, 2) / dim)`.
fn powers(base: f64, dim: usize) -> impl Iterator<Item = f32> {
    let power = move |i| f64::from(base as f32).powf(f64::from(i as f32 / dim as f32)) as f32;
    (0..dim).step_by(2).map(power)
}
