//! Recognises the requests that come through a pool, and turns away those that another pod must take.

use std::time::Duration;

use http::header::CONNECTION;
use http::{HeaderValue, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use plumbline_fleet::backend::pool::{MARKER, Marker, Origin};
use plumbline_net::body::{ApiError, Response};

use super::{Arrival, Stage};

const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Pool;

impl Stage<Arrival<Incoming>> for Pool {
    type Out = Arrival<Incoming>;

    async fn run(&self, mut arrival: Arrival<Incoming>) -> Result<Self::Out, Response> {
        let generation = &arrival.configured.generation;
        let (config, fleet) = (&generation.config, &generation.fleet);
        let has_pool = || config.backends.iter().any(|backend| backend.pool);
        // Without proof, and with no pool to keep it from, a marker means nothing.
        arrival.marker = Marker::take(arrival.request.headers_mut(), config.pool_token.as_ref())
            .filter(|marker| marker.is_proven || has_pool());
        let is_taken = arrival.marker.is_none_or(|marker| match marker.origin {
            Origin::Probe => true,
            Origin::ThisInstance => false,
            Origin::OtherInstance => fleet.is_ready(),
        });
        if is_taken {
            return Ok(arrival);
        }
        // Closing on a sender that is still writing would hide the refusal from it.
        let mut body = arrival.request.into_body();
        let discard = async { while let Some(Ok(_)) = body.frame().await {} };
        let _ = tokio::time::timeout(DISCARD_TIMEOUT, discard).await;
        Err(try_another_pod())
    }
}

pub fn try_another_pod() -> Response {
    let error = ApiError::new(StatusCode::LOOP_DETECTED, "try_another_pod", "ask another pod");
    let mut response = error.into_response();
    response.headers_mut().insert(MARKER, HeaderValue::from_static("declined"));
    // A Service picks a pod for each connection.
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}
