//! Relays a request to one serving backend as it came, without reading or retrying it.

mod upload;

use std::sync::Arc;

use http::header::{CONNECTION, TE, UPGRADE};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use plumbline_fleet::backend::{Backend, Lease};
use plumbline_net::body::{self, Body, Response};

use plumbline_net::headers;
use plumbline_net::listener::Limit;

use plumbline_config::Limits;
use plumbline_fleet::generation::Generation;
use plumbline_metrics::Metrics;
use upload::Stall;

/// Routes that keep no state in a backend, so that any serving one can take them.
const STATELESS: [&str; 7] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/messages",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/audio/speech",
];

pub async fn forward(
    generation: &Generation,
    metrics: &Metrics,
    request: Request<Body>,
) -> Response {
    let is_stateless =
        request.method() == Method::POST && STATELESS.contains(&request.uri().path());
    let backend =
        if is_stateless { generation.fleet.least_busy() } else { generation.fleet.primary() };
    forward_to(&generation.config.limits, metrics, backend, request).await
}

pub async fn forward_to(
    limits: &Limits,
    metrics: &Metrics,
    backend: &Arc<Backend>,
    mut request: Request<Body>,
) -> Response {
    let lease = Lease::new(Arc::clone(backend));
    let client_upgrade = request.extensions_mut().remove::<OnUpgrade>();
    let takes_trailers = headers::lists(request.headers(), &TE, "trailers");
    keep_upgrade(request.headers_mut(), client_upgrade.is_some());
    // Trailers are relayed, so we can say for our hop what the client said for its own.
    if takes_trailers {
        request.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
    }
    let mut stall = Stall::default();
    let request = request.map(|body| stall.watch(body, limits.body_timeout));
    let mut response = match backend.forward(request).await {
        Ok(response) => response,
        Err(_) if stall.happened() => {
            metrics.refusals.count([Limit::BodyTimeout.name()]);
            return Limit::BodyTimeout.response(limits);
        }
        Err(error) => return error.to_api_error().into_response(),
    };
    match client_upgrade {
        Some(client) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
            tokio::spawn(tunnel(client, hyper::upgrade::on(&mut response), lease));
            keep_upgrade(response.headers_mut(), true);
            response.map(body::boxed)
        }
        _ => relay(response, lease),
    }
}

/// Hands a backend's response to the client. The backend counts as busy until it has been read.
pub fn relay<B>(mut response: http::Response<B>, lease: Lease) -> Response
where
    B: http_body::Body<Data = bytes::Bytes, Error: Into<tower::BoxError>> + Send + 'static,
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
