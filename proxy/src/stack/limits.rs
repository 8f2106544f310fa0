//! Reads a chat request's body into memory, within limits: a rescue has to send it again.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, StatusCode};
use http_body::Body as _;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;

use super::{Arrival, Stage};
use crate::body::{ApiError, Response};

/// About a hundred photographs in base64.
const MAX_BODY_BYTES: usize = 256 << 20;
const BODY_READ_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Limits;

impl Stage<Arrival<Incoming>> for Limits {
    type Out = Arrival<Bytes>;

    async fn run(&self, arrival: Arrival<Incoming>) -> Result<Self::Out, Response> {
        let Arrival { shared, request, at } = arrival;
        let (head, body) = request.into_parts();
        let bytes = read(body).await.map_err(ApiError::into_response)?;
        Ok(Arrival { shared, request: Request::from_parts(head, bytes), at })
    }
}

async fn read(body: Incoming) -> Result<Bytes, ApiError> {
    let too_large = || {
        let message = format!("the request body is over {} MiB", MAX_BODY_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let reading = Limited::new(body, MAX_BODY_BYTES).collect();
    match tokio::time::timeout(BODY_READ_TIMEOUT, reading).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => {
            let message = format!("cannot read the request body: {error}");
            Err(ApiError::new(StatusCode::BAD_REQUEST, "unreadable_body", message))
        }
        Err(_) => {
            let message = format!("the request body took over {} s", BODY_READ_TIMEOUT.as_secs());
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message))
        }
    }
}
