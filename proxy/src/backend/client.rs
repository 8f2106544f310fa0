//! The pooled HTTP client for backends and the reference.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::uri::PathAndQuery;
use http::{HeaderMap, Method, Request, StatusCode, Version};
use http_body_util::{BodyExt, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use plumbline_config::{BaseUrl, ClientTls};
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use serde_json::Value;

use crate::body::{self, ApiError, Body};
use crate::headers;
use crate::shared::Error;

/// The body of a server's response.
pub type Received = hyper::body::Incoming;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The servers close an idle connection after 5 s. Reusing one at that moment would cut a request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// Notices a host that vanished without closing its connections.
const TCP_KEEPALIVE: Duration = Duration::from_secs(15);
/// Above the ids of a million-token prompt.
const MAX_REPLY_BYTES: usize = 32 << 20;

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// No connection was made, so the server did no work.
    #[error("cannot connect: {0}")]
    Refused(String),
    #[error("the connection broke: {0}")]
    Cut(String),
    #[error("no answer in time")]
    TimedOut,
}

impl SendError {
    /// For the client, who shouldn't learn the addresses behind the proxy.
    pub fn to_api_error(&self) -> ApiError {
        let (status, code, message) = match self {
            Self::Refused(_) => (StatusCode::BAD_GATEWAY, "backend_down", "the backend is down"),
            Self::Cut(_) => (StatusCode::BAD_GATEWAY, "backend_cut", "the backend broke off"),
            Self::TimedOut => {
                (StatusCode::GATEWAY_TIMEOUT, "backend_stalled", "the backend stalled")
            }
        };
        ApiError::new(status, code, message)
    }
}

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

#[derive(Clone)]
pub struct HttpClient(Client<HttpsConnector<HttpConnector>, Body>);

impl HttpClient {
    pub fn new(_tls: Option<&ClientTls>) -> Result<Self, Error> {
        #[expect(
            deprecated,
            reason = "lacks post-quantum key exchange, but builds anywhere in seconds"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(Error::from_cause)?;
        // A bare container has no trust store, and plain HTTP must still work there.
        let tls = (tls.clone().with_platform_verifier())
            .unwrap_or_else(|_| tls.with_root_certificates(RootCertStore::empty()));
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(TCP_KEEPALIVE));
        tcp.set_keepalive_interval(Some(TCP_KEEPALIVE));
        tcp.set_keepalive_retries(Some(3));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls.with_no_client_auth())
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp);
        let mut client = Client::builder(TokioExecutor::new());
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        Ok(Self(client.build(connector)))
    }

    pub async fn send(
        &self,
        server: &BaseUrl,
        mut request: Request<Body>,
    ) -> Result<http::Response<Received>, SendError> {
        let path = request.uri().path_and_query().map_or("/", PathAndQuery::as_str);
        *request.uri_mut() =
            server.join(path).map_err(|error| SendError::Cut(error.to_string()))?;
        *request.version_mut() = Version::HTTP_11;
        self.0.request(request).await.map_err(|error| {
            let cause =
                std::error::Error::source(&error).map_or_else(|| error.to_string(), describe);
            if error.is_connect() { SendError::Refused(cause) } else { SendError::Cut(cause) }
        })
    }

    /// A `POST` of JSON if there is a body, else a `GET`.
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
        let request = Request::builder().method(method).uri(path);
        let mut request = (request.body(body::full(json.unwrap_or_default())))
            .map_err(|error| SendError::Cut(error.to_string()))?;
        *request.headers_mut() = headers;
        let exchange = async {
            let (head, body) = self.send(server, request).await?.into_parts();
            // No stream was asked for, and one might never end.
            let is_stream = headers::is_event_stream(&head.headers);
            let body =
                if is_stream { Bytes::new() } else { read_all(body, MAX_REPLY_BYTES).await? };
            Ok(Reply { status: head.status, headers: head.headers, body })
        };
        tokio::time::timeout(timeout, exchange).await.unwrap_or(Err(SendError::TimedOut))
    }
}

pub async fn read_all(body: Received, limit: usize) -> Result<Bytes, SendError> {
    let collected = Limited::new(body, limit).collect().await;
    Ok(collected.map_err(|error| SendError::Cut(describe(&*error)))?.to_bytes())
}

/// An error and its causes, on one line.
pub fn describe(error: &dyn std::error::Error) -> String {
    let mut line = error.to_string();
    let mut cause = error.source();
    while let Some(error) = cause {
        line = format!("{line}: {error}");
        cause = error.source();
    }
    line
}
