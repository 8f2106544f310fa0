//! The text APIs. As in vLLM, each converts its request to chat, and the model's deltas back.

mod chat;
mod completions;
mod generation;
mod messages;
pub mod responses;

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

pub use generation::Generation;

use super::{MockBackend, Refusal};
use crate::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, tools};

pub const DONE: &str = "data: [DONE]\n\n";

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
}

/// A healthy answer.
#[derive(Default)]
pub struct Rendered {
    pub events: Vec<String>,
    /// How many events come before each step. A fault strikes there.
    pub steps: Vec<usize>,
    pub whole: Value,
}

impl Rendered {
    fn begin_step(&mut self) {
        self.steps.push(self.events.len());
    }
}

impl Api {
    pub fn of(route: &str) -> Option<Self> {
        match route {
            CHAT => Some(Self::Chat),
            COMPLETIONS => Some(Self::Completions),
            RESPONSES => Some(Self::Responses),
            MESSAGES => Some(Self::Messages),
            _ => None,
        }
    }

    /// A chat request for each of the request's prompts.
    pub fn to_chat(self, backend: &MockBackend, request: &Value) -> Result<Vec<Value>, Refusal> {
        Ok(match self {
            Self::Chat => vec![request.clone()],
            Self::Completions => completions::to_chat(&backend.model, request)?,
            Self::Responses => vec![responses::to_chat(&backend.state().stored, request)?],
            Self::Messages => vec![messages::to_chat(request)],
        })
    }

    pub fn render(self, generation: &Generation) -> Rendered {
        match self {
            Self::Chat => chat::render(generation),
            Self::Completions => completions::render(generation),
            Self::Responses => responses::render(generation),
            Self::Messages => messages::render(generation),
        }
    }

    /// What says that a stream is over, but not that its answer is finished.
    pub fn closing_event(self) -> String {
        if self == Self::Messages { named_event("message_stop", json!({})) } else { DONE.into() }
    }

    pub fn error_event(self, code: u16, message: &str, events_sent: usize) -> String {
        let error = json!({"message": message, "code": code});
        match self {
            Self::Chat | Self::Completions => format!("data: {}\n\n", json!({"error": error})),
            Self::Responses => {
                named_event("error", json!({"error": error, "sequence_number": events_sent}))
            }
            Self::Messages => {
                let kind = if code < 500 { "invalid_request_error" } else { "api_error" };
                named_event("error", json!({"error": {"type": kind, "message": message}}))
            }
        }
    }
}

/// Adds to `chat` the fields that every route passes on, and those in `renamed`.
fn pass_on(request: &Value, mut chat: Value, renamed: &[(&str, &str)]) -> Value {
    for (from, to) in renamed.iter().chain(&[("model", "model"), ("stream", "stream")]) {
        if !request[from].is_null() {
            chat[to] = request[from].clone();
        }
    }
    if request["tools"].is_array() {
        chat["tools"] = tools(CHAT);
    }
    chat
}

fn named_event(kind: &str, mut event: Value) -> String {
    event["type"] = json!(kind);
    format!("event: {kind}\ndata: {event}\n\n")
}

fn new_id(prefix: &str) -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("{prefix}_{}", NEXT.fetch_add(1, Ordering::Relaxed))
}
