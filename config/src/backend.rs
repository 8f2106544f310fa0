//! One inference server's entry.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ClientTls;
use crate::values::{BaseUrl, Secret};

/// One inference server.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Backend {
    /// What logs, metrics and `status` call it. By default, its host and port.
    name: Option<String>,
    /// Where it listens.
    pub url: BaseUrl,
    /// When it gets requests.
    #[serde(default)]
    pub role: Role,
    /// Names what runs there. A canary with a new one starts a new rollout.
    pub revision: Option<String>,
    /// Whether the URL stands for many servers, as a Kubernetes Service does.
    #[serde(default)]
    pub pool: bool,
    /// TLS to an `https://` URL.
    pub tls: Option<ClientTls>,
    /// Which server it is, where that can't be recognised.
    pub dialect: Option<Dialect>,
    /// The name that it serves the model under, if that isn't the name that clients use.
    pub model: Option<String>,
    /// The key for Plumbline's own requests. A backend that needs a key gets no prompt or logit
    /// checks without it.
    pub probe_key: Option<Secret>,
    /// The key that replaces the client's in every request to it. It needs `client_keys`.
    pub api_key: Option<Secret>,
    /// Whether probes may ask it for logprobs. By default all may but trtllm-serve, which that has
    /// crashed under speculative decoding.
    pub logprobs: Option<bool>,
    /// The precision that it computes in. By default it may round to 8 bits, and divergence ejects it
    /// only beside a sound peer.
    pub precision: Option<BackendPrecision>,
    /// Its tolerance in nats, in place of [the noise that is learned](verdicts.md#noise). It overrides
    /// `precision`.
    pub tolerance: Option<f64>,
    /// A file from `check --record`, which its exams [hold it to](verdicts.md#baselines).
    pub baseline: Option<PathBuf>,
    /// The sampling defaults that it was started with, where they aren't the server's usual ones.
    #[serde(default)]
    pub sampling: Sampling,
}

impl Backend {
    /// Reads `[NAME=]URL`, as the `--backend` flag takes it.
    pub fn from_flag(flag: &str, role: Role) -> Result<Self, String> {
        let (name, url) = match flag.split_once('=') {
            Some((name, url)) if !name.contains('/') => (Some(name.to_owned()), url),
            _ => (None, flag),
        };
        Ok(Self {
            name,
            url: url.parse()?,
            role,
            revision: None,
            pool: false,
            tls: None,
            dialect: None,
            model: None,
            probe_key: None,
            api_key: None,
            logprobs: None,
            precision: None,
            tolerance: None,
            baseline: None,
            sampling: Sampling::default(),
        })
    }

    /// What logs, metrics and `status` call it.
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_else(|| self.url.authority().as_str())
    }
}

/// How many bits a backend's weights have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[schemars(
    with = "String",
    extend("enum" = ["bf16", "fp16", "fp32", "8bit", "fp8", "int8", "4bit", "nvfp4", "int4"])
)]
pub enum BackendPrecision {
    /// 16 or more.
    #[serde(rename = "bf16", alias = "fp16", alias = "fp32")]
    Bits16,
    /// 8.
    #[serde(rename = "8bit", alias = "fp8", alias = "int8")]
    Bits8,
    /// 4.
    #[serde(rename = "4bit", alias = "nvfp4", alias = "int4")]
    Bits4,
}

/// Sampling settings, each of which may be left to whoever comes next.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are the request fields of the same names")]
pub struct Sampling {
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
}

/// When a backend gets requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Whenever it is up. Serving backends share requests by how many each has in flight.
    #[default]
    Serve,
    /// For rescues, and while no serving backend is up and admitted.
    Fallback,
    /// For a growing share of the requests, until it is promoted or rolled back.
    Canary,
}

/// The inference servers whose differences Plumbline knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    /// vLLM.
    Vllm,
    /// trtllm-serve.
    Trtllm,
    /// SGLang.
    Sglang,
    /// llama.cpp's llama-server.
    Llamacpp,
    /// TensorRT-Edge-LLM.
    Edgellm,
    /// `plumbline reference`.
    Plumbline,
    /// Any other server with OpenAI's API.
    Openai,
}
