//! Gets a request answered: by its first backend if all goes well, else by another.
//!
//! [`open`] finds a backend that accepts the request. A streamed answer then goes through
//! `stream`, which can move it in mid-sentence; any other through `whole`, which starts over.
//! Both read with a [`lookout::Lookout`] and keep their books in a [`ledger::Ledger`].

mod budget;
pub mod events;
pub mod ledger;
pub mod lookout;
mod observe;
pub mod open;
pub mod stream;
mod usage;
pub mod whole;

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use http::header::CONTENT_ENCODING;
use plumbline_config::{Mode, OnLoop};

pub use budget::RetryBudget;

use crate::backend::SendError;
use crate::body::{ApiError, Response};
use crate::exchange::Exchange;
use crate::stack::passthrough;
use crate::{dialect, headers};
use ledger::Outcome;

/// How long a rescue may keep an answer waiting that could as well go on where it is.
const PATIENCE_WITH_A_WAY_BACK: Duration = Duration::from_secs(30);
/// How long a rescue's backend may be silent when there is nothing to go back to.
const PATIENCE_WITHOUT: Duration = Duration::from_secs(600);

pub async fn answer(exchange: Exchange) -> Response {
    let exchange = Arc::new(exchange);
    if let Some(relay) = exchange.api.own_relay(&exchange.asked) {
        return relay(exchange).await;
    }
    if exchange.shared.config.mode == Mode::Observe || exchange.asked.is_watched_only {
        return observe::answer(exchange).await;
    }
    let guard = &exchange.plan.guard;
    let can_stop_early = matches!(guard.on_loop, OnLoop::Failover | OnLoop::Stop);
    let assembles = !exchange.asked.stream
        && guard.stream_upstream
        && can_stop_early
        && (exchange.original.is_none() || exchange.has_twin())
        && dialect::can_stream(&exchange.request);
    let (mut ledger, opened) = match open::open(exchange, assembles).await {
        Ok(found) => found,
        Err(response) => return response,
    };
    let (status, head) = (opened.response.status(), opened.response.headers());
    let mut response = if !status.is_success() || head.contains_key(CONTENT_ENCODING) {
        ledger.conclude(Outcome::Refused, None);
        passthrough::relay(opened.response, opened.lease)
    } else if headers::is_event_stream(head) && !assembles {
        let rescued = ledger.rescued();
        let mut response = stream::answer(ledger, opened);
        mark(&mut response, rescued);
        return response;
    } else {
        whole::answer(&mut ledger, opened, assembles).await
    };
    mark(&mut response, ledger.rescued());
    response
}

pub fn mark(response: &mut Response, rescued: Option<Cause>) {
    if let Some(cause) = rescued {
        response
            .headers_mut()
            .insert(headers::RESCUED, http::HeaderValue::from_static(cause.name()));
    }
}

/// Why an answer leaves a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It takes no connections.
    Down,
    /// The connection or the stream broke off.
    Cut,
    /// It answered 5xx, or sent an error event.
    Error,
    /// It was silent for longer than the operator allows.
    Stall,
    Loop,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::Cut => "cut",
            Self::Error => "error",
            Self::Stall => "stall",
            Self::Loop => "loop",
        }
    }

    /// What the client is told when no rescue worked.
    pub fn to_api_error(self) -> ApiError {
        let failure = |code, what| ApiError::new(StatusCode::BAD_GATEWAY, code, what);
        let ApiError { status, code, message: what } = match self {
            Self::Down => SendError::Refused(String::new()).to_api_error(),
            Self::Cut => SendError::Cut(String::new()).to_api_error(),
            Self::Stall => SendError::TimedOut.to_api_error(),
            Self::Error => failure("backend_error", "the backend failed"),
            Self::Loop => failure("loop", "the answer loops"),
        };
        ApiError::new(status, code, format!("{what}, and no backend could finish the answer"))
    }
}

/// How the next backend is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Another backend, with the same settings.
    Move,
    /// Any backend, with a repetition penalty.
    Nudge,
}
