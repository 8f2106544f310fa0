//! Transcripts, which may loop as chat does.
//!
//! But people repeat themselves and sing choruses, and no prompt warns of it. So only a second
//! hearing that doesn't loop replaces a transcript, and only `on_loop = "stop"` ends one.

mod hearing;
mod seam;
mod stream;
mod text;
mod wire;

use std::sync::Arc;

use http::header::CONTENT_LENGTH;

pub use text::words;

use crate::body::{self, Response};
use crate::exchange::Exchange;
use crate::failover::ledger::Outcome;
use crate::failover::mark;
use crate::failover::whole::{self, Draft, Fate, Verdict};
use crate::headers;
use hearing::Hearing;

pub async fn answer(exchange: Arc<Exchange>) -> Response {
    let (mut ledger, opened) = match super::open(exchange).await {
        Ok(found) => found,
        Err(response) => return response,
    };
    if headers::is_event_stream(opened.response.headers()) {
        return stream::answer(ledger, opened);
    }
    let mut first = Hearing::new(&ledger.exchange, opened, false, 0);
    let (hearing, fate) = if super::only_observes(&ledger.exchange) {
        match first.read(&mut ledger, None).await {
            Verdict::Broken(cause) => (first, Fate::Fail(cause)),
            _ => (first, Fate::Deliver),
        }
    } else {
        whole::choose(&mut ledger, first, false).await
    };
    if let Fate::Fail(cause) = fate {
        ledger.conclude(Outcome::Failed, None);
        return cause.to_api_error().into_response();
    }
    let end = hearing.end(&ledger.exchange);
    let Hearing { mut head, mut body, .. } = hearing;
    let end = end.filter(|_| !headers::is_event_stream(&head.headers));
    if let Some(end) = end {
        body = text::cut(&body, end);
        head.headers.remove(CONTENT_LENGTH);
    }
    ledger.conclude(if end.is_some() { Outcome::Ended } else { Outcome::Complete }, None);
    let mut response = Response::from_parts(head, body::full(body));
    mark(&mut response, ledger.rescued());
    response
}
