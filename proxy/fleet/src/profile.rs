//! What is known of a backend's server and its capabilities.

use plumbline_config::Dialect;
use plumbline_protocol::dialect::{DialectTable, SamplerSupport};
use plumbline_protocol::think::{self, Tags};

#[derive(Clone, Default)]
pub struct Profile {
    /// `None` until it has been seen up, unless the operator named it.
    pub dialect: Option<Dialect>,
    /// Its name and version.
    pub engine: String,
    /// The names of its own weights in `/v1/models`.
    pub base_names: Vec<String>,
    pub adapters: Vec<String>,
    /// It refuses probes for want of a key.
    pub needs_key: bool,
    /// It has answered a chat request of our own, so what follows is known and not assumed.
    pub answers_probes: bool,
    /// It continues an assistant message that it is handed.
    pub takes_prefill: bool,
    /// How its model marks reasoning, if it does and that could be found out.
    pub think_tags: Option<Tags>,
    /// How its reasoning parser starts after forced ids, and after an open message.
    pub parser_after_ids: ParserStart,
    pub parser_after_prefill: ParserStart,
    /// It takes the prompt as ids, in a request without media.
    pub takes_ids: bool,
    pub takes_ids_with_images: bool,
    /// What it shows as a request's prompt is not what its chat route makes of that request.
    pub misreads_prompts: bool,
    /// How many ids its tokenizer puts before any text, where it can't be told not to.
    pub leading_ids: usize,
    /// It renders a plain chat as the canonical text.
    pub template_agrees: bool,
    /// For a model with a maker's format: it should map requests to that format as we do.
    pub is_held_to_format: bool,
    /// It renders tools as the canonical text, apart from any null keys.
    pub tools_agree: bool,
    /// It fills a tool's missing keys with nulls, and they reach the prompt.
    pub adds_null_keys: bool,
    /// Its template takes a system message that isn't the first.
    pub takes_inline_system: bool,
    /// It generates past the model's end-of-turn token.
    pub misses_stop_ids: bool,
    pub sampler: SamplerSupport,
    /// What it gives as logprobs are logits.
    pub gives_logits: bool,
    /// It shares its cache among requests of different `cache_salt`s.
    pub drops_salt: bool,
    /// Which of the text routes it answers with 404.
    pub missing_routes: Vec<&'static str>,
}

/// Where a reasoning parser takes a half-written answer to stand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ParserStart {
    /// Where the answer left off.
    Follows,
    /// Always inside a thought, or always outside.
    #[default]
    Fixed,
    /// Before a message's header, so that it keeps the text to itself.
    Swallows,
}

impl Profile {
    /// trtllm-serve builds gpt-oss's prompts apart from all others, and without the salt.
    pub fn may_drop_salt(&self) -> bool {
        let is_harmony = self.think_tags.is_some_and(|tags| tags.marker == think::HARMONY.marker)
            || self.base_names.iter().any(|name| name.contains("gpt-oss"));
        self.drops_salt || (self.dialect == Some(Dialect::Trtllm) && is_harmony)
    }

    /// What the tables say of a server, until probes show.
    pub fn assumed_of(dialect: Dialect) -> Self {
        let start = |follows| if follows { ParserStart::Follows } else { ParserStart::Fixed };
        Self {
            dialect: Some(dialect),
            takes_prefill: dialect.takes_prefill(),
            parser_after_ids: start(dialect.parser_sees_ids()),
            parser_after_prefill: start(dialect.parser_sees_prefill()),
            ..Self::default()
        }
    }
}
