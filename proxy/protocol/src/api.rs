//! What the proxy asks of each API that it guards.

use bytes::Bytes;
use http::HeaderMap;
use plumbline_config::Dialect;
use plumbline_net::body::{self, ApiError, Response};
use serde_json::Value;

use crate::format::Format;
use crate::json::RequestJson;
use crate::request::ParsedRequest;

pub trait Api: Sync {
    /// The `route` label of its metrics.
    fn label(&self) -> &'static str;

    /// `None` if the body can't be read, which leaves the judging of it to the backend.
    fn read(&self, headers: &HeaderMap, body: Bytes) -> Option<ParsedRequest>;

    /// How its answers are read and written.
    fn format(&self) -> &'static dyn Format;

    /// Turns a request that was written for `dialect` into one that rescues one choice of its stream.
    fn narrow(&self, _dialect: Dialect, _request: &mut RequestJson, _choice: Choice) {}

    /// Whether its requests can name a response that a server has stored.
    fn refers_to_stored_responses(&self) -> bool {
        false
    }

    /// Whether its route honours a repetition penalty.
    fn takes_penalties(&self) -> bool {
        false
    }

    /// Turns the client's request into one that only shows the size of its prompt.
    fn ask_one_token(&self, request: &mut RequestJson) {
        request.ask_one_token();
    }

    /// A body that isn't JSON, with another model's name. `None` keeps the request from moving.
    fn with_model(&self, _headers: &HeaderMap, _body: &Bytes, _name: &str) -> Option<Bytes> {
        None
    }

    /// The body for an error of Plumbline's own, if this API's clients don't read OpenAI's form.
    fn error_body(&self, _error: &ApiError) -> Option<Value> {
        None
    }
}

/// One choice of a stream.
#[derive(Clone, Copy)]
pub struct Choice {
    pub index: usize,
    /// Whether the client has had an event of it.
    pub has_begun: bool,
}

/// Puts a response that is an error of Plumbline's own into the form of the API that was asked.
pub fn reword(api: Option<&dyn Api>, mut response: Response) -> Response {
    let error = response.extensions().get::<ApiError>();
    if let Some(json) = api.zip(error).and_then(|(api, error)| api.error_body(error)) {
        *response.body_mut() = body::full(json.to_string());
    }
    response
}
