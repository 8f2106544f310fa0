//! The HTTP client for backends and the reference. It keeps connections open for the next request.

mod connect;
mod error;
mod failure;
mod http1;
mod http2;
mod noting;
mod received;
mod reusable;
mod shortage;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, UPGRADE};
use http::uri::PathAndQuery;
use http::{HeaderMap, Method, Request, StatusCode, Uri, Version};
use http_body_util::{BodyExt, Limited};
use plumbline_config::{BaseUrl, ClientTls};
use serde_json::Value;
use tokio::time::Instant;

pub use error::SendError;
pub use received::Received;
pub(crate) use reusable::close_all_idle;
pub use shortage::Shortage;

use crate::body::{self, Body};
use crate::error::{Error, describe};
use crate::headers;
use crate::tls::{self, Offer};
use failure::{Failure, Resend};
use reusable::{Connection, Reusable};
use shortage::LastShortage;

/// Also the most that a connection buffers, in each direction.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// Above the ids of a million-token prompt.
const MAX_REPLY_BYTES: usize = 32 << 20;
/// How long a request waits for a file, a port or memory. It is below the 30 s that a rescue may
/// take, so that the client is told the real cause.
const SHORTAGE_TIMEOUT: Duration = Duration::from_secs(20);
/// Anything in the process may close a file, and nothing announces it.
const SHORTAGE_INTERVAL: Duration = Duration::from_millis(50);

/// A small response, read whole.
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    /// The JSON of a success.
    pub fn json(&self) -> Option<Value> {
        self.status.is_success().then(|| serde_json::from_slice(&self.body).ok())?
    }

    pub fn mentions(&self, text: &str) -> bool {
        memchr::memmem::find(&self.body, text.as_bytes()).is_some()
    }
}

/// An extension of a request that must not go over a connection that is already open, and so is
/// never sent twice.
#[derive(Clone, Copy)]
pub struct NewConnection;

pub struct HttpClient {
    tls: tls::Connector,
    reusable: Arc<Reusable>,
    shortage: LastShortage,
}

impl HttpClient {
    pub fn new(tls: Option<&ClientTls>) -> Result<Self, Error> {
        let tls = tls.map(tls::Connector::new).transpose().map_err(Error)?;
        Ok(Self {
            tls: tls.unwrap_or_default(),
            reusable: Reusable::new(),
            shortage: LastShortage::new(),
        })
    }

    /// When a [`Shortage`] last held up one of its requests. Until then the time was not the server's.
    pub fn last_shortage(&self) -> Option<Instant> {
        self.shortage.get().map(|(_, at)| at)
    }

    /// A request that an open connection fails to take goes on the next, and at last on a new one.
    /// One that it took, and then ended without a byte of the response, is sent once more on a new
    /// one, if its body is at hand. Nothing that fails on a new connection is sent again.
    pub async fn send(
        &self,
        server: &BaseUrl,
        mut request: Request<Body>,
    ) -> Result<http::Response<Received>, SendError> {
        let path = request.uri().path_and_query().map_or("/", PathAndQuery::as_str);
        let uri = server.join(path).map_err(|error| SendError::Cut(error.to_string()))?;
        let offer = if request.headers().contains_key(UPGRADE) { Offer::Http1 } else { Offer::Any };
        let mut may_reuse = request.extensions().get::<NewConnection>().is_none();
        loop {
            let open = may_reuse.then(|| self.reusable.take(server.authority(), offer)).flatten();
            let is_new = open.is_none();
            let mut connection = match open {
                Some(connection) => connection,
                // Boxed, since a handshake is large and few requests need one.
                None => Box::pin(self.connect(&uri, offer)).await?,
            };
            let sent = match &mut connection {
                Connection::Http1(own) => own.send(&uri, request).await,
                Connection::Http2(shared) => {
                    if is_new {
                        self.reusable.share(shared);
                    }
                    let sending = Box::pin(shared.send(&uri, request));
                    sending.await.inspect_err(|_| self.reusable.retire(shared))
                }
            };
            match sent {
                Ok(mut response) => {
                    // The version is this hop's. Passed on, an old one would cost the client its
                    // chunks and its connection.
                    *response.version_mut() = Version::HTTP_11;
                    let reusable =
                        stays_open(response.headers()).then(|| Arc::clone(&self.reusable));
                    return Ok(response.map(|body| Received::new(body, connection, reusable)));
                }
                Err(Failure { resend: Resend::Unsent(unsent), .. }) if !is_new => request = *unsent,
                Err(Failure { resend: Resend::Unanswered(copy), .. }) if !is_new => {
                    tracing::debug!(%server, "a reused connection ended, so a new one is tried");
                    (request, may_reuse) = (*copy, false);
                }
                Err(Failure { error, .. }) => {
                    let cause = std::error::Error::source(&error).and_then(|it| it.downcast_ref());
                    if let Some(shortage) = cause.and_then(Shortage::of) {
                        return Err(SendError::Exhausted(shortage));
                    }
                    let error = describe(&error);
                    tracing::debug!(%server, error, "a request got no response");
                    return Err(SendError::Cut(error));
                }
            }
        }
    }

    /// Waits out a [`Shortage`]. A rescue keeps its first connection until the second has answered,
    /// so many at once need more files than were set aside, and each that ends frees one.
    async fn connect(&self, uri: &Uri, offer: Offer) -> Result<Connection, SendError> {
        let mut deadline = None;
        loop {
            let shortage = match connect::connect(uri, &self.tls, offer).await {
                Err(SendError::Exhausted(shortage)) => shortage,
                connected => return connected,
            };
            if self.last_shortage().is_none_or(|at| at.elapsed() > SHORTAGE_TIMEOUT) {
                tracing::warn!("the proxy has run out of {shortage}, so new connections wait");
            }
            self.shortage.note(shortage);
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + SHORTAGE_TIMEOUT);
            if Instant::now() >= deadline {
                return Err(SendError::Exhausted(shortage));
            }
            if !close_all_idle() {
                tokio::time::sleep(SHORTAGE_INTERVAL).await;
            }
        }
    }

    /// A `POST` of JSON if there is a body, else a `GET`. A stream is read only if `Accept` asks for one.
    pub async fn call(
        &self,
        server: &BaseUrl,
        path: &str,
        mut headers: HeaderMap,
        json: Option<Bytes>,
        timeout: Duration,
    ) -> Result<Reply, SendError> {
        let method = if json.is_some() { Method::POST } else { Method::GET };
        if json.is_some() {
            headers.insert(CONTENT_TYPE, body::JSON);
        }
        let wants_stream = headers.get(ACCEPT).is_some_and(|it| it == "text/event-stream");
        let request = Request::builder().method(method).uri(path);
        let mut request = (request.body(body::full(json.unwrap_or_default())))
            .map_err(|error| SendError::Cut(error.to_string()))?;
        *request.headers_mut() = headers;
        let exchange = async {
            let (head, body) = self.send(server, request).await?.into_parts();
            // A stream that wasn't asked for might never end.
            let is_stray = !wants_stream && headers::is_event_stream(&head.headers);
            let body =
                if is_stray { Bytes::new() } else { read_all(body, MAX_REPLY_BYTES).await? };
            Ok(Reply { status: head.status, headers: head.headers, body })
        };
        let start = Instant::now();
        tokio::time::timeout(timeout, exchange).await.unwrap_or_else(|_| {
            Err(self.shortage.since(start).map_or(SendError::TimedOut, SendError::Exhausted))
        })
    }
}

/// llama-server's HTTP library announces `Keep-Alive`, and yet closes just after each stream. A
/// request sent in that moment would have to be sent again.
fn stays_open(response: &HeaderMap) -> bool {
    !(headers::is_event_stream(response) && response.contains_key("keep-alive"))
}

pub async fn read_all(body: Received, limit: usize) -> Result<Bytes, SendError> {
    let collected = Limited::new(body, limit).collect().await;
    Ok(collected.map_err(|error| SendError::Cut(describe(&*error)))?.to_bytes())
}
