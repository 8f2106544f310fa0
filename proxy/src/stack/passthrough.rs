//! Relays a request to one serving backend as it came, without reading or retrying it.

use std::sync::Arc;

use http::header::{CONNECTION, HOST, UPGRADE};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use crate::backend::{Lease, Received};
use crate::body::{self, Body, Response};
use crate::headers;
use crate::shared::Shared;

/// Routes that keep no state in a backend, so that any serving one can take them.
const STATELESS: [&str; 3] = ["/v1/chat/completions", "/v1/completions", "/v1/embeddings"];

pub async fn forward(shared: &Shared, mut request: Request<Body>) -> Response {
    let is_stateless =
        request.method() == Method::POST && STATELESS.contains(&request.uri().path());
    let backend = if is_stateless { shared.fleet.least_busy() } else { shared.fleet.home() };
    let lease = Lease::new(Arc::clone(backend));

    let client_upgrade = request.extensions_mut().remove::<OnUpgrade>();
    keep_upgrade(request.headers_mut(), client_upgrade.is_some());
    request.headers_mut().remove(HOST);
    let mut response = match backend.forward(request).await {
        Ok(response) => response,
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
pub fn relay(mut response: http::Response<Received>, lease: Lease) -> Response {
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
