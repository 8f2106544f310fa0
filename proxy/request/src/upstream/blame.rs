//! Says whose fault a failure is, by how the server behaves and not by the code that it gives.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{Response, StatusCode};
use plumbline_fleet::backend::Backend;
use plumbline_net::client::Received;
use serde_json::Value;

use crate::exchange::Exchange;
use crate::fault::Fault;

/// So much of an error is read to see what it says.
const ERROR_BYTES: usize = 4096;
/// A server that refuses a request does so at once.
const TIMEOUT: Duration = Duration::from_secs(1);
/// How vLLM's admission control and SGLang's queue turn a request away.
const BUSY_WORDS: [&str; 2] = ["later or on a different instance", "request queue is full"];

/// The fault of a response whose status misleads: a 400 that is the server's, or a 503 that isn't.
pub async fn of_status(
    exchange: &Exchange,
    backend: &Backend,
    response: &mut Response<Received>,
) -> Option<Fault> {
    let status = response.status();
    if !matches!(status, StatusCode::BAD_REQUEST | StatusCode::SERVICE_UNAVAILABLE) {
        return None;
    }
    let mut error = Vec::new();
    let _ = tokio::time::timeout(TIMEOUT, response.body_mut().peek(ERROR_BYTES, &mut error)).await;
    if status == StatusCode::SERVICE_UNAVAILABLE {
        let is_busy = response.headers().contains_key(RETRY_AFTER) || says_busy(&error);
        return is_busy.then_some(Fault::Busy);
    }
    (says_nan(&error) || is_dead(exchange, backend).await).then_some(Fault::Error)
}

pub async fn is_dead(exchange: &Exchange, backend: &Backend) -> bool {
    backend.is_dead(&exchange.generation.name_at(backend)).await
}

pub fn says_busy(error: &[u8]) -> bool {
    BUSY_WORDS.iter().any(|words| memchr::memmem::find(error, words.as_bytes()).is_some())
}

/// Python's servers can't write NaN as JSON, and say so with a 400. The match is exact, since
/// other errors quote the request, in which a client could have typed these words.
pub fn says_nan(error: &[u8]) -> bool {
    message_of(error).is_some_and(|message| {
        message.trim_end_matches(": nan") == "Out of range float values are not JSON compliant"
    })
}

/// What an error's body says, in any server's form.
pub fn message_of(error: &[u8]) -> Option<String> {
    let error: Value = serde_json::from_slice(error).ok()?;
    let places = ["/error/message", "/message", "/error", "/detail"];
    places.iter().find_map(|place| Some(error.pointer(place)?.as_str()?.to_owned()))
}

/// The refusal that a healthy server gives a request whose stream it broke off, if it gives one.
/// trtllm-serve finds a prompt too long only after it has sent a stream's head.
pub async fn hidden_refusal(
    exchange: Arc<Exchange>,
    backend: Arc<Backend>,
    as_chat: bool,
) -> Option<Bytes> {
    let reply = exchange.ask_one_token(&backend, as_chat, TIMEOUT).await?;
    let is_refusal = matches!(reply.status.as_u16(), 400 | 413 | 422);
    (is_refusal && !is_dead(&exchange, &backend).await).then_some(reply.body)
}
