//! Gemma 4's attention, whose sizes differ by layer, and whose last layers may have no keys of their own.

use std::collections::BTreeMap;

use plumbline_kernels::{Attention, HeadStep};
use serde_json::json;

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::family::Module;
use crate::family::decoder::{Decoder, rotate};
use crate::rope::RopeParameters;
use crate::{Error, Result};

pub struct Layers<'a> {
    decoder: &'a Decoder,
    modules: Module<'a>,
    windows: Vec<Option<usize>>,
    /// What some layers have in place of the decoder's sizes, by their index.
    overrides: BTreeMap<usize, Config>,
    first_shared: usize,
}

impl<'a> Layers<'a> {
    pub fn new(decoder: &'a Decoder, text: &Config, checkpoint: &'a Checkpoint) -> Result<Self> {
        let count = decoder.num_hidden_layers;
        let window = |index: usize| decoder.sliding_window(index, !(index + 1).is_multiple_of(6));
        // The last layer is full, whatever the config says.
        let windows = (0..count - 1).map(window).chain([Ok(None)]).collect::<Result<Vec<_>>>()?;

        // transformers lists the layers that differ. Google gives the sizes of all full ones.
        let mut overrides = BTreeMap::new();
        if let Some(listed) =
            text.optional::<BTreeMap<String, serde_json::Value>>("per_layer_config")?
        {
            for (index, sizes) in listed {
                let no_layer =
                    |_| Error::Config(format!("`per_layer_config` has no layer {index:?}"));
                overrides.insert(index.parse().map_err(no_layer)?, Config::new(sizes)?);
            }
        } else {
            let heads = text.optional_size("num_global_key_value_heads")?;
            let full = Config::new(json!({
                "head_dim": text.optional_size("global_head_dim")?.unwrap_or(512),
                "num_key_value_heads": if text.flag("attention_k_eq_v")? { heads } else { None },
            }))?;
            let indices = (0..count).filter(|&index| windows[index].is_none());
            overrides.extend(indices.map(|index| (index, full.without_nulls())));
        }
        let first_shared =
            count.saturating_sub(text.optional("num_kv_shared_layers")?.unwrap_or(0));
        let modules = decoder.model(checkpoint).child("layers");
        Ok(Self { decoder, modules, windows, overrides, first_shared })
    }

    pub fn attention(&self, layer: &Module, index: usize) -> Result<Attention> {
        let (decoder, sliding_window) = (self.decoder_of(index)?, self.windows[index]);
        let (config, module) = (&decoder.config, layer.child("self_attn"));
        let (kv_layer, bias) = (self.kv_layer(index)?, config.flag("attention_bias")?);
        let owner = self.modules.child(kv_layer.unwrap_or(index)).child("self_attn");
        if kv_layer.is_some() {
            module.leave_out(&["k_proj", "k_norm", "v_proj"]);
        }
        let [q, k, v] = decoder.qkv_widths();
        let values = if sliding_window.is_none() && config.flag("attention_k_eq_v")? {
            "k_proj"
        } else {
            "v_proj"
        };
        let linear =
            |module: &Module, name, width| module.linear(name, decoder.hidden_size, width, bias);
        let qkv = [
            linear(&module, "q_proj", q)?,
            linear(&owner, "k_proj", k)?,
            linear(&owner, values, v)?,
        ];

        let (mut attention, dim) = (decoder.attention(&module, qkv, bias)?, decoder.head_dim);
        attention.q.steps.push(HeadStep::Norm(decoder.norm(&module, "q_norm", dim)?));
        attention.k.steps.push(HeadStep::Norm(decoder.norm(&owner, "k_norm", dim)?));
        attention.v.steps.push(HeadStep::Norm(decoder.unweighted_norm(dim)?));
        rotate(&mut attention, &rope_parameters(config, sliding_window.is_some())?.whole(dim)?);
        Ok(Attention { kv_layer, scale: 1.0, sliding_window, ..attention })
    }

    fn decoder_of(&self, index: usize) -> Result<Decoder> {
        let usual = json!({"head_dim": self.decoder.head_dim, "num_key_value_heads": self.decoder.num_key_value_heads});
        let own = self.overrides.get(&index).cloned().unwrap_or_default();
        own.allow_only_keys("per_layer_config", &["head_dim", "num_key_value_heads"])?;
        let sizes = own.with_defaults(usual)?;
        let (head_dim, num_key_value_heads) =
            (sizes.count("head_dim")?, sizes.count("num_key_value_heads")?);
        Ok(Decoder { head_dim, num_key_value_heads, ..self.decoder.clone() })
    }

    /// The last layer of the same kind that has keys of its own, if this one has none.
    fn kv_layer(&self, index: usize) -> Result<Option<usize>> {
        if index < self.first_shared {
            return Ok(None);
        }
        let found =
            self.windows[..self.first_shared].iter().rposition(|it| *it == self.windows[index]);
        let missing = || Error::Config(format!("layer {index} has no keys to share"));
        found.map(Some).ok_or_else(missing)
    }
}

fn rope_parameters(config: &Config, slides: bool) -> Result<RopeParameters> {
    let defaults = json!({
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    });
    let both = config.section("rope_parameters")?.map_or_else(|| Config::new(defaults), Ok)?;
    let own =
        Config::new(both.required(if slides { "sliding_attention" } else { "full_attention" })?)?;
    RopeParameters::of(config, &own)
}
