//! Finds the first backend that accepts a request. Nothing has reached the client yet.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::Cause;
use super::ledger::{Ledger, Outcome};
use crate::backend::{Backend, Lease, Received, SendError, State};
use crate::body::Response;
use crate::chat::ChatRequest;
use crate::exchange::Exchange;
use crate::stack::passthrough;

/// How long a request waits for a serving backend that has just come up, before it goes elsewhere.
const ADMISSION_WAIT: Duration = Duration::from_secs(1);

/// A response whose head has arrived.
pub struct Opened {
    pub lease: Lease,
    pub response: http::Response<Received>,
    pub sent_at: Instant,
}

/// Tries the backends in order. The error is the response for a request that failed everywhere.
pub async fn open(exchange: Arc<Exchange>, as_stream: bool) -> Result<(Ledger, Opened), Response> {
    let fleet = &exchange.shared.fleet;
    if !fleet.is_ready() {
        let admitted = fleet.least_busy().reaches(|state| state != State::Probing);
        let _ = tokio::time::timeout(ADMISSION_WAIT, admitted).await;
    }
    let backends = fleet.for_request(&exchange.plan, &exchange.ticket);
    let first = backends.first().unwrap_or(fleet.home());
    let meant_for = fleet.meant_for(first, &exchange.plan);
    // A fallback is first only while no serving backend is up and admitted.
    let mut left = (meant_for.id != first.id).then(|| (Arc::clone(meant_for), Cause::Down));
    let mut ledger = Ledger::new(Arc::clone(&exchange), Arc::clone(meant_for));
    let mut last_cause = Cause::Down;
    let mut server_error = None;

    for backend in backends {
        let Ok(mut request) = exchange.request_for(&backend).await else {
            ledger.missed("cannot_move");
            continue;
        };
        if let Some((from, _)) = &left
            && !ledger.pay(from, last_cause).await
        {
            break;
        }
        if as_stream {
            ask_stream(&mut request);
        }
        let timeout =
            exchange.plan.guard.first_token_timeout.filter(|_| as_stream || exchange.asked.stream);
        last_cause = match send(&exchange, &backend, &request, timeout).await {
            Ok(opened) if opened.response.status().is_server_error() => {
                server_error.get_or_insert(opened);
                Cause::Error
            }
            Ok(opened) => {
                if let Some((from, cause)) = left.filter(|(from, _)| from.id != backend.id) {
                    ledger.took_over(&from, &backend, cause, "restart", None);
                }
                ledger.began_on(&backend);
                return Ok((ledger, opened));
            }
            Err(cause) => cause,
        };
        ledger.backend_failed(&backend, last_cause);
        left.get_or_insert((backend, last_cause));
    }
    ledger.conclude(Outcome::Failed, None);
    Err(match server_error {
        Some(Opened { response, lease, .. }) => passthrough::relay(response, lease),
        None => left.map_or(Cause::Down, |(_, cause)| cause).to_api_error().into_response(),
    })
}

/// Sends one request and waits for the head of its response.
pub async fn send(
    exchange: &Exchange,
    backend: &Arc<Backend>,
    request: &ChatRequest,
    timeout: Option<Duration>,
) -> Result<Opened, Cause> {
    let (lease, sent_at) = (Lease::new(Arc::clone(backend)), Instant::now());
    let sending = exchange.send(backend, request);
    let sent = match timeout {
        Some(timeout) => {
            tokio::time::timeout(timeout, sending).await.unwrap_or(Err(SendError::TimedOut))
        }
        None => sending.await,
    };
    match sent {
        Ok(response) => Ok(Opened { lease, response, sent_at }),
        Err(error) => Err(Cause::of(&error)),
    }
}

/// Sends the request of a rescue, which only a success is good for.
pub async fn send_rescue(
    ledger: &mut Ledger,
    backend: &Arc<Backend>,
    request: &ChatRequest,
    timeout: Option<Duration>,
) -> Option<Opened> {
    let cause = match send(&ledger.exchange, backend, request, timeout).await {
        Ok(opened) if opened.response.status().is_success() => return Some(opened),
        Ok(opened) if opened.response.status().is_server_error() => Cause::Error,
        Ok(_) => {
            ledger.missed("refused");
            return None;
        }
        Err(cause) => cause,
    };
    ledger.backend_failed(backend, cause);
    ledger.missed("backend_failed");
    None
}

/// Asks for a stream that ends with its `usage`.
pub fn ask_stream(request: &mut ChatRequest) {
    request.set("stream", true);
    request.set("stream_options", json!({"include_usage": true}));
}

impl Cause {
    pub(super) fn of(error: &SendError) -> Self {
        match error {
            SendError::Refused(_) => Self::Down,
            SendError::Cut(_) => Self::Cut,
            SendError::TimedOut => Self::Stall,
        }
    }
}
