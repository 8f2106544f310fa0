//! Why a request got no response.

use http::StatusCode;

use super::shortage::Shortage;
use crate::body::{ApiError, OVERLOADED};

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// No connection was made, so the server did no work.
    #[error("cannot connect: {0}")]
    Refused(String),
    #[error("the connection broke: {0}")]
    Cut(String),
    #[error("no answer in time")]
    TimedOut,
    /// It says nothing of the server.
    #[error("the proxy has run out of {0}")]
    Exhausted(Shortage),
}

impl SendError {
    /// For the client, who shouldn't learn the addresses behind the proxy.
    pub fn to_api_error(&self) -> ApiError {
        let (status, code, message) = match self {
            Self::Exhausted(shortage) => return shortage.to_api_error(),
            Self::Refused(_) => (StatusCode::BAD_GATEWAY, "backend_down", "the backend is down"),
            Self::Cut(_) => (StatusCode::BAD_GATEWAY, "backend_cut", "the backend broke off"),
            Self::TimedOut => {
                (StatusCode::GATEWAY_TIMEOUT, "backend_stalled", "the backend stalled")
            }
        };
        ApiError::new(status, code, message)
    }
}

impl Shortage {
    pub fn to_api_error(self) -> ApiError {
        let message = format!("the proxy has run out of {self}");
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, OVERLOADED, message)
    }
}
