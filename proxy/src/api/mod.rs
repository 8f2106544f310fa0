//! The routes that generate, and the wire format of each.
//!
//! Failover knows none of them. An [`Api`] reads a request into the same few facts, and its
//! [`Format`] turns events into the same [`Delta`]s and, after a rescue, back into events.

mod asked;
mod audio;
mod blocks;
mod bulk;
mod chat;
mod chunks;
mod completions;
mod event;
mod format;
mod messages;
mod responses;
mod twin;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Method};
use serde_json::Value;

pub use asked::{Asked, Resume};
pub use chat::Chat;
#[cfg(any(test, feature = "fuzzing"))]
pub use chat::Moulded;
pub use chunks::LOOP_STOP_REASON;
pub use completions::{Completions, Prompt};
pub use event::{
    CallDelta, Chunk, Delta, Event, Finish, Frame, Payload, ReasoningField, Silence, Usage,
};
pub use format::{Format, Marker, Piece, Reader, Whole, Writer};
pub use responses::stored::{self, Stored};

use crate::body::{self, ApiError, Response};
use crate::chat::ChatRequest;
use crate::exchange::Exchange;
use crate::shared::Shared;

/// The API that a request is for, if it is one that the proxy guards.
pub fn of(method: &Method, path: &str) -> Option<&'static dyn Api> {
    Some(match path {
        _ if method != Method::POST => return None,
        crate::chat::PATH | "/chat/completions" => &Chat,
        Completions::PATH => &Completions,
        "/v1/responses" | "/responses" => &responses::Responses,
        "/v1/messages" => &messages::Messages,
        crate::audio::TRANSCRIPTIONS | "/v1/audio/translations" => &audio::Transcriptions,
        crate::audio::SPEECH => &audio::Speech,
        _ => return None,
    })
}

/// A new reader of each format.
#[cfg(any(test, feature = "fuzzing"))]
pub fn readers() -> [Box<dyn Reader>; 4] {
    [
        Box::<chat::Moulded>::default(),
        Box::<completions::stream::TextReader>::default(),
        Box::<messages::read::MessageReader>::default(),
        Box::new(responses::read::ResponseReader::new(None)),
    ]
}

pub trait Api: Sync {
    /// The `route` label of its metrics.
    fn label(&self) -> &'static str;

    /// `None` if the body can't be read, which leaves the judging of it to the backend.
    fn read(&self, headers: &HeaderMap, body: Bytes) -> Option<Understood>;

    /// Looks up the stored state that a request refers to.
    fn resolve(&self, _: &Shared, _: &HeaderMap, understood: Understood) -> Option<Understood> {
        Some(understood)
    }

    /// How its answers are read and written.
    fn format(&self) -> &'static dyn Format {
        &Chat
    }

    /// What answers the request in place of the relays for text.
    fn own_relay(&self, _asked: &Asked) -> Option<Relay> {
        None
    }

    /// Turns the client's request into one that rescues one choice of its stream.
    fn narrow(&self, _exchange: &Exchange, _request: &mut ChatRequest, _choice: Choice) {}

    /// Whether its route honours a repetition penalty.
    fn takes_penalties(&self) -> bool {
        false
    }

    /// Turns the client's request into one that only shows the size of its prompt.
    fn ask_one_token(&self, request: &mut ChatRequest) {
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

/// Puts a response that is an error of Plumbline's own into the form of the API that was asked.
pub fn reword(api: Option<&dyn Api>, mut response: Response) -> Response {
    let error = response.extensions().get::<ApiError>();
    if let Some(json) = api.zip(error).and_then(|(api, error)| api.error_body(error)) {
        *response.body_mut() = body::full(json.to_string());
    }
    response
}

pub type Relay = fn(Arc<Exchange>) -> BoxFuture<'static, Response>;

/// One choice of a stream.
#[derive(Clone, Copy)]
pub struct Choice {
    pub index: usize,
    /// Whether the client has had an event of it.
    pub has_begun: bool,
}

/// A request, once read.
#[derive(Default)]
pub struct Understood {
    pub asked: Asked,
    /// What the guard may find repeated in the answer.
    pub text: String,
    /// The request in the chat API's words.
    pub request: ChatRequest,
    /// What the client sent, where that is not `request` itself.
    pub original: Option<Content>,
}

/// A request's body.
#[derive(Clone)]
pub enum Content {
    Json(ChatRequest),
    Raw(Bytes),
}

impl Content {
    pub fn to_bytes(&self) -> Bytes {
        match self {
            Self::Json(request) => request.to_bytes(),
            Self::Raw(bytes) => bytes.clone(),
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Json(request) => request.size(),
            Self::Raw(bytes) => bytes.len(),
        }
    }

    pub fn json(&self) -> Option<&ChatRequest> {
        match self {
            Self::Json(request) => Some(request),
            Self::Raw(_) => None,
        }
    }
}
