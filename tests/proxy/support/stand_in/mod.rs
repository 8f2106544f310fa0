//! Strict stand-ins for the inference servers, written from their sources.
//!
//! A request takes a real server's way: `prompt` checks and flattens it, `script` is the model,
//! `parser` turns its tokens into deltas, and `wire` writes those in the server's own shape.

mod parser;
mod prompt;
mod script;
mod socket;
mod wire;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

pub use script::{Fault, Script};

use super::{CHAT, MODEL, Model, QUESTION, Reply, STORY, send};
pub use socket::Port;
use socket::{Request, Wire};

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

type Director = Arc<dyn Fn(&Call) -> Script + Send + Sync>;

/// How a server is set up. Change fields with [`StandIn::with`].
pub struct StandIn {
    pub dialect: Dialect,
    pub model: Model,
    pub name: &'static str,
    pub owner: &'static str,
    pub adapters: Vec<&'static str>,
    pub key: Option<&'static str>,
    /// More lines for its `[[backends]]` entry.
    pub entry: &'static str,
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
    /// Whether a prompt that isn't the test's own is directed too.
    pub directs_all: bool,
    director: Mutex<Director>,
    canned: Mutex<Option<Canned>>,
    requests: Mutex<Vec<Request>>,
    calls: Mutex<Vec<Call>>,
    gate: AtomicBool,
}

/// One chat request that a stand-in accepted.
#[derive(Clone, Debug)]
pub struct Call {
    pub request: Request,
    pub body: Value,
    /// The prompt that the model got, before images are expanded.
    pub prompt: String,
    /// And after.
    pub ids: Vec<u32>,
    pub images: usize,
    pub is_forced: bool,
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

/// A fixed response for every request that has the header `x-canned`.
#[derive(Clone)]
pub struct Canned {
    pub status: u16,
    pub content_type: String,
    pub body: Vec<u8>,
    pub piece: usize,
}

impl StandIn {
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
            ignores_ids: false,
            after_message: "",
            between_parts: "",
            parses_reasoning: true,
            starts_in_reasoning: false,
            misses_end_of_turn: false,
            directs_all: false,
            director: Mutex::new(Arc::new(|_| Script::of(STORY))),
            canned: Mutex::default(),
            requests: Mutex::default(),
            calls: Mutex::default(),
            gate: AtomicBool::new(false),
        }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn says(self, script: Script) -> Self {
        self.decides(move |_| script.clone())
    }

    pub fn decides(self, director: impl Fn(&Call) -> Script + Send + Sync + 'static) -> Self {
        Self { director: Mutex::new(Arc::new(director)), ..self }
    }

    pub fn start(self) -> Running {
        let running = self.down();
        running.come_up();
        running
    }

    /// On a port that another process has reserved.
    pub fn start_at(self, address: std::net::SocketAddr) -> Running {
        let running = Running { server: Arc::new(self), port: Port::at(address) };
        running.come_up();
        running
    }

    /// It has its port, and refuses connections.
    pub fn down(self) -> Running {
        Running { server: Arc::new(self), port: Port::reserve() }
    }

    fn handle(&self, request: Request, wire: &mut Wire) -> io::Result<()> {
        self.requests.lock().unwrap().push(request.clone());
        let canned = self.canned.lock().unwrap().clone();
        if let Some(canned) = canned.filter(|_| request.headers.contains_key("x-canned")) {
            wire.piece = canned.piece;
            return wire.reply(canned.status, &canned.content_type, &canned.body);
        }
        let bearer = self.key.map(|key| format!("Bearer {key}"));
        let is_let_in = bearer.is_none() || request.headers.get("authorization") == bearer.as_ref();
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let answer = match request.path.split('?').next().unwrap() {
            path if path.starts_with("/v1") && !is_let_in => Err((401, "Unauthorized".into())),
            "/health" => Ok(json!({})),
            "/v1/models" => Ok(self.listing()),
            CHAT => match self.accept(request, body) {
                Ok(call) => return self.generate(call, wire),
                Err(refusal) => Err(refusal),
            },
            path => self.read_back(path, &body),
        };
        let (status, json) = match answer {
            Ok(json) => (200, json),
            Err((status, message)) => (status, self.error(status, &message)),
        };
        wire.reply(status, "application/json", json.to_string().as_bytes())
    }

    fn listing(&self) -> Value {
        let entry = |id: &str, parent: Option<&str>| json!({"id": id, "object": "model", "owned_by": self.owner, "root": id, "parent": parent});
        let mut models = vec![entry(self.name, None)];
        models.extend(self.adapters.iter().map(|adapter| entry(adapter, Some(self.name))));
        json!({"object": "list", "data": models})
    }

    fn generate(&self, call: Call, wire: &mut Wire) -> io::Result<()> {
        // The proxy asks for one token of a prompt when it wants no more than its size.
        let is_count = call.body["max_tokens"] == 1 && call.body["stream"] != true;
        let is_own = call.prompt.contains(QUESTION) && !is_count;
        let director = Arc::clone(&self.director.lock().unwrap());
        let script = match is_own || self.directs_all {
            true => director(&call),
            false => Script::of("That would be Paris, I believe."),
        };
        let number = is_own.then(|| {
            let mut calls = self.calls.lock().unwrap();
            calls.push(call.clone());
            calls.len() - 1
        });
        wire::Response { server: self, call: &call, number, wire }.send(&script)
    }
}

pub struct Running {
    server: Arc<StandIn>,
    port: Port,
}

impl Running {
    pub fn url(&self) -> String {
        format!("http://{}", self.port.address)
    }

    pub fn entry(&self) -> &str {
        self.server.entry
    }

    pub fn come_up(&self) {
        let server = Arc::clone(&self.server);
        self.port.open(move |request, wire| server.handle(request, wire));
    }

    pub fn crash(&self) {
        self.port.close();
    }

    pub fn now_says(&self, script: Script) {
        *self.server.director.lock().unwrap() = Arc::new(move |_| script.clone());
    }

    pub fn can(&self, canned: Canned) {
        *self.server.canned.lock().unwrap() = Some(canned);
    }

    /// What a client gets without the proxy.
    pub fn chat(&self, request: &Value) -> Reply {
        send("POST", &format!("{}{CHAT}", self.url()), &[], &request.to_string()).finish()
    }

    /// Ends every [`Fault::Stall`], now and from now on.
    pub fn go_on(&self) {
        self.server.gate.store(true, Ordering::SeqCst);
    }

    /// The requests that asked [`QUESTION`] and wanted an answer.
    pub fn calls(&self) -> Vec<Call> {
        self.server.calls.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn last_call(&self) -> Call {
        self.server.calls.lock().unwrap().last().expect("the backend was never asked").clone()
    }

    /// Every request, probes included.
    pub fn requests(&self) -> Vec<Request> {
        self.server.requests.lock().unwrap().clone()
    }
}
