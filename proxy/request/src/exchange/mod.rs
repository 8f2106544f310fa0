//! One guarded request, from its plan to its last byte.

mod canonical;
pub mod force;
mod kept;
mod outgoing;
mod trace;
mod translate;

use std::sync::Arc;

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, EXPECT, HOST};
use http::request::Parts;
use http::{HeaderMap, Uri};
use parking_lot::Mutex;
use plumbline_config::Plan;
use plumbline_fleet::backend::{Backend, Credentials};
use plumbline_fleet::generation::Generation;
use plumbline_metrics::Metrics;
use plumbline_net::headers;
use plumbline_protocol::api::Api;
use plumbline_protocol::defect::{self, Expected};
use plumbline_protocol::dialect::Support;
use plumbline_protocol::format::AnswerContext;
use plumbline_protocol::request::ParsedRequest;
use tokio::time::Instant;

pub use canonical::has_own_ids;
pub use kept::KeptExchange;
pub use outgoing::{Outgoing, Overrides};
pub use translate::CannotMove;

use crate::process::Process;
use crate::span::Span;
use canonical::Canonical;

/// A longer `x-request-id` is not taken into the logs.
const MAX_ID_BYTES: usize = 128;

pub struct Exchange {
    pub process: Arc<Process>,
    pub generation: Arc<Generation>,
    /// The client's `x-request-id`, or one made up for the logs.
    pub id: String,
    trace_id: Option<String>,
    pub span: Span,
    /// When the whole request had been read.
    pub arrived: Instant,
    pub api: &'static dyn Api,
    pub request: Arc<ParsedRequest>,
    pub plan: Plan,
    pub placement: Placement,
    /// What the guard may find repeated in the answer.
    pub prompt_text: plumbline_guard::Prompt,
    /// What the answer is checked against.
    pub expected: Expected,
    /// llm-d has picked a pod for its prefill.
    has_prefill_pod: bool,
    /// Set by [`Exchange::canonicalize`], if this request can be rendered.
    canonical: Option<Canonical>,
    uri: Uri,
    headers: HeaderMap,
    /// The backend of each request that has been sent.
    sent_to: Mutex<Vec<usize>>,
}

/// Which backend gets a request first.
#[derive(Clone)]
pub enum Placement {
    /// The fittest.
    Any,
    /// It was drawn for the canary.
    Canary,
    /// The one that has the stored state that it refers to, and no other.
    Pinned(Arc<Backend>),
}

impl Exchange {
    pub fn new(
        process: Arc<Process>,
        generation: Arc<Generation>,
        arrived: Instant,
        head: Parts,
        api: &'static dyn Api,
        mut request: ParsedRequest,
        plan: Plan,
    ) -> Self {
        let Parts { uri, mut headers, .. } = head;
        headers::remove_hop_by_hop(&mut headers);
        // The body may be edited, and the guard can't read a compressed answer.
        for name in [HOST, CONTENT_LENGTH, EXPECT, ACCEPT_ENCODING] {
            headers.remove(name);
        }
        let given = headers.get(headers::REQUEST_ID).and_then(|id| id.to_str().ok());
        let id = (given.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len())))
            .map_or_else(|| format!("{:016x}", fastrand::u64(..)), str::to_owned);
        Self {
            process,
            generation,
            id,
            trace_id: trace::id_in(&headers).map(str::to_owned),
            span: Span::default(),
            arrived,
            api,
            prompt_text: std::mem::take(&mut request.text).into_prompt(),
            expected: Expected::new(request.original_json().unwrap_or(&request.chat).clone()),
            request: Arc::new(request),
            plan,
            placement: Placement::Any,
            has_prefill_pod: headers.keys().any(|name| name.as_str().contains("-prefiller-")),
            canonical: None,
            uri,
            headers,
            sent_to: Mutex::default(),
        }
    }

    /// Makes `span` this request's, and says in it what the request is.
    pub fn set_span(&mut self, span: Span) {
        self.trace_id = span.trace_id().or(self.trace_id.take());
        span.set("gen_ai.operation.name", self.operation());
        span.set_name("gen_ai.request.model", &self.request.info.model);
        span.set_name("plumbline.request_id", &self.id);
        self.plan.client.iter().for_each(|name| span.set_name("plumbline.client", name));
        self.span = span;
    }

    /// What OpenTelemetry's GenAI conventions call it, where they have a word.
    pub(crate) fn operation(&self) -> &'static str {
        match self.api.label() {
            "responses" | "messages" => "chat",
            "completions" => "text_completion",
            label => label,
        }
    }

    /// Its route, without any query.
    pub fn path(&self) -> &str {
        self.uri.path()
    }

    pub fn metrics(&self) -> &Metrics {
        &self.process.metrics
    }

    /// For the log.
    pub fn trace_id(&self) -> Option<&str> {
        self.trace_id.as_deref()
    }

    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    /// For requests that help to answer this one.
    pub fn credentials(&self) -> Credentials<'_> {
        Credentials::Client(&self.headers)
    }

    pub fn pinned_to(&self) -> Option<&Arc<Backend>> {
        match &self.placement {
            Placement::Pinned(backend) => Some(backend),
            Placement::Any | Placement::Canary => None,
        }
    }

    /// Runs `check` with all that the answer is held to.
    pub fn with_checks<T>(&self, check: impl FnOnce(defect::Context<'_>) -> T) -> T {
        let model = self.generation.model.as_deref();
        let is_special = |word: &str| model.is_some_and(|model| model.is_control_token(word));
        check(defect::Context {
            expected: &self.expected,
            checks: &self.plan.guard.checks,
            prompt: &self.prompt_text,
            is_special: &is_special,
        })
    }

    /// Whether the same backend may well give another answer if it is asked again.
    pub fn is_sampled(&self, backend: &Backend) -> bool {
        let request = self.request.original_json().unwrap_or(&self.request.chat);
        let is_seeded = request.get::<i64>("seed").is_some_and(|seed| seed >= 0)
            && backend.profile().sampler.seed != Support::Ignored;
        request.get("temperature") != Some(0.0) && request.get("top_k") != Some(1) && !is_seeded
    }

    pub fn answer_context(&self) -> AnswerContext {
        AnswerContext {
            request: Arc::clone(&self.request),
            request_id: self.id.clone(),
            dialect: self.generation.fleet.written_for().dialect(),
        }
    }
}
