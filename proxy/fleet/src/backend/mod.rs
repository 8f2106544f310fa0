//! One inference server: how to reach it, how it is doing, and what is known about it.

mod checks;
pub mod pool;
mod refusals;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use http::{HeaderMap, Request};
use plumbline_config::{Config, Dialect, Mode, Role, Secret};
use plumbline_net::body::Body;
use plumbline_net::client::{HttpClient, Received, Reply, SendError};
use plumbline_net::error::Error;
use plumbline_net::flag::Flag;
use plumbline_net::headers;
use plumbline_net::offload::offload;
use plumbline_protocol::chat;
use plumbline_protocol::dialect::DialectTable;
use plumbline_protocol::json::RequestJson;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::health::{Event, Health, Order};
use crate::phase::PhaseCell;
use crate::profile::Profile;
pub use refusals::{Change, Shape};

/// For a prompt that the backend has just seen, and so most likely has in its cache.
pub const PREFILL_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Backend {
    pub config: plumbline_config::Backend,
    client: HttpClient,
    /// Whether failing an exam keeps it from traffic.
    exams_count: bool,
    pool_token: Option<Secret>,
    state: Arc<BackendState>,
}

/// A backend that differs in any of these is another server.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    url: String,
    pub revision: Option<String>,
}

/// What is known of one server. It lasts through reloads that keep its name, URL and revision.
pub struct BackendState {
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
    /// Something has shown that the profile is out of date.
    pub is_profile_doubted: AtomicBool,
    pub(crate) died_of_sampler_probes: AtomicBool,
    /// For each [`Change`], a bit for each [`Shape`] of request in which it was refused.
    refusals: [AtomicU64; 2],
    /// When it was last asked whether it is dead, and whether it was.
    last_seen_dead: tokio::sync::Mutex<Option<(Instant, bool)>>,
    /// Set while it is down, for the requests that it has open.
    pub down: Flag,
    /// It is ejected only for differing from the reference, which may be wrong.
    only_diverges: AtomicBool,
    in_flight: AtomicUsize,
    attempts: AtomicU64,
    /// The number of its latest lease, among those of all backends.
    pub(crate) last_lease: AtomicU64,
}

impl BackendState {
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
            is_profile_doubted: AtomicBool::new(false),
            died_of_sampler_probes: AtomicBool::new(false),
            refusals: Default::default(),
            last_seen_dead: Default::default(),
            down: Flag::default(),
            only_diverges: AtomicBool::new(false),
            in_flight: AtomicUsize::new(0),
            attempts: AtomicU64::new(0),
            last_lease: AtomicU64::new(0),
        }
    }
}

impl Deref for Backend {
    type Target = BackendState;

    fn deref(&self) -> &BackendState {
        &self.state
    }
}

/// Whose key goes with a request that Plumbline makes up.
#[derive(Clone, Copy)]
pub enum Credentials<'a> {
    /// It is Plumbline's own business.
    Probe,
    /// It is part of answering the client that sent these headers.
    Client(&'a HeaderMap),
}

impl Backend {
    /// `before` are the backends of the configuration that this one replaces.
    pub(crate) fn new(
        config: plumbline_config::Backend,
        Config { mode, pool_token, .. }: &Config,
        before: &[Arc<Self>],
    ) -> Result<Self, Error> {
        let namesake = before.iter().find(|old| old.name() == config.name());
        let same = namesake.filter(|old| {
            (&old.config.url, &old.config.revision) == (&config.url, &config.revision)
        });
        let state =
            same.map_or_else(|| Arc::new(BackendState::new(&config)), |old| Arc::clone(&old.state));
        let exams_count = *mode == Mode::Guard && !config.pool;
        let client = HttpClient::new(config.tls.as_ref())?;
        let backend = Self { client, exams_count, pool_token: pool_token.clone(), state, config };
        if let Some(old) = namesake
            && let Some(order) = old.health().order
        {
            backend.inherit(order, &old.identity());
        }
        Ok(backend)
    }

    pub fn identity(&self) -> Identity {
        let (url, revision) = (self.config.url.to_string(), self.config.revision.clone());
        Identity { name: self.name().to_owned(), url, revision }
    }

    /// An order is given to a name, often so that the server behind it can be replaced. But a new
    /// canary starts afresh.
    pub(crate) fn is_meant_by(&self, given_to: &Identity) -> bool {
        match self.config.role {
            Role::Canary => *given_to == self.identity(),
            _ => given_to.name == self.name(),
        }
    }

    /// Takes on an order from before a reload or restart, if it applies.
    pub(crate) fn inherit(&self, order: Order, given_to: &Identity) -> bool {
        let applies = self.is_meant_by(given_to);
        if applies {
            self.apply(Event::Ordered(order));
        }
        applies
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

    pub fn may_ask_logprobs(&self) -> bool {
        self.config.logprobs.unwrap_or(self.dialect().logprobs_are_safe())
    }

    /// Whether it serves its own weights, with no adapter, under this name.
    pub fn is_base_name(&self, name: &str) -> bool {
        self.config.model.as_deref() == Some(name)
            || self.profile.load().base_names.iter().any(|base| base == name)
    }

    /// Says what its ejection rests on.
    pub fn set_only_diverges(&self, only_diverges: bool) {
        self.only_diverges.store(only_diverges, Ordering::Release);
    }

    pub(crate) fn only_diverges(&self) -> bool {
        self.only_diverges.load(Ordering::Acquire)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Ordering::Relaxed)
    }

    /// How many of the clients' requests it has been sent, to answer or to rescue.
    pub fn attempts(&self) -> u64 {
        self.attempts.load(Ordering::Relaxed)
    }

    /// When a connection to it last had to wait for the proxy's own files, ports or memory.
    pub fn last_shortage(&self) -> Option<Instant> {
        self.client.last_shortage()
    }

    /// If so, a question that went unanswered since `start` may never have been asked.
    pub fn was_short_since(&self, start: Instant) -> bool {
        self.last_shortage().is_some_and(|at| at >= start)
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
        credentials: Credentials<'_>,
        path: &str,
        body: Option<&RequestJson>,
        timeout: Duration,
    ) -> Result<Reply, SendError> {
        let api_key = self.config.api_key.as_ref();
        let (mut headers, key) = match credentials {
            Credentials::Probe => (HeaderMap::new(), self.config.probe_key.as_ref().or(api_key)),
            Credentials::Client(headers) => (headers.clone(), api_key),
        };
        self.mark_own_call(&mut headers);
        // A server may refuse an id that is still in use.
        headers.remove(headers::REQUEST_ID);
        let is_stream = body.is_some_and(|body| body.uses("stream"));
        let wanted = if is_stream { "text/event-stream" } else { "*/*" };
        headers.insert(http::header::ACCEPT, http::HeaderValue::from_static(wanted));
        if let Some(key) = key {
            headers::set_key(&mut headers, key.expose());
        }
        let body = match body.cloned() {
            Some(body) => Some(offload(body.size(), move || body.to_bytes()).await),
            None => None,
        };
        self.client.call(&self.config.url, path, headers, body, timeout).await
    }

    /// The size of a prompt as the backend counts it, from a request for one token.
    pub async fn prompt_tokens(
        &self,
        credentials: Credentials<'_>,
        request: &RequestJson,
    ) -> Option<u64> {
        let reply =
            self.call(credentials, chat::PATH, Some(request), PREFILL_TIMEOUT).await.ok()?;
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
        backend.attempts.fetch_add(1, Ordering::Relaxed);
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
