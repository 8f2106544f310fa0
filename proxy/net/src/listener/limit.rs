//! Each limit's name, and what a client is told past it.

use http::StatusCode;
use humantime::format_duration;
use plumbline_config::Limits;

use crate::body::{ApiError, OVERLOADED, Response};
use crate::memory::MemoryBudget;

/// The names of the limits past which there is no response of ours to give.
pub const HEADER_SIZE: &str = "header_size";
pub const SEND_TIMEOUT: &str = "send_timeout";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Connections,
    HeaderTimeout,
    BodySize,
    BodyTimeout,
    BufferedSize,
    JsonDepth,
}

impl Limit {
    /// Its label in `plumbline_refusals_total`, and its key in `[limits]`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::HeaderTimeout => "header_timeout",
            Self::BodySize => "body_size",
            Self::BodyTimeout => "body_timeout",
            Self::BufferedSize => "buffered_size",
            Self::JsonDepth => "json_depth",
        }
    }

    pub fn response(self, limits: &Limits) -> Response {
        self.error(limits).into_response()
    }

    pub(super) fn error(self, limits: &Limits) -> ApiError {
        let busy = |what: &str| (StatusCode::SERVICE_UNAVAILABLE, OVERLOADED, what.to_owned());
        let late = |what, limit| {
            let message = format!("{what} took over {}", format_duration(limit));
            (StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
        };
        let (status, code, message) = match self {
            Self::Connections => busy("too many connections are open"),
            Self::BufferedSize => busy("too many large requests or answers are held"),
            Self::HeaderTimeout => late("the request's headers", limits.header_timeout),
            Self::BodyTimeout => late("the request body", limits.body_timeout),
            Self::BodySize => {
                let message = format!(
                    "the request body is over {} bytes",
                    MemoryBudget::largest_body(limits)
                );
                (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
            }
            Self::JsonDepth => {
                let message =
                    format!("the request's JSON is over {} levels deep", limits.json_depth);
                (StatusCode::BAD_REQUEST, "request_too_deep", message)
            }
        };
        ApiError::new(status, code, format!("{message} (limits.{})", self.name()))
    }
}
