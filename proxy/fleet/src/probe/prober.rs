//! Sends Plumbline's own small requests to one backend.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use plumbline_net::client::Reply;
use plumbline_protocol::chat;
use plumbline_protocol::json::RequestJson;
use serde_json::{Value, json};

use crate::backend::{Backend, Credentials};

/// A first generation can wait for kernels to compile.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Prober<'a> {
    pub backend: &'a Backend,
    pub model: String,
    unanswered: AtomicBool,
}

/// A request that the backend has refused, or failed on.
pub struct Refused;

impl<'a> Prober<'a> {
    pub fn new(backend: &'a Backend, model: String) -> Self {
        Self { backend, model, unanswered: false.into() }
    }

    /// A greedy request for one token.
    pub fn request(&self, messages: Value) -> RequestJson {
        RequestJson::from_value(
            &json!({"model": self.model, "messages": messages, "temperature": 0, "max_tokens": 1}),
        )
    }

    /// The same for one message of a user.
    pub fn asking(&self, text: &str) -> RequestJson {
        self.request(json!([{"role": "user", "content": text}]))
    }

    /// `None` if the backend is busy or silent. It is then asked nothing more.
    pub async fn send(&self, path: &str, request: &RequestJson) -> Option<Reply> {
        if !self.is_complete() {
            return None;
        }
        let reply = self.backend.call(Credentials::Probe, path, Some(request), TIMEOUT).await;
        let reply = reply.ok().filter(|reply| !matches!(reply.status.as_u16(), 429 | 502..=504));
        self.unanswered.store(reply.is_none(), Ordering::Relaxed);
        reply
    }

    pub async fn chat(&self, request: &RequestJson) -> Option<Result<Value, Refused>> {
        Some(self.send(chat::PATH, request).await?.json().ok_or(Refused))
    }

    /// The response, unless the backend refuses the request or fails.
    pub async fn complete(&self, request: &RequestJson) -> Option<Value> {
        self.chat(request).await?.ok()
    }

    pub async fn prompt_tokens(&self, request: &RequestJson) -> Option<usize> {
        prompt_tokens(&self.complete(request).await?)
    }

    /// False if a probe went unanswered.
    pub fn is_complete(&self) -> bool {
        !self.unanswered.load(Ordering::Relaxed)
    }
}

pub fn prompt_tokens(response: &Value) -> Option<usize> {
    response["usage"]["prompt_tokens"].as_u64()?.try_into().ok()
}
