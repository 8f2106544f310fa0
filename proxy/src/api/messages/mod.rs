//! `/v1/messages`, Anthropic's API.

pub(super) mod read;
mod request;
mod write;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::format::error_message;
use super::{Api, Chunk, Content, Format, Reader, Understood, Whole, Writer, bulk};
use crate::backend::Backend;
use crate::body::ApiError;
use crate::exchange::Exchange;
use write::Message;

pub struct Messages;

impl Api for Messages {
    fn label(&self) -> &'static str {
        "messages"
    }

    fn read(&self, _: &HeaderMap, body: Bytes) -> Option<Understood> {
        request::read(bulk::parse(body, bulk::MAX_VALUES_WITH_TWIN)?)
    }

    fn format(&self) -> &'static dyn Format {
        &Self
    }

    fn error_body(&self, error: &ApiError) -> Option<Value> {
        Some(error_json(None, error))
    }
}

impl Format for Messages {
    fn reader(&self, _: &Arc<Exchange>, _: &Backend, _: &Content) -> Box<dyn Reader> {
        Box::<read::MessageReader>::default()
    }

    fn writer(&self, exchange: &Arc<Exchange>) -> Box<dyn Writer> {
        Box::new(Message::new(exchange))
    }

    fn whole(&self, exchange: &Arc<Exchange>, body: Option<&[u8]>) -> Box<dyn Whole> {
        Box::new(Message::new(exchange).holding(body))
    }

    fn retell(&self, exchange: &Arc<Exchange>, answer: &Chunk) -> Option<Vec<u8>> {
        super::format::retell(Message::new(exchange), answer)
    }

    fn keep_alive(&self) -> &'static str {
        "event: ping\ndata: {\"type\":\"ping\"}\n\n"
    }
}

/// An error's body, which is also its event.
fn error_json(theirs: Option<&[u8]>, ours: &ApiError) -> Value {
    let kind = match ours.status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        StatusCode::GATEWAY_TIMEOUT => "timeout_error",
        status if status.is_client_error() => "invalid_request_error",
        _ => "api_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": error_message(theirs, ours)}})
}
