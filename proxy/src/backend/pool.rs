//! Backends that are really a Service, with sidecars like this one behind it.
//!
//! The Service may lead back here. So a request to it names its origin: that instance refuses it,
//! and any other only relays it. The origin guards the answer and counts it, once.

use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderName, HeaderValue, Request, StatusCode};
use http_body_util::BodyExt;

use super::client::NewConnection;
use super::{Backend, Received, SendError};
use crate::body::{self, ApiError, Body, Response};
use crate::shared::Shared;
use crate::stack::passthrough;

const ORIGIN: HeaderName = HeaderName::from_static("x-plumbline-rescue");
/// For health checks and probes, which any pod may answer, this one included.
const NOBODY: HeaderValue = HeaderValue::from_static("probe");
/// With two pods picked at random, one rescue in 65,536 finds no other than its own.
const MAX_TRIES: usize = 16;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

static THIS_INSTANCE: LazyLock<HeaderValue> = LazyLock::new(|| fastrand::u64(..).into());

impl Backend {
    /// Sends a client's request whose body is at hand, so that a pool can be asked again.
    pub async fn forward_whole(
        &self,
        mut request: Request<Bytes>,
    ) -> Result<http::Response<Received>, SendError> {
        if !self.config.pool {
            return self.forward(request.map(body::full)).await;
        }
        request.headers_mut().insert(ORIGIN, THIS_INSTANCE.clone());
        for _ in 0..MAX_TRIES {
            let response = self.forward(request.clone().map(body::full)).await?;
            if !response.headers().contains_key(ORIGIN) {
                return Ok(response);
            }
            request.extensions_mut().insert(NewConnection);
        }
        Err(SendError::Refused("the pool has no other ready pod".into()))
    }

    pub(super) fn mark_own_call(&self, headers: &mut http::HeaderMap) {
        if self.config.pool {
            headers.insert(ORIGIN, NOBODY);
        }
    }
}

/// Whether a request comes from a member of our own pool.
pub fn is_from_pool<B>(shared: &Shared, request: &Request<B>) -> bool {
    shared.fleet.all().iter().any(|backend| backend.config.pool)
        && request.headers().contains_key(ORIGIN)
}

/// Answers a request for which [`is_from_pool`] holds.
pub async fn receive(shared: &Shared, mut request: Request<Body>) -> Response {
    let origin = request.headers_mut().remove(ORIGIN);
    let is_rescue = origin != Some(NOBODY);
    if !is_rescue || (origin.as_ref() != Some(&THIS_INSTANCE) && shared.fleet.is_ready()) {
        return passthrough::forward(shared, request).await;
    }
    // Closing on a sender that is still writing would hide the refusal from it.
    let mut body = request.into_body();
    let discard = async { while let Some(Ok(_)) = body.frame().await {} };
    let _ = tokio::time::timeout(DISCARD_TIMEOUT, discard).await;
    let error = ApiError::new(StatusCode::LOOP_DETECTED, "try_another_pod", "ask another pod");
    let mut response = error.into_response();
    response.headers_mut().insert(ORIGIN, THIS_INSTANCE.clone());
    // A Service picks a pod for each connection.
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}
