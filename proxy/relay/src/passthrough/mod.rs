//! Relays a request without guarding its answer. It moves on only from a backend that has had none of it.

mod held;
mod upload;

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, TE, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use plumbline_config::{Limits, Mode, Role};
use plumbline_fleet::backend::{Backend, Lease};
use plumbline_fleet::generation::Generation;
use plumbline_metrics::Metrics;
use plumbline_net::body::{self, ApiError, Body, Response};
use plumbline_net::client::{NewConnection, Received, SendError};
use plumbline_net::headers;
use plumbline_net::listener::Limit;
use plumbline_net::memory::MemoryBudget;
use plumbline_net::offload::offload;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::routes::{Affinity, Route};
use tower::BoxError;

use held::Held;
use upload::Progress;

/// A repeatable request of up to this size is held, so that it can use a connection that is open and
/// be sent again if that turns out to be closing. Beside a larger one, a new connection costs little.
const SMALL_BODY_BYTES: u64 = 1 << 20;

/// Why a relayed request has no response from a backend.
pub enum Failure {
    Past(Limit),
    /// Its body broke off.
    Client(BoxError),
    Backend(SendError),
}

impl Failure {
    pub fn into_response(self, limits: &Limits, metrics: &Metrics) -> Response {
        match self {
            Self::Past(limit) => {
                metrics.refusals.count([limit.name()]);
                limit.response(limits)
            }
            Self::Client(error) => {
                let message = format!("cannot read the request body: {error}");
                ApiError::new(StatusCode::BAD_REQUEST, "unreadable_body", message).into_response()
            }
            Self::Backend(error) => error.to_api_error().into_response(),
        }
    }
}

/// What relaying one request takes.
pub struct Passthrough<'a> {
    pub memory: &'a Arc<MemoryBudget>,
    pub generation: &'a Generation,
    pub metrics: &'a Metrics,
    pub route: &'a Route,
    pub mode: Mode,
}

impl Passthrough<'_> {
    /// Takes a body into memory because it has to be read. `None` if it is too large for that.
    pub async fn hold(&self, body: &mut Body) -> Result<Option<Bytes>, Failure> {
        let limits = &self.generation.config.limits;
        match held::hold(self.memory, limits, body, MemoryBudget::largest_body(limits)).await? {
            Held::Whole(bytes) => Ok(Some(bytes)),
            Held::Streamed => Ok(None),
            Held::NoRoom => Err(Failure::Past(Limit::BufferedSize)),
        }
    }

    /// Sends a request to the first of `backends` that takes a connection.
    pub async fn forward(
        &self,
        backends: &[Arc<Backend>],
        request: Request<Body>,
    ) -> Result<Response, Failure> {
        let (mut head, mut body) = request.into_parts();
        let client_upgrade = head.extensions.remove::<OnUpgrade>();
        let takes_trailers = headers::lists(&head.headers, &TE, "trailers");
        keep_upgrade(&mut head.headers, client_upgrade.is_some());
        // Trailers are relayed, so we can say for our hop what the client said for its own.
        if takes_trailers {
            head.headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        if body.is_end_stream() {
            body = body::full(Bytes::new());
        } else if self.route.is_repeatable() && self.route.has_known_body() {
            let limits = &self.generation.config.limits;
            held::hold(self.memory, limits, &mut body, SMALL_BODY_BYTES).await?;
        }

        let (mut unsent, mut refusal) = (Some(body), String::new());
        for backend in backends {
            let Some(body) = unsent.take() else { break };
            let (lease, copy) = (Lease::new(Arc::clone(backend)), body.try_clone());
            let mut response = match self.send(backend, head.clone(), body, &mut unsent).await {
                Err(Failure::Backend(SendError::Refused(why))) => {
                    refusal = why;
                    continue;
                }
                sent => sent?,
            };
            if response.status() == StatusCode::TOO_MANY_REQUESTS
                && let Some(second) = self.after_rate_limit(backend, backends, &head, copy).await
            {
                return Ok(second);
            }
            return Ok(match client_upgrade {
                Some(client) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                    tokio::spawn(tunnel(client, hyper::upgrade::on(&mut response), lease));
                    keep_upgrade(response.headers_mut(), true);
                    response.map(body::boxed)
                }
                _ => relay(response, lease),
            });
        }
        Err(Failure::Backend(SendError::Refused(refusal)))
    }

    /// Another serving backend's response to a request that `first` has answered with 429, if it is a success.
    async fn after_rate_limit(
        &self,
        first: &Backend,
        backends: &[Arc<Backend>],
        head: &Parts,
        body: Option<Body>,
    ) -> Option<Response> {
        let may_move = self.route.is_repeatable() && self.route.affinity() == Affinity::None;
        let fleet = &self.generation.fleet;
        let other = backends.iter().find(|it| it.id != first.id && fleet.takes_overflow(it))?;
        let (body, lease) = (body.filter(|_| may_move)?, Lease::new(Arc::clone(other)));
        let sent = self.send(other, head.clone(), body, &mut None).await;
        let response = sent.ok().filter(|response| response.status().is_success());
        let result = if response.is_some() { "answered" } else { "refused" };
        self.metrics.rate_limit_retries.count([first.name(), result]);
        Some(relay(response?, lease))
    }

    /// Leaves the body in `unsent` if another backend can still have all of it.
    async fn send(
        &self,
        backend: &Backend,
        mut head: Parts,
        mut body: Body,
        unsent: &mut Option<Body>,
    ) -> Result<http::Response<Received>, Failure> {
        let Generation { config, fleet, .. } = self.generation;
        let alias = (backend.config.model.as_ref())
            .filter(|_| self.mode == Mode::Guard && self.route.has_known_body());
        // A pool that stands by may lead back here, and must then be asked again.
        if alias.is_some() || (backend.config.pool && fleet.role_of(backend) != Role::Serve) {
            self.hold(&mut body).await?;
        }
        // Only a request that may be sent twice can risk a connection that the server is closing.
        if !(self.route.is_repeatable() && matches!(body, Body::Whole(_))) {
            head.extensions.insert(NewConnection);
        }

        if let Body::Whole(mut bytes) = body {
            *unsent = Some(body::full(bytes.clone()));
            if let Some(alias) = alias
                && let Some(renamed) = self.with_model(bytes.clone(), alias).await
            {
                head.headers.insert(CONTENT_LENGTH, renamed.len().into());
                bytes = self.memory.count(renamed);
            }
            let sent = backend.forward_whole(Request::from_parts(head, bytes)).await;
            return sent.map_err(Failure::Backend);
        }
        let (body, watch) = upload::watch(body, config.limits.body_timeout);
        let sent = backend.forward_streamed(Request::from_parts(head, body)).await;
        sent.map_err(|error| match watch.finish() {
            Progress::Stalled => Failure::Past(Limit::BodyTimeout),
            Progress::Begun => Failure::Backend(error),
            Progress::Untouched(body) => {
                *unsent = Some(body);
                Failure::Backend(error)
            }
        })
    }

    /// The body with a backend's own name for the model, if that is the model that it asks for.
    async fn with_model(&self, body: Bytes, alias: &str) -> Option<Bytes> {
        let size = body.len();
        let mut request = offload(size, move || RequestJson::parse(body)).await?;
        let name: String = request.get("model")?;
        if name == alias || !self.generation.may_use_alias(&name) {
            return None;
        }
        request.set("model", alias);
        Some(offload(size, move || request.to_bytes()).await)
    }
}

/// Hands a backend's response to the client. The backend counts as busy until it has been read.
pub fn relay<B>(mut response: http::Response<B>, lease: Lease) -> Response
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    headers::remove_hop_by_hop(response.headers_mut());
    response.map(|incoming| {
        body::boxed(incoming.map_frame(move |frame| {
            let _busy = &lease;
            frame
        }))
    })
}

/// Drops the hop-by-hop headers, apart from those of a protocol switch such as WebSocket's.
fn keep_upgrade(headers: &mut HeaderMap, is_upgrade: bool) {
    let protocol = headers.get(UPGRADE).cloned();
    headers::remove_hop_by_hop(headers);
    // A switch to HTTP/2 would carry later requests past the guard and the key check.
    if let Some(protocol) =
        protocol.filter(|name| is_upgrade && name.as_bytes().eq_ignore_ascii_case(b"websocket"))
    {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}

async fn tunnel(client: OnUpgrade, backend: OnUpgrade, _lease: Lease) {
    if let Ok((client, backend)) = tokio::try_join!(client, backend) {
        let (mut client, mut backend) = (TokioIo::new(client), TokioIo::new(backend));
        let _ = tokio::io::copy_bidirectional(&mut client, &mut backend).await;
    }
}
