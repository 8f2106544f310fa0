//! HTTP responses, and failures in OpenAI's shape.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::header::{CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use http::{Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use plumbline_kernels as kernels;
use serde_json::{Value, json};

use crate::Error;

pub type Reply = Response<UnsyncBoxBody<Bytes, Infallible>>;
pub type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    /// For a request that may succeed later.
    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn body(&self) -> Value {
        let kind = self.status.canonical_reason().unwrap_or_default().replace(' ', "");
        json!({"error": {
            "message": self.message,
            "type": format!("{}Error", kind.trim_end_matches("Error")),
            "param": null,
            "code": self.status.as_u16(),
        }})
    }

    pub fn reply(self) -> Reply {
        let mut reply = json(&self.body());
        *reply.status_mut() = self.status;
        if self.status == StatusCode::UNAUTHORIZED {
            reply.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        reply
    }
}

impl From<&Error> for ApiError {
    fn from(error: &Error) -> Self {
        let status = match error {
            Error::Request(_)
            | Error::Canonicalizer(_)
            | Error::Device(kernels::Error::Invalid(_) | kernels::Error::Unsupported(_)) => {
                StatusCode::BAD_REQUEST
            }
            Error::NotFinite => StatusCode::UNPROCESSABLE_ENTITY,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self::from(&error)
    }
}

impl From<tokio::task::JoinError> for ApiError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

pub fn empty() -> Reply {
    Reply::default()
}

pub fn json(body: &impl serde::Serialize) -> Reply {
    // Serializing fails only on maps whose keys aren't strings, and no reply has one.
    let body = Full::from(serde_json::to_vec(body).unwrap_or_default());
    typed(body.boxed_unsync(), "application/json")
}

/// Server-sent events, closed by `[DONE]`.
pub fn events(events: impl Stream<Item = Value> + Send + 'static) -> Reply {
    let data =
        events.map(|event| event.to_string()).chain(futures_util::stream::iter(["[DONE]".into()]));
    let frames = data.map(|data| Ok(Frame::data(Bytes::from(format!("data: {data}\n\n")))));
    typed(StreamBody::new(frames).boxed_unsync(), "text/event-stream; charset=utf-8")
}

fn typed(body: UnsyncBoxBody<Bytes, Infallible>, content_type: &'static str) -> Reply {
    let mut reply = Response::new(body);
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}
