//! Checks the client's key, if the operator listed any. Otherwise the backends decide.

use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use hyper::body::Incoming;
use subtle::ConstantTimeEq;

use super::{Arrival, Stage};
use crate::body::{ApiError, Response};
use crate::headers::API_KEY;

#[derive(Clone)]
pub struct Access;

impl Stage<Arrival<Incoming>> for Access {
    type Out = Arrival<Incoming>;

    async fn run(&self, arrival: Arrival<Incoming>) -> Result<Self::Out, Response> {
        let (keys, request) = (&arrival.shared.config.client_keys, &arrival.request);
        let listed =
            |given: &[u8]| keys.iter().any(|key| key.expose().as_bytes().ct_eq(given).into());
        // The servers leave `/health` open too: the orchestrator that polls it has no key.
        let is_open = keys.is_empty() || request.uri().path() == "/health";
        if is_open || presented_key(request.headers()).is_some_and(listed) {
            return Ok(arrival);
        }
        let message = "the API key is missing or wrong";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message).into_response())
    }
}

fn presented_key(headers: &HeaderMap) -> Option<&[u8]> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key)
    });
    bearer.or_else(|| Some(headers.get(API_KEY)?.as_bytes()))
}
