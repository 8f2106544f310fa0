//! Finds the first backend that accepts a request. Nothing has reached the client yet.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use plumbline_config::Mode;
use tokio::time::Instant;

use super::ledger::{Ledger, Outcome};
use super::{Cause, Remedy};
use crate::backend::{Backend, Lease, Received, SendError, State};
use crate::body::Response;
use crate::exchange::{Exchange, Outgoing, Wish};
use crate::stack::passthrough;

/// How long a request waits for a serving backend that has just come up, before it goes elsewhere.
const ADMISSION_WAIT: Duration = Duration::from_secs(1);

/// A response whose head has arrived.
pub struct Opened {
    pub lease: Lease,
    pub response: http::Response<Received>,
    pub sent: Outgoing,
    pub sent_at: Instant,
}

/// Why a rescue's request got no answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unanswered {
    /// The backend objects to what the request says, and may take it in other words.
    Rejected,
    /// It failed, or won't serve this client now.
    Unavailable,
}

/// Tries the backends in order. The error is the response for a request that failed everywhere.
pub async fn open(exchange: Arc<Exchange>, as_stream: bool) -> Result<(Ledger, Opened), Response> {
    let fleet = &exchange.shared.fleet;
    let pinned = exchange.asked.pinned_to.as_ref();
    if pinned.is_none() && !fleet.is_ready() {
        let admitted = fleet.least_busy().reaches(|state| state != State::Probing);
        let _ = tokio::time::timeout(ADMISSION_WAIT, admitted).await;
    }
    let backends = match pinned {
        Some(backend) => fleet.only(backend, &exchange.plan),
        None => fleet.for_request(&exchange.plan, &exchange.ticket),
    };
    let first = backends.first().unwrap_or(fleet.home());
    let meant_for = pinned.unwrap_or_else(|| fleet.meant_for(first, &exchange.plan));
    // A fallback is first only while no serving backend is up and admitted.
    let mut left = (meant_for.id != first.id).then(|| (Arc::clone(meant_for), Cause::Down));
    let mut ledger = Ledger::new(Arc::clone(&exchange), Arc::clone(meant_for));
    let mut last_cause = Cause::Down;
    let mut server_error = None;
    let mut canarys_refusal: Option<Opened> = None;

    for backend in backends {
        let Ok(request) = exchange.outgoing(&backend, Wish { as_stream, ..Wish::default() }).await
        else {
            ledger.missed("cannot_move");
            continue;
        };
        if let Some((from, _)) = &left
            && !ledger.pay(from, last_cause).await
        {
            break;
        }
        let timeout =
            exchange.plan.guard.first_token_timeout.filter(|_| as_stream || exchange.asked.stream);
        last_cause = match send(&exchange, &backend, request, timeout).await {
            Ok(opened) if opened.response.status().is_server_error() => {
                server_error.get_or_insert(opened);
                Cause::Error
            }
            // It may be the canary's fault, as with a wrong model name. The next backend will show.
            Ok(opened)
                if opened.response.status().is_client_error() && fleet.is_on_trial(&backend) =>
            {
                canarys_refusal = Some(opened);
                continue;
            }
            Ok(opened) => {
                if let Some(refusal) =
                    canarys_refusal.filter(|_| opened.response.status().is_success())
                {
                    ledger.backend_failed(&refusal.lease, Cause::Error);
                    left = Some((Arc::clone(&refusal.lease), Cause::Error));
                }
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
    if let Some(refusal) = canarys_refusal {
        return Ok((ledger, refusal));
    }
    ledger.conclude(Outcome::Failed, None);
    Err(match server_error {
        Some(Opened { response, lease, .. }) => passthrough::relay(response, lease),
        None => left.map_or(Cause::Down, |(_, cause)| cause).to_api_error().into_response(),
    })
}

/// Makes the one attempt at a request that is only watched.
pub async fn open_once(exchange: Arc<Exchange>) -> Result<(Ledger, Opened), Response> {
    let (shared, pinned) = (&exchange.shared, exchange.asked.pinned_to.clone());
    let backend = pinned.unwrap_or_else(|| shared.fleet.for_observing(&exchange.plan));
    let mut ledger = Ledger::new(Arc::clone(&exchange), Arc::clone(&backend));
    let restated = (shared.config.mode == Mode::Guard)
        .then(|| exchange.restate(&backend, Wish::default()).ok());
    let request = restated.flatten().unwrap_or_else(|| exchange.as_it_came());
    let (cause, response) = match send_once(&exchange, &backend, request, None).await {
        Ok(opened) if opened.response.status().is_success() => return Ok((ledger, opened)),
        Ok(Opened { response, lease, .. }) => {
            let failed = response.status().is_server_error();
            (failed.then_some(Cause::Error), passthrough::relay(response, lease))
        }
        Err(cause) => (Some(cause), cause.to_api_error().into_response()),
    };
    if let Some(cause) = cause {
        ledger.backend_failed(&backend, cause);
    }
    ledger.conclude(if cause.is_some() { Outcome::Failed } else { Outcome::Refused }, None);
    Err(response)
}

/// Pays for sending the client's request again, to `backend` in place of `from`.
pub async fn reopen(
    ledger: &mut Ledger,
    from: &Backend,
    backend: &Arc<Backend>,
    cause: Cause,
    remedy: Remedy,
    as_stream: bool,
) -> Option<Opened> {
    let exchange = Arc::clone(&ledger.exchange);
    let wish = Wish { as_stream, is_nudged: remedy == Remedy::Nudge, ..Wish::default() };
    let Ok(request) = exchange.outgoing(backend, wish).await else {
        ledger.missed("cannot_move");
        return None;
    };
    if !ledger.pay(from, cause).await {
        return None;
    }
    let timeout =
        exchange.plan.guard.first_token_timeout.filter(|_| as_stream || exchange.asked.stream);
    send_rescue(ledger, backend, request, timeout).await.ok()
}

/// Sends a request and waits for the head of its response.
///
/// Another kind of server than the client wrote for may lack the route, and is then asked by chat.
async fn send(
    exchange: &Exchange,
    backend: &Arc<Backend>,
    request: Outgoing,
    timeout: Option<Duration>,
) -> Result<Opened, Cause> {
    let opened = send_once(exchange, backend, request, timeout).await?;
    let (status, wish) = (opened.response.status(), opened.sent.wish);
    let lacks_route = matches!(status.as_u16(), 404 | 405 | 501)
        && exchange.has_twin()
        && !wish.as_chat
        && backend.dialect() != exchange.shared.fleet.home().dialect();
    match lacks_route.then(|| exchange.restate(backend, Wish { as_chat: true, ..wish })) {
        Some(Ok(twin)) => send_once(exchange, backend, twin, timeout).await,
        _ => Ok(opened),
    }
}

async fn send_once(
    exchange: &Exchange,
    backend: &Arc<Backend>,
    request: Outgoing,
    timeout: Option<Duration>,
) -> Result<Opened, Cause> {
    let (lease, sent_at) = (Lease::new(Arc::clone(backend)), Instant::now());
    let sending = exchange.send(backend, &request);
    let sent = match timeout {
        Some(timeout) => {
            tokio::time::timeout(timeout, sending).await.unwrap_or(Err(SendError::TimedOut))
        }
        None => sending.await,
    };
    match sent {
        Ok(response) => Ok(Opened { lease, response, sent: request, sent_at }),
        Err(error) => Err(Cause::of(&error)),
    }
}

/// Sends the request of a rescue, which only a success is good for.
pub async fn send_rescue(
    ledger: &mut Ledger,
    backend: &Arc<Backend>,
    request: Outgoing,
    timeout: Option<Duration>,
) -> Result<Opened, Unanswered> {
    let cause = match send(&ledger.exchange, backend, request, timeout).await {
        Ok(opened) if opened.response.status().is_success() => return Ok(opened),
        Ok(opened) if opened.response.status().is_server_error() => Cause::Error,
        Ok(opened) => {
            ledger.missed("refused");
            return Err(match opened.response.status() {
                StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY => Unanswered::Rejected,
                _ => Unanswered::Unavailable,
            });
        }
        Err(cause) => cause,
    };
    ledger.backend_failed(backend, cause);
    ledger.missed("backend_failed");
    Err(Unanswered::Unavailable)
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
