//! One inference server: how to reach it, how it is doing, and what is known about it.

mod client;
mod fleet;
mod health;
mod machine;
pub mod pool;
mod profile;

use std::ops::Deref;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use arc_swap::ArcSwap;
use http::{HeaderMap, Request};
use plumbline_config::{Dialect, Mode, Role};
use tokio::sync::Notify;

pub use client::{HttpClient, Received, Reply, SendError, describe, read_all};
pub use fleet::Fleet;
pub use health::monitor;
pub use machine::{Condition, Event, Health, Order, State};
pub use profile::{Prober, Profile, identify};

use crate::body::Body;
use crate::chat::{self, ChatRequest};
use crate::court::Record;
use crate::headers;
use crate::lock::lock;
use crate::rollout::PhaseCell;
use crate::shared::Error;

/// For a prompt that the backend has just seen, and so most likely has in its cache.
pub const PREFILL_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Backend {
    pub config: plumbline_config::Backend,
    client: HttpClient,
    /// Whether failing an exam keeps it from traffic.
    exams_count: bool,
    life: Arc<Life>,
}

/// What is known of one server. It lasts through reloads that keep its name, URL and revision.
pub struct Life {
    /// No other backend of this process has had it.
    pub id: usize,
    /// How its rollout stands, if it is a canary.
    pub phase: PhaseCell,
    /// A packed [`Health`].
    health: AtomicU8,
    changed: Notify,
    /// Asks the monitor to look again now.
    recheck: Notify,
    profile: ArcSwap<Profile>,
    tally: Mutex<Tally>,
    record: Mutex<Record>,
    in_flight: AtomicUsize,
    /// The number of its latest lease, among those of all backends.
    last_lease: AtomicU64,
}

impl Life {
    fn new(config: &plumbline_config::Backend) -> Self {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        let profile = Profile { dialect: config.dialect, ..Profile::default() };
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            phase: PhaseCell::default(),
            health: AtomicU8::new(Health::default().pack()),
            changed: Notify::new(),
            recheck: Notify::new(),
            profile: ArcSwap::from_pointee(profile),
            tally: Mutex::default(),
            record: Mutex::default(),
            in_flight: AtomicUsize::new(0),
            last_lease: AtomicU64::new(0),
        }
    }
}

impl Deref for Backend {
    type Target = Life;

    fn deref(&self) -> &Life {
        &self.life
    }
}

/// The counts that `/status` shows.
#[derive(Default)]
pub struct Tally {
    pub answers: u64,
    pub loops: u64,
    pub failures: u64,
    pub takeovers: u64,
    pub prompt_mismatches: u64,
    pub first_token_checks: u64,
    pub first_token_mismatches: u64,
    pub last_noise: Option<f64>,
    pub answer_checks: u64,
    pub answer_mismatches: u64,
    /// The kinds of prompt mismatch that have been logged since it last came up.
    pub logged: Vec<&'static str>,
}

/// Whose key goes with a request that Plumbline makes up.
#[derive(Clone, Copy)]
pub enum Sender<'a> {
    /// It is Plumbline's own business.
    Probe,
    /// It is part of answering the client that sent these headers.
    Client(&'a HeaderMap),
}

impl Backend {
    /// `before` are the backends of the configuration that this one replaces.
    fn new(
        config: plumbline_config::Backend,
        mode: Mode,
        before: &[Arc<Self>],
    ) -> Result<Self, Error> {
        let namesake = before.iter().find(|old| old.name() == config.name());
        let same = namesake.filter(|old| {
            (&old.config.url, &old.config.revision) == (&config.url, &config.revision)
        });
        let life = same.map_or_else(|| Arc::new(Life::new(&config)), |old| Arc::clone(&old.life));
        // An order is given to a name, often so that the server behind it can be replaced. But a
        // new canary starts afresh.
        if let Some(order) = namesake.and_then(|old| old.health().order)
            && same.is_none()
            && config.role != Role::Canary
        {
            life.apply(Event::Ordered(order));
        }
        let exams_count = mode == Mode::Guard && !config.pool;
        Ok(Self { client: HttpClient::new(config.tls.as_ref())?, exams_count, life, config })
    }

    pub fn name(&self) -> &str {
        self.config.name()
    }

    pub fn profile(&self) -> Arc<Profile> {
        self.profile.load_full()
    }

    pub fn set_profile(&self, profile: Profile) {
        self.profile.store(Arc::new(profile));
    }

    /// Until a server is recognised, it is taken to speak plain OpenAI.
    pub fn dialect(&self) -> Dialect {
        self.profile.load().dialect.unwrap_or(Dialect::Openai)
    }

    /// Whether it serves its own weights, with no adapter, under this name.
    pub fn is_base_name(&self, name: &str) -> bool {
        self.config.model.as_deref() == Some(name)
            || self.profile.load().base_names.iter().any(|base| base == name)
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        lock(&self.tally)
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        lock(&self.record)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Ordering::Relaxed)
    }

    /// Sends a client's request, whose URI gives the path and query.
    pub async fn forward(
        &self,
        mut request: Request<Body>,
    ) -> Result<http::Response<Received>, SendError> {
        if let Some(key) = &self.config.api_key {
            headers::set_key(request.headers_mut(), key.expose());
        }
        self.client
            .send(&self.config.url, request)
            .await
            .inspect_err(|error| self.mark_refused(error))
    }

    /// Makes a small request of Plumbline's own: a `POST` if there is a body, else a `GET`.
    pub async fn call(
        &self,
        sender: Sender<'_>,
        path: &str,
        body: Option<&ChatRequest>,
        timeout: Duration,
    ) -> Result<Reply, SendError> {
        let api_key = self.config.api_key.as_ref();
        let (mut headers, key) = match sender {
            Sender::Probe => (HeaderMap::new(), self.config.probe_key.as_ref().or(api_key)),
            Sender::Client(headers) => (headers.clone(), api_key),
        };
        self.mark_own_call(&mut headers);
        // A server may refuse an id that is still in use.
        headers.remove(headers::REQUEST_ID);
        if let Some(key) = key {
            headers::set_key(&mut headers, key.expose());
        }
        let body = body.map(ChatRequest::to_bytes);
        self.client.call(&self.config.url, path, headers, body, timeout).await
    }

    /// The size of a prompt as the backend counts it, from a request for one token.
    pub async fn prompt_tokens(&self, sender: Sender<'_>, request: &ChatRequest) -> Option<u64> {
        let reply = self.call(sender, chat::PATH, Some(request), PREFILL_TIMEOUT).await.ok()?;
        reply.json()?["usage"]["prompt_tokens"].as_u64()
    }
}

/// Counts as one request in flight on a backend for as long as it lives.
pub struct Lease(Arc<Backend>);

impl Lease {
    pub fn new(backend: Arc<Backend>) -> Self {
        static LEASES: AtomicU64 = AtomicU64::new(1);
        backend.last_lease.store(LEASES.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
        backend.in_flight.fetch_add(1, Ordering::Relaxed);
        Self(backend)
    }
}

impl Deref for Lease {
    type Target = Arc<Backend>;

    fn deref(&self) -> &Arc<Backend> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Ordering::Relaxed);
    }
}
