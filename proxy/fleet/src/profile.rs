//! What is known of a backend's server and its capabilities.

use plumbline_config::Dialect;

#[derive(Clone, Default)]
pub struct Profile {
    /// `None` until it has been seen up, unless the operator named it.
    pub dialect: Option<Dialect>,
    /// Its name and version.
    pub engine: String,
    /// The names of its own weights in `/v1/models`.
    pub base_names: Vec<String>,
    pub adapters: Vec<String>,
    /// It continues an assistant message that it is handed.
    pub takes_prefill: bool,
    /// Whether its model wraps reasoning in `<think>` tags, if that could be found out.
    pub think_tags: Option<bool>,
    /// It takes the prompt as ids, in a request without media.
    pub takes_ids: bool,
    pub takes_ids_with_images: bool,
    /// It renders a plain chat as the canonical text.
    pub template_agrees: bool,
    /// It renders tools as the canonical text, apart from any null keys.
    pub tools_agree: bool,
    /// It fills a tool's missing keys with nulls, and they reach the prompt.
    pub adds_null_keys: bool,
    /// It generates past the model's end-of-turn token.
    pub misses_stop_ids: bool,
}
