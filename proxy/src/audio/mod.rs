//! Answers that no server can continue: transcripts, and speech.
//!
//! Which backend is asked, when another takes over and who pays for it is decided by
//! `failover::whole`, as for chat. Here is what differs: how such an answer is read, how it is
//! ended, and how a stream of it is relayed.

mod exam;
mod form;
pub mod meter;
pub mod speech;
pub mod transcript;

use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_ENCODING;
use plumbline_config::{Mode, OnLoop};
use serde_json::Value;

pub use exam::is_garbage;
pub use form::Form;

use crate::body::Response;
use crate::exchange::Exchange;
use crate::failover::ledger::{Ledger, Outcome};
use crate::failover::mark;
use crate::failover::open::{self, Opened};
use crate::stack::passthrough;

pub const SPEECH: &str = "/v1/audio/speech";
pub const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";

/// Finds a backend that answers. The error is the response for a request that none did.
async fn open(exchange: Arc<Exchange>) -> Result<(Ledger, Opened), Response> {
    let (mut ledger, opened) = if only_observes(&exchange) {
        open::open_once(exchange).await?
    } else {
        open::open(exchange, false).await?
    };
    let response = &opened.response;
    if response.status().is_success() && !response.headers().contains_key(CONTENT_ENCODING) {
        return Ok((ledger, opened));
    }
    ledger.conclude(Outcome::Refused, None);
    let mut response = passthrough::relay(opened.response, opened.lease);
    mark(&mut response, ledger.rescued());
    Err(response)
}

fn only_observes(exchange: &Exchange) -> bool {
    exchange.shared.config.mode == Mode::Observe
}

fn acts_on_loops(exchange: &Exchange) -> bool {
    matches!(exchange.plan.guard.on_loop, OnLoop::Failover | OnLoop::Stop)
}

fn event(json: &Value) -> Bytes {
    format!("data: {json}\n\n").into()
}
