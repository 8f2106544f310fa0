//! `/v1/messages`, Anthropic's API.

pub(crate) mod read;
mod request;
mod tools;
mod write;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use plumbline_net::body::ApiError;
use serde_json::{Value, json};

use crate::api::Api;
use crate::bulk;
use crate::event::{Chunk, Reader};
use crate::format::{AnswerContext, Format, Whole, Writer, error_message};
use crate::request::{Content, ParsedRequest, RequestInfo};
use write::Message;

pub struct Messages;

impl Api for Messages {
    fn label(&self) -> &'static str {
        "messages"
    }

    fn read(&self, _: &HeaderMap, body: Bytes) -> Option<ParsedRequest> {
        request::read(bulk::parse(body, bulk::MAX_VALUES_WITH_EQUIVALENT)?)
    }

    fn format(&self) -> &'static dyn Format {
        &Self
    }

    fn error_body(&self, error: &ApiError) -> Option<Value> {
        Some(error_json(None, error))
    }
}

impl Format for Messages {
    fn reader(&self, _: &RequestInfo, _: &Content) -> Box<dyn Reader> {
        Box::<read::MessageReader>::default()
    }

    fn writer(&self, context: AnswerContext) -> Box<dyn Writer> {
        Box::new(Message::new(context))
    }

    fn whole(&self, context: AnswerContext, body: Option<&Bytes>) -> Box<dyn Whole> {
        Box::new(Message::new(context).holding(body.map(|body| &body[..])))
    }

    fn retell(&self, context: AnswerContext, answer: &Chunk) -> Option<Vec<u8>> {
        crate::format::retell(Message::new(context), answer)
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
