//! Takes the requests that other members of this proxy's pool send it.

use std::time::Duration;

use http::header::CONNECTION;
use http::{HeaderValue, Request, StatusCode};
use http_body_util::BodyExt;
use plumbline_fleet::backend::pool::{NOBODY, ORIGIN, THIS_INSTANCE};
use plumbline_fleet::generation::Generation;
use plumbline_metrics::Metrics;
use plumbline_net::body::{ApiError, Body, Response};
use plumbline_relay::passthrough;

const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

pub fn is_from_pool<B>(generation: &Generation, request: &Request<B>) -> bool {
    generation.fleet.all().iter().any(|backend| backend.config.pool)
        && request.headers().contains_key(ORIGIN)
}

/// Answers a request for which [`is_from_pool`] holds.
pub async fn receive(
    generation: &Generation,
    metrics: &Metrics,
    mut request: Request<Body>,
) -> Response {
    let origin = request.headers_mut().remove(ORIGIN);
    let is_rescue = origin != Some(NOBODY);
    if !is_rescue || (origin.as_ref() != Some(&THIS_INSTANCE) && generation.fleet.is_ready()) {
        return passthrough::forward(generation, metrics, request).await;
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
