//! Checks the client's key, if the operator listed any. Otherwise the backends decide.

use http::StatusCode;
use hyper::body::Incoming;
use plumbline_common::key;
use plumbline_net::body::{ApiError, Response};

use super::{Arrival, Stage};

#[derive(Clone)]
pub struct Access;

impl Stage<Arrival<Incoming>> for Access {
    type Out = Arrival<Incoming>;

    async fn run(&self, arrival: Arrival<Incoming>) -> Result<Self::Out, Response> {
        let (keys, request) = (&arrival.configured.generation.config.client_keys, &arrival.request);

        // The servers leave `/health` open too: the orchestrator that polls it has no key.
        let is_open = keys.is_empty() || request.uri().path() == "/health";
        if is_open
            || key::is_accepted(
                key::presented(request.headers()),
                keys.iter().map(|it| it.key.expose()),
            )
        {
            return Ok(arrival);
        }
        let message = "the API key is missing or wrong";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message).into_response())
    }
}
