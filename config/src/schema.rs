//! The file's sections and their defaults. The comments on keys are written for operators: they
//! become the JSON schema and the reference in `docs/configuration.md`.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::Backend;
use crate::read::Source;
use crate::rules::Rule;
use crate::values::{self, BaseUrl, Fraction, ListenAddress, Secret};
use crate::{ClientKey, ClientTls, Limits, Rollout, ServerTls, Shutdown};

/// Everything that `plumbline serve` can be told.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "Plumbline's configuration")]
#[non_exhaustive]
pub struct Config {
    /// The file's format.
    pub(crate) version: u32,
    /// How much the proxy may do.
    pub mode: Mode,
    /// Where clients connect. A change needs a restart.
    pub listen: ListenAddress,
    /// Where `/ui`, `/metrics`, `/healthz`, `/readyz` and `/status` are served. A change needs a restart.
    pub admin: ListenAddress,
    /// The token for the admin routes that change something, or show users' text.
    pub admin_token: Option<Secret>,
    /// TLS on the clients' listener.
    pub tls: Option<ServerTls>,
    /// How much the proxy takes in.
    pub limits: Limits,
    /// What follows SIGTERM.
    pub shutdown: Shutdown,
    /// If any are listed, a client must present one. Otherwise the backends decide who gets in. With a `name`
    /// beside `key`, `env` or `file`, rules can test it as `client`, and incidents show it.
    pub client_keys: Vec<ClientKey>,
    /// The secret by which the members of a [pool](security.md#pools) know each other's requests. It
    /// is sent to the backends that have `pool = true`.
    pub pool_token: Option<Secret>,
    /// The model that the backends serve. Without it there is only the guard and failover.
    pub model: Option<Model>,
    /// The inference servers, in order of preference within their role.
    pub backends: Vec<Backend>,
    /// Finding [loops and broken answers](guard.md), and [rescuing](rescue.md) them.
    pub guard: Guard,
    /// Checking and forcing [prompts](prompts.md#checking-and-enforcing).
    pub canonicalize: Canonicalize,
    /// [Comparing backends](verdicts.md) with [the reference](reference.md).
    pub shadow: Shadow,
    /// Examining backends before they get traffic.
    pub admission: Admission,
    /// The folder for incidents, orders and a rollout's state, which replicas may share. Without it they
    /// are lost in a restart. A change needs a restart.
    pub state_dir: Option<PathBuf>,
    /// What is kept of incidents.
    pub incidents: Incidents,
    /// How a canary earns its promotion.
    pub rollout: Rollout,
    /// Settings for the requests that meet a condition. Later rules override earlier ones.
    pub(crate) rules: Vec<Rule>,
    #[serde(skip)]
    pub(crate) source: Source,
    #[serde(skip)]
    pub(crate) files: Vec<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            version: 1,
            mode: Mode::default(),
            listen: ListenAddress::loopback(8080),
            admin: ListenAddress::loopback(9090),
            client_keys: Vec::new(),
            model: None,
            backends: Vec::new(),
            guard: Guard::default(),
            canonicalize: Canonicalize::default(),
            shadow: Shadow::default(),
            rules: Vec::new(),
            state_dir: None,
            admission: Admission::default(),
            incidents: Incidents::default(),
            rollout: Rollout::default(),
            admin_token: None,
            pool_token: None,
            tls: None,
            limits: Limits::default(),
            shutdown: Shutdown::default(),
            source: Source::default(),
            files: Vec::new(),
        }
    }
}

/// How much the proxy may do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Everything.
    #[default]
    Guard,
    /// Alter, hold, retry and eject nothing, and count what was seen.
    Observe,
    /// Only relay, to the backends that the rules allow.
    Bypass,
}

/// The model that the backends serve.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Model {
    /// A Hugging Face id or a folder. The proxy itself loads only tokenizer and config files.
    pub source: String,
    /// The branch, tag or commit of a Hugging Face id.
    pub revision: Option<String>,
    /// Other names that clients call it by. The name that the first serving backend lists counts too.
    #[serde(default)]
    pub names: Vec<String>,
    /// The chat template file that the servers were given in place of the model's own.
    pub template: Option<PathBuf>,
    /// The default template variables that the servers were given.
    #[serde(default)]
    pub template_kwargs: serde_json::Map<String, serde_json::Value>,
    /// What the servers change in the model's config.json, as with vLLM's `--hf-overrides`.
    #[serde(default)]
    pub config_overrides: serde_json::Map<String, serde_json::Value>,
    /// A [model profile](prompts.md#model-profiles), by its built-in name or its path.
    pub profile: Option<String>,
    /// Read the model's files once a serving backend is up, and not at start: for a sidecar whose
    /// engine downloads them. While they can't be read, prompts and logits go unchecked.
    #[serde(default)]
    pub deferred: bool,
}

/// Loop detection and rescue.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Guard {
    /// What a loop leads to.
    pub on_loop: OnLoop,
    /// The longest that repeating text waits before it goes out anyway. Without it, the hold is measured in text.
    #[serde(deserialize_with = "values::some_duration")]
    #[schemars(with = "Option<values::Time>")]
    pub max_hold: Option<Duration>,
    /// Whether a proven loop is steered onto other words, before it is ended.
    pub nudge: bool,
    /// The longest that a stream's tool calls, or text that looks broken, wait for the answer's finish.
    #[serde(deserialize_with = "values::duration")]
    #[schemars(with = "values::Time")]
    pub max_call_hold: Duration,
    /// Whether non-streaming requests are streamed from the backend, so that loops stop early.
    pub stream_upstream: bool,
    /// The silence before a stream's first token that counts as a failure.
    #[serde(deserialize_with = "values::some_duration")]
    #[schemars(with = "Option<values::Time>")]
    pub first_token_timeout: Option<Duration>,
    /// The silence after its first token that counts as one. Tool parsers can be silent for minutes.
    #[serde(deserialize_with = "values::some_duration")]
    #[schemars(with = "Option<values::Time>")]
    pub stall_timeout: Option<Duration>,
    /// The failed attempts at a rescue that each request pays for.
    pub retry_budget: Fraction,
    /// How many of those can be saved up.
    pub retry_burst: u32,
    /// What is done about each kind of broken answer.
    pub checks: crate::Checks,
}

impl Default for Guard {
    fn default() -> Self {
        Self {
            on_loop: OnLoop::Failover,
            max_hold: None,
            nudge: true,
            max_call_hold: Duration::from_secs(10),
            stream_upstream: false,
            first_token_timeout: None,
            stall_timeout: None,
            retry_budget: Fraction(0.1),
            retry_burst: 32,
            checks: crate::Checks::default(),
        }
    }
}

/// What a loop leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnLoop {
    /// Ask another backend on suspicion; steer or end the answer on proof.
    Failover,
    /// End the answer on proof.
    Stop,
    /// Count it.
    Observe,
    /// Don't look for loops.
    Off,
}

/// Checking and forcing prompts.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Canonicalize {
    /// When the canonical ids are sent.
    pub mode: CanonicalizeMode,
    /// Whether a mismatch's log line may quote the tokens around it, in a prompt or an answer.
    pub log_text: bool,
}

/// When the canonical ids are sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CanonicalizeMode {
    /// Where a model profile or a known fault of the server calls for it.
    #[default]
    Auto,
    /// Wherever the backend takes them.
    Enforce,
    /// Never, but differences are reported.
    Verify,
    /// Never, and nothing is compared.
    Off,
}

/// Comparing backends with the reference.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Shadow {
    /// The share of requests that is scored. At 0, rescued ones aren't scored either.
    pub sample: Fraction,
    /// A running `plumbline reference`, or a trusted vLLM. Without it `serve` starts a reference
    /// once a serving backend is up, and restarts it if it dies.
    pub url: Option<BaseUrl>,
    /// The key for that URL.
    pub key: Option<Secret>,
    /// TLS to that URL.
    pub tls: Option<ClientTls>,
    /// The longest prompt and answer that is scored. By default 2,048 for a vLLM, else unlimited.
    pub max_tokens: Option<usize>,
    /// How many of an answer's tokens are scored.
    pub max_answer_tokens: usize,
    /// The probes that a backend may be sent, as a share of its requests.
    pub probe_share: Fraction,
    /// Whether a confirmed conviction takes a backend out of service.
    pub eject: bool,
    /// Where the reference that `serve` starts runs.
    pub device: Device,
    /// How precisely it computes on a GPU. By default, `"exact"`.
    pub precision: Option<Precision>,
    /// The most GPU memory that it uses.
    #[serde(deserialize_with = "values::some_size")]
    #[schemars(with = "Option<values::Size>")]
    pub gpu_memory: Option<u64>,
    /// The most page-locked host memory that it uses.
    #[serde(deserialize_with = "values::some_size")]
    #[schemars(with = "Option<values::Size>")]
    pub pinned_memory: Option<u64>,
    /// The largest share of the GPU's time that it takes.
    pub gpu_share: Fraction,
}

impl Default for Shadow {
    fn default() -> Self {
        Self {
            sample: Fraction(0.01),
            url: None,
            key: None,
            tls: None,
            max_tokens: None,
            max_answer_tokens: 4096,
            probe_share: Fraction(0.05),
            eject: true,
            device: Device::Auto,
            precision: None,
            gpu_memory: Some(3 << 30),
            pinned_memory: None,
            gpu_share: Fraction(0.05),
        }
    }
}

/// Examining backends before they get traffic.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Admission {
    /// Whether a new or restarted backend is examined.
    pub enabled: bool,
    /// How long an ejected backend waits for its next exam. Each failure doubles it, up to an hour.
    #[serde(deserialize_with = "values::duration")]
    #[schemars(with = "values::Time")]
    pub retry: Duration,
    /// Whether `/readyz` fails when the serving backends are ejected for divergence alone.
    pub divergence_fails_readiness: bool,
}

impl Default for Admission {
    fn default() -> Self {
        Self { enabled: true, retry: Duration::from_secs(60), divergence_fails_readiness: false }
    }
}

/// What is kept of incidents.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Incidents {
    /// The most that they take together. The oldest of the commonest kind make room.
    #[serde(deserialize_with = "values::size")]
    #[schemars(with = "values::Size")]
    pub max_size: u64,
    /// Whether they hold the user's request and its answers, so that they can be read and replayed.
    pub keep_requests: bool,
}

impl Default for Incidents {
    fn default() -> Self {
        Self { max_size: 64 << 20, keep_requests: false }
    }
}

/// Where the reference runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    /// On a GPU if there is one.
    Auto,
    /// On the CPU.
    Cpu,
    /// On a GPU, or not at all.
    Cuda,
}

/// How precisely the reference computes on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// In bf16.
    Fast,
    /// To fp32's grade.
    Exact,
}
