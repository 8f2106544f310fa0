//! One inference server's entry.

use serde::Deserialize;

use crate::values::{BaseUrl, Secret};

/// One inference server.
#[derive(Clone, Debug, Deserialize)]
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
    /// Which server it is, where that can't be recognised.
    pub dialect: Option<Dialect>,
    /// The name that it serves the model under, if that isn't the name that clients use.
    pub model: Option<String>,
    /// The key for Plumbline's own requests to it.
    pub probe_key: Option<Secret>,
    /// The key that replaces the client's in every request to it.
    pub api_key: Option<Secret>,
    /// Whether it may be asked for logprobs. By default, all but trtllm-serve may.
    pub logprobs: Option<bool>,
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
            dialect: None,
            model: None,
            probe_key: None,
            api_key: None,
            logprobs: None,
        })
    }

    /// What logs, metrics and `status` call it.
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_else(|| self.url.authority().as_str())
    }
}

/// When a backend gets requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Whenever it is up.
    #[default]
    Serve,
    /// For rescues, and while no serving backend is up.
    Fallback,
}

/// The inference servers whose differences Plumbline knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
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
