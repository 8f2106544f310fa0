//! A strict mock of each inference server, written from its source.
//!
//! A request takes a real server's way. `api` converts it to chat, `prompt` checks and flattens
//! that, `script` is the model, `parser` turns its tokens into deltas, `api` writes those as the
//! route's events, and `delivery` sends them, broken where the script says.

mod api;
mod delivery;
mod parser;
pub mod presets;
mod prompt;
mod releases;
mod routes;
mod running;
mod script;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::Value;

pub use releases::{Penalties, Release};
pub use running::RunningBackend;
pub use script::{Fault, Framing, Script};

use crate::wait::Gate;
use crate::{Canned, MODEL, Model, Port, Request, STORY};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Vllm,
    Trtllm,
    Sglang,
    Llamacpp,
    Edgellm,
}

impl Dialect {
    pub const ALL: [Self; 5] =
        [Self::Vllm, Self::Trtllm, Self::Sglang, Self::Llamacpp, Self::Edgellm];

    fn owner(self) -> &'static str {
        match self {
            Self::Vllm => "vllm",
            Self::Trtllm => "tensorrt_llm",
            Self::Sglang => "sglang",
            Self::Llamacpp => "llamacpp",
            Self::Edgellm => "tensorrt-edgellm",
        }
    }
}

/// How `/health` answers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Passes,
    /// With 503.
    Fails,
    Hangs,
    /// After so many seconds, as SGLang's does during a long prefill.
    PassesAfter(u64),
    /// It passes, and every generation gets 400, as from a trtllm-serve whose engine has died.
    HidesDeath,
}

/// A status and a message.
type Refusal = (u16, String);

/// How a server is set up. Change fields with [`MockBackend::with`].
pub struct MockBackend {
    pub dialect: Dialect,
    pub model: Model,
    pub name: &'static str,
    pub owner: &'static str,
    pub adapters: Vec<&'static str>,
    pub key: Option<&'static str>,
    /// More lines for its `[[backends]]` entry.
    pub entry: &'static str,
    /// It lacks completions, responses and messages. Only vLLM starts out with them.
    pub serves_only_chat: bool,
    pub missing_routes: &'static [&'static str],
    pub keeps_connections: bool,
    /// It closes an open message and begins a new one, as vLLM does for gpt-oss.
    pub ignores_prefill: bool,
    /// Its template puts an empty thought before an open message that has none, as Qwen3's does.
    pub closes_thoughts: bool,
    /// It counts a stream's tokens only at its end, whatever it is asked.
    pub lacks_early_usage: bool,
    pub penalties: Penalties,
    /// A longer prompt gets 400, or from trtllm-serve a stream without events.
    pub max_prompt: usize,
    /// The code of the error event for a failure of its engine.
    pub crash_code: u16,
    /// It ends a response that was cut short in `response.incomplete`.
    pub ends_with_incomplete: bool,
    pub writes_reasoning_as: &'static str,
    pub reads_reasoning_as: &'static [&'static str],
    /// Its reasoning parser sees no prefill.
    pub parser_is_blind: bool,
    /// A release from before forced ids, which ignores them.
    pub ignores_ids: bool,
    /// Its operator's template puts this after each message.
    pub after_message: &'static str,
    /// What it joins a message's parts with, unless it is trtllm-serve.
    pub between_parts: &'static str,
    pub parses_reasoning: bool,
    /// Its reasoning parser starts inside reasoning whenever it can't see the prefill.
    pub starts_in_reasoning: bool,
    /// It stops at the end-of-turn token only if the request lists that.
    pub misses_end_of_turn: bool,
    /// Probes and exams get the script too.
    pub scripts_all_prompts: bool,
    state: Mutex<State>,
    resumed: Gate,
}

/// What changes while it runs.
struct State {
    script_for: Arc<dyn Fn(&Call) -> Script + Send + Sync>,
    /// With the start of the paths that get it.
    canned: Option<(&'static str, Canned)>,
    health: Health,
    /// Another release has taken its place, unnoticed, as in a pool.
    has_begun_to_ignore_ids: bool,
    cut_after_events: Option<usize>,
    requests: Vec<Request>,
    calls: Vec<Call>,
    stored: api::responses::Store,
}

/// One prompt that the model was asked to answer.
#[derive(Clone, Debug)]
pub struct Call {
    /// As it arrived, on whichever route.
    pub request: Request,
    /// As a chat request.
    pub body: Value,
    /// The prompt that the model got, before images are expanded.
    pub prompt: String,
    /// And after.
    pub ids: Vec<u32>,
    pub images: usize,
    pub is_forced: bool,
    /// The server applies a repetition penalty to it.
    pub is_penalised: bool,
    /// The part of the answer that the prompt already holds.
    pub prefix: String,
    /// The response's body, so far.
    pub sent: Vec<u8>,
    /// The proxy hung up on it.
    pub aborted: bool,
}

impl Call {
    pub fn is_nudged(&self) -> bool {
        let penalty = self.body.get("repetition_penalty").or(self.body.get("repeat_penalty"));
        penalty.is_some_and(|penalty| penalty.as_f64() > Some(1.0))
    }
}

impl MockBackend {
    /// A healthy server of [`Model::chatml`] that tells [`STORY`].
    pub fn new(dialect: Dialect) -> Self {
        Self {
            dialect,
            model: Model::chatml(),
            name: MODEL,
            owner: dialect.owner(),
            adapters: Vec::new(),
            key: None,
            entry: "",
            serves_only_chat: dialect != Dialect::Vllm,
            missing_routes: &[],
            keeps_connections: true,
            ignores_prefill: false,
            closes_thoughts: false,
            lacks_early_usage: false,
            penalties: Penalties::Honoured,
            max_prompt: usize::MAX,
            crash_code: 500,
            ends_with_incomplete: dialect == Dialect::Sglang,
            writes_reasoning_as: if dialect == Dialect::Vllm {
                "reasoning"
            } else {
                "reasoning_content"
            },
            reads_reasoning_as: match dialect {
                Dialect::Llamacpp => &["reasoning_content"],
                _ => &["reasoning_content", "reasoning"],
            },
            parser_is_blind: false,
            ignores_ids: false,
            after_message: "",
            between_parts: "",
            parses_reasoning: true,
            starts_in_reasoning: false,
            misses_end_of_turn: false,
            scripts_all_prompts: false,
            state: Mutex::new(State {
                script_for: Arc::new(|_| Script::of(STORY)),
                canned: None,
                health: Health::Passes,
                has_begun_to_ignore_ids: false,
                cut_after_events: None,
                requests: Vec::new(),
                calls: Vec::new(),
                stored: Default::default(),
            }),
            resumed: Gate::default(),
        }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn script(self, script: Script) -> Self {
        self.script_by(move |_| script.clone())
    }

    pub fn script_by(self, script_for: impl Fn(&Call) -> Script + Send + Sync + 'static) -> Self {
        self.state().script_for = Arc::new(script_for);
        self
    }

    pub fn start(self) -> RunningBackend {
        let running = self.down();
        running.come_up();
        running
    }

    /// On a port that another process has reserved.
    pub fn start_at(self, address: SocketAddr) -> RunningBackend {
        let running = RunningBackend::new(self, Port::at(address));
        running.come_up();
        running
    }

    /// It has its port, and refuses connections.
    pub fn down(self) -> RunningBackend {
        RunningBackend::new(self, Port::reserve())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}
