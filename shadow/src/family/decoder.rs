//! The parts of a decoder that families share, built from a config and a checkpoint.

use plumbline_kernels::{
    Activation, Attention, Block, Dtype, HeadStep, Heads, Layer, Linear, Mlp, Network,
    Nonlinearity, Operation, RmsNorm, Rope, Tensor,
};
use serde_json::{Value, json};

use super::{Description, Module};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, unsupported};
use crate::rope::RopeParameters;

/// Where the parts around the layers may be. Each is the first of its names that a checkpoint has.
#[derive(Clone, Copy)]
pub struct Names {
    /// The module that holds the next three.
    pub model: &'static [&'static str],
    pub embed_tokens: &'static [&'static str],
    pub layers: &'static [&'static str],
    pub norm: &'static [&'static str],
    pub lm_head: &'static [&'static str],
}

impl Names {
    pub const USUAL: Self = Self {
        model: &["model", "model.language_model", "language_model.model"],
        embed_tokens: &["embed_tokens"],
        layers: &["layers"],
        norm: &["norm"],
        lm_head: &["lm_head", "language_model.lm_head"],
    };
}

/// The settings that every decoder has, and the modules that follow from them.
#[derive(Clone)]
pub struct Decoder {
    pub config: Config,
    pub names: Names,
    pub num_hidden_layers: usize,
    pub hidden_size: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub rms_norm_eps: f32,
    /// What a norm adds to its stored weight.
    pub norm_offset: f32,
    pub activation: Activation,
}

impl Decoder {
    /// `defaults` are those of the family's config class, for keys that old configs leave out.
    pub fn new(config: &Config, defaults: Value) -> Result<Self> {
        let config = config.with_defaults(defaults)?;
        config.allow_only("is_causal", &[json!(true)])?;
        config.allow_only("per_layer_config", &[json!({})])?;
        // vLLM gives effect to these in some families, and transformers in none.
        config.allow_only("dual_chunk_attention_config", &[])?;
        config.allow_only("llama_4_scaling", &[])?;
        config.allow_only("logit_scale", &[json!(1)])?;
        let function = match config.optional::<String>("hidden_act")?.as_deref() {
            None | Some("silu" | "swish") => Nonlinearity::Swish(1.0),
            Some("gelu_pytorch_tanh") => Nonlinearity::GeluTanh,
            Some("relu2") => Nonlinearity::ReluSquared,
            Some(other) => return Err(unsupported("hidden_act", json!(other))),
        };
        let (hidden_size, heads) =
            (config.size("hidden_size")?, config.count("num_attention_heads")?);
        let derived = json!({"head_dim": hidden_size / heads, "num_key_value_heads": heads});
        let sizes = config.without_nulls().with_defaults(derived)?;
        Ok(Self {
            names: Names::USUAL,
            num_hidden_layers: config.count("num_hidden_layers")?,
            hidden_size,
            num_attention_heads: heads,
            num_key_value_heads: sizes.count("num_key_value_heads")?,
            head_dim: sizes.count("head_dim")?,
            rms_norm_eps: config.positive("rms_norm_eps")? as f32,
            norm_offset: 0.0,
            activation: Activation::of(function),
            config,
        })
    }

    pub fn rope_parameters(&self) -> Result<RopeParameters> {
        RopeParameters::read(&self.config)
    }

    /// RoPE over whole heads.
    pub fn rope(&self) -> Result<Rope> {
        self.rope_parameters()?.whole(self.head_dim)
    }

    pub fn norm(&self, parent: &Module, name: &str, width: usize) -> Result<RmsNorm> {
        let mut weight = parent.child(name).tensor("weight", &[width])?;
        if self.norm_offset != 0.0 && parent.has(name) {
            let factors: Vec<_> = weight.to_f32().iter().map(|it| it + self.norm_offset).collect();
            weight = Tensor::from_f32(&factors, Dtype::F32, weight.shape())?;
        }
        Ok(RmsNorm { weight, eps: self.rms_norm_eps })
    }

    pub fn unweighted_norm(&self, width: usize) -> Result<RmsNorm> {
        Ok(RmsNorm { weight: Tensor::filled(1.0, &[width])?, eps: self.rms_norm_eps })
    }

    /// Llama's two blocks, around these operations.
    pub fn layer(
        &self,
        layer: &Module,
        mixer: Operation,
        feed_forward: Operation,
    ) -> Result<Layer> {
        let norm = |name| self.norm(layer, name, self.hidden_size);
        let first = Block::new(norm("input_layernorm")?, mixer);
        Ok([first, Block::new(norm("post_attention_layernorm")?, feed_forward)].into())
    }

    /// The widths of all queries, all keys and all values.
    pub fn qkv_widths(&self) -> [usize; 3] {
        let kv = self.num_key_value_heads * self.head_dim;
        [self.num_attention_heads * self.head_dim, kv, kv]
    }

    /// A module's `q_proj`, `k_proj` and `v_proj`.
    pub fn qkv(&self, module: &Module, bias: bool) -> Result<[Linear; 3]> {
        let [q, k, v] = self.qkv_widths();
        let linear = |name, width| module.linear(name, self.hidden_size, width, bias);
        Ok([linear("q_proj", q)?, linear("k_proj", k)?, linear("v_proj", v)?])
    }

    /// Attention from these projections and the module's `o_proj`. Nothing is done to the heads yet.
    pub fn attention(&self, module: &Module, qkv: [Linear; 3], o_bias: bool) -> Result<Attention> {
        let o_proj = module.linear("o_proj", self.qkv_widths()[0], self.hidden_size, o_bias)?;
        let heads = |proj| Heads { proj, dim: self.head_dim, steps: Vec::new() };
        Ok(Attention::new(qkv.map(heads), o_proj))
    }

    /// A layer's `self_attn` as Llama has it, with or without biases on `[qkv, o_proj]`.
    pub fn self_attn(&self, layer: &Module, rope: &Rope, biases: [bool; 2]) -> Result<Attention> {
        let module = layer.child("self_attn");
        let mut attention = self.attention(&module, self.qkv(&module, biases[0])?, biases[1])?;
        rotate(&mut attention, rope);
        Ok(attention)
    }

    /// Puts a layer's `q_norm` and `k_norm` before all else that is done to the heads.
    pub fn with_head_norms(&self, layer: &Module, mut attention: Attention) -> Result<Attention> {
        for (heads, name) in [(&mut attention.q, "q_norm"), (&mut attention.k, "k_norm")] {
            let norm = self.norm(&layer.child("self_attn"), name, self.head_dim)?;
            heads.steps.insert(0, HeadStep::Norm(norm));
        }
        Ok(attention)
    }

    /// A layer's `mlp`, as wide as `intermediate_size`.
    pub fn mlp(&self, layer: &Module, bias: bool) -> Result<Operation> {
        let width = self.config.size("intermediate_size")?;
        self.gated_mlp(&layer.child("mlp"), width, bias).map(Operation::Mlp)
    }

    /// The three projections of an MLP, under any of their usual names.
    pub fn gated_mlp(&self, module: &Module, width: usize, bias: bool) -> Result<Mlp> {
        let hidden = self.hidden_size;
        let linear =
            |names, inputs, outputs| module.linear(module.either(names), inputs, outputs, bias);
        let [gate, up] = if module.has("gate_up_proj") {
            module.linear("gate_up_proj", hidden, 2 * width, bias)?.split([width; 2])?
        } else {
            [
                linear(&["gate_proj", "w1"], hidden, width)?,
                linear(&["up_proj", "w3"], hidden, width)?,
            ]
        };
        Ok(Mlp::gated([gate, up, linear(&["down_proj", "w2"], width, hidden)?], self.activation))
    }

    /// A layer's entry in a list of the config's, if it has that list.
    pub fn per_layer(&self, key: &str, index: usize) -> Result<Option<String>> {
        self.config.entry(key, index)
    }

    /// A layer's window: as `layer_types` says, or without that list, as `slides` does.
    pub fn sliding_window(&self, index: usize, slides: bool) -> Result<Option<usize>> {
        match self.per_layer("layer_types", index)?.as_deref() {
            None if slides => self.config.optional_size("sliding_window"),
            None | Some("full_attention") => Ok(None),
            Some("sliding_attention") => self.config.size("sliding_window").map(Some),
            Some(other) => Err(unsupported("layer_types", json!(other))),
        }
    }

    /// The module that holds the embeddings and the layers.
    pub fn model<'a>(&self, checkpoint: &'a Checkpoint) -> Module<'a> {
        let (root, Names { model, layers, .. }) = (Module::root(checkpoint), self.names);
        let found = model.iter().find(|it| layers.iter().any(|name| root.child(it).has(name)));
        root.child(found.unwrap_or(&model[0]))
    }

    /// The usual `…ForCausalLM`, around what `layer` makes of each layer's module.
    pub fn causal_lm(
        &self,
        checkpoint: &Checkpoint,
        layer: impl Fn(&Module, usize) -> Result<Layer>,
    ) -> Result<Description> {
        let (root, model, names) = (Module::root(checkpoint), self.model(checkpoint), self.names);
        let shape = [self.config.size("vocab_size")?, self.hidden_size];
        let embed_tokens =
            model.child(model.either(names.embed_tokens)).tensor("weight", &shape)?;
        let (modules, count) = (model.child(model.either(names.layers)), self.num_hidden_layers);
        let layers = (0..count).map(|index| layer(&modules.child(index), index));
        let layers = layers.collect::<Result<_>>()?;
        // A head for speculative decoding may be stored as one more layer.
        if self.config.optional("num_nextn_predict_layers")?.unwrap_or(0_usize) > 0 {
            modules.leave_out(&[&count.to_string()]);
        }
        let norm = self.norm(&model, model.either(names.norm), self.hidden_size)?;
        // transformers doesn't tie a head that the checkpoint stores.
        let head = root.either(names.lm_head);
        let lm_head = if self.config.flag("tie_word_embeddings")? && !root.has(head) {
            embed_tokens.clone()
        } else {
            root.linear(head, shape[1], shape[0], false)?.weight
        };
        let context = RopeParameters::context(&self.config)?;
        Ok(Description {
            network: Network { context, ..Network::new(embed_tokens, layers, norm, lm_head) },
            placeholder_ids: [None; 3],
            vision: None,
        })
    }
}

/// Adds RoPE to what is done to the queries and the keys.
pub fn rotate(attention: &mut Attention, rope: &Rope) {
    attention.q.steps.push(HeadStep::Rope(rope.clone()));
    attention.k.steps.push(HeadStep::Rope(rope.clone()));
}

/// A projection to heads of `dim`, with these steps after it.
pub fn heads<const N: usize>(proj: Linear, dim: usize, steps: [HeadStep; N]) -> Heads {
    Heads { proj, dim, steps: steps.into() }
}
