//! The parts of a decoder that families share, built from a config and a checkpoint.

use plumbline_kernels::{
    Attention, Block, Dtype, Expert, GatedMlp, Linear, Network, RmsNorm, Rope, Tensor,
};
use serde_json::json;

use super::{Description, Module};
use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};
use crate::rope::RopeParameters;
use crate::{Error, Result};

/// Eight times what the largest published model has, over all its layers.
const MAX_EXPERTS: usize = 1 << 18;

/// The settings that every decoder has, and the modules that follow from them.
pub struct Decoder {
    pub config: Config,
    pub hidden_size: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub rms_norm_eps: f32,
    /// Whether a norm multiplies by `1 + weight`.
    pub zero_centered_norms: bool,
    pub rope_parameters: RopeParameters,
}

impl Decoder {
    /// `defaults` are those of the family's config class, for keys that old configs leave out.
    pub fn new(config: &Config, defaults: serde_json::Value) -> Result<Self> {
        let config = config.with_defaults(defaults)?;
        config.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
        config.allow_only("is_causal", &[json!(true)])?;
        config.allow_only("dual_chunk_attention_config", &[])?;
        let hidden_size = config.size("hidden_size")?;
        let heads = config.size("num_attention_heads")?;
        Ok(Self {
            hidden_size,
            num_attention_heads: heads,
            num_key_value_heads: config.optional_size("num_key_value_heads")?.unwrap_or(heads),
            head_dim: config.optional_size("head_dim")?.unwrap_or(hidden_size / heads),
            rms_norm_eps: config.positive("rms_norm_eps")? as f32,
            zero_centered_norms: false,
            rope_parameters: RopeParameters::read(&config)?,
            config,
        })
    }

    pub fn norm(&self, parent: &Module, name: &str, width: usize) -> Result<RmsNorm> {
        let mut weight = parent.child(name).tensor("weight", &[width])?;
        if self.zero_centered_norms {
            let factors: Vec<_> = weight.to_f32().iter().map(|weight| 1.0 + weight).collect();
            weight = Tensor::from_f32(&factors, Dtype::F32, weight.shape())?;
        }
        Ok(RmsNorm { weight, eps: self.rms_norm_eps })
    }

    /// A layer's `input_layernorm` and `self_attn`, as Llama has them.
    pub fn attention(&self, layer: &Module, qkv_bias: bool, o_bias: bool) -> Result<Attention> {
        self.any_attention(layer, qkv_bias, o_bias, false)
    }

    /// The same, with a gate on each head's output.
    pub fn gated_attention(&self, layer: &Module, bias: bool) -> Result<Attention> {
        self.any_attention(layer, bias, bias, true)
    }

    fn any_attention(
        &self,
        layer: &Module,
        qkv_bias: bool,
        o_bias: bool,
        gated: bool,
    ) -> Result<Attention> {
        let (module, hidden) = (layer.child("self_attn"), self.hidden_size);
        let q_width = self.num_attention_heads * self.head_dim;
        let kv_width = self.num_key_value_heads * self.head_dim;
        Ok(Attention {
            norm: self.norm(layer, "input_layernorm", hidden)?,
            q_proj: module.linear(
                "q_proj",
                hidden,
                q_width * (1 + usize::from(gated)),
                qkv_bias,
            )?,
            k_proj: module.linear("k_proj", hidden, kv_width, qkv_bias)?,
            v_proj: module.linear("v_proj", hidden, kv_width, qkv_bias)?,
            o_proj: module.linear("o_proj", q_width, hidden, o_bias)?,
            q_norm: None,
            k_norm: None,
            norm_after_rope: false,
            gated,
            heads: self.num_attention_heads,
            kv_heads: self.num_key_value_heads,
            head_dim: self.head_dim,
            scale: (self.head_dim as f64).powf(-0.5) as f32,
            sliding_window: None,
        })
    }

    /// A layer's `post_attention_layernorm` and `mlp`, as Llama has them.
    pub fn mlp(&self, layer: &Module, bias: bool) -> Result<Block> {
        let norm = self.norm(layer, "post_attention_layernorm", self.hidden_size)?;
        let Expert { gate_proj, up_proj, down_proj } =
            self.expert(&layer.child("mlp"), self.config.size("intermediate_size")?, bias)?;
        Ok(Block::GatedMlp(GatedMlp { norm, gate_proj, up_proj, down_proj }))
    }

    /// The three projections of an MLP.
    pub fn expert(&self, module: &Module, intermediate: usize, bias: bool) -> Result<Expert> {
        Ok(Expert {
            gate_proj: module.linear("gate_proj", self.hidden_size, intermediate, bias)?,
            up_proj: module.linear("up_proj", self.hidden_size, intermediate, bias)?,
            down_proj: module.linear("down_proj", intermediate, self.hidden_size, bias)?,
        })
    }

    /// A layer's `mlp.experts`, stored one by one or fused into two tensors.
    pub fn experts(
        &self,
        layer: &Module,
        count: usize,
        intermediate: usize,
    ) -> Result<Vec<Expert>> {
        if count * self.config.count("num_hidden_layers")? > MAX_EXPERTS {
            return Err(Error::Config(format!("the layers have more than {MAX_EXPERTS} experts")));
        }
        let (module, hidden) = (layer.child("mlp.experts"), self.hidden_size);
        if !module.has("gate_up_proj") {
            return (0..count)
                .map(|i| self.expert(&module.child(i), intermediate, false))
                .collect();
        }
        // Qwen3-VL's are published with the inputs first. One matrix may be square, but not both.
        let inputs_first = [[count, hidden, 2 * intermediate], [count, intermediate, hidden]];
        let (gate_up, down) = match (
            module.tensor("gate_up_proj", &inputs_first[0]),
            module.tensor("down_proj", &inputs_first[1]),
        ) {
            (Ok(gate_up), Ok(down)) => (gate_up.transposed()?, down.transposed()?),
            _ => (
                module.tensor("gate_up_proj", &[count, 2 * intermediate, hidden])?,
                module.tensor("down_proj", &[count, hidden, intermediate])?,
            ),
        };
        let part = |fused: &Tensor, index: usize, rows: usize| {
            Ok::<_, Error>(Linear {
                weight: fused.rows(index * rows..(index + 1) * rows)?,
                bias: None,
            })
        };
        let expert = |index: usize| {
            Ok(Expert {
                gate_proj: part(&gate_up, 2 * index, intermediate)?,
                up_proj: part(&gate_up, 2 * index + 1, intermediate)?,
                down_proj: part(&down, index, hidden)?,
            })
        };
        (0..count).map(expert).collect()
    }

    /// The entry of `layer_types` for a layer, if the config has that list.
    pub fn layer_type(&self, index: usize) -> Result<Option<String>> {
        let Some(types) = self.config.optional::<Vec<String>>("layer_types")? else {
            return Ok(None);
        };
        if types.len() != self.config.count("num_hidden_layers")? {
            return Err(Error::Config("`layer_types` needs one entry for each layer".into()));
        }
        Ok(types.into_iter().nth(index))
    }

    /// A layer's window: as `layer_types` says, or without that list, as `slides` does.
    pub fn sliding_window(&self, index: usize, slides: bool) -> Result<Option<usize>> {
        match self.layer_type(index)?.as_deref() {
            None if slides => self.config.optional_size("sliding_window"),
            None | Some("full_attention") => Ok(None),
            Some("sliding_attention") => self.config.size("sliding_window").map(Some),
            Some(other) => Err(unsupported("layer_types", json!(other))),
        }
    }

    /// The usual `…ForCausalLM`, around the blocks that `layer` makes of each layer.
    pub fn causal_lm(
        &self,
        checkpoint: &Checkpoint,
        layer: impl Fn(&Module, usize) -> Result<[Block; 2]>,
    ) -> Result<Description> {
        let rope = self.rope_parameters.whole(self.head_dim)?;
        self.causal_lm_with(&Module::root(checkpoint).child("model"), rope, layer)
    }

    /// The same, for a family with its own RoPE or its own place for the decoder.
    pub fn causal_lm_with(
        &self,
        model: &Module,
        rope: Rope,
        layer: impl Fn(&Module, usize) -> Result<[Block; 2]>,
    ) -> Result<Description> {
        let shape = [self.config.size("vocab_size")?, self.hidden_size];
        let embed_tokens = model.tensor("embed_tokens.weight", &shape)?;
        let mut blocks = Vec::new();
        for index in 0..self.config.count("num_hidden_layers")? {
            blocks.extend(layer(&model.child("layers").child(index), index)?);
        }
        let norm = self.norm(model, "norm", self.hidden_size)?;
        // transformers doesn't tie a head that the checkpoint stores.
        let root = Module::root(model.checkpoint);
        let stored = root.has("lm_head.weight") || root.has("lm_head.weight_packed");
        let lm_head = if self.config.flag("tie_word_embeddings")? && !stored {
            embed_tokens.clone()
        } else {
            root.linear("lm_head", shape[1], shape[0], false)?.weight
        };
        let network = Network { embed_tokens, blocks, rope, norm, lm_head };
        Ok(Description {
            network,
            context: self.rope_parameters.context()?,
            placeholder_ids: [None; 2],
            vision: None,
        })
    }
}
