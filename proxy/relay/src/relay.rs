//! Picks the sink for a request.

use std::sync::Arc;

use plumbline_config::{Config, Mode, OnLoop};
use plumbline_net::body::Response;
use plumbline_protocol::dialect;
use plumbline_protocol::request::Medium;
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::Observer;

use crate::log::AnswerLog;
use crate::retry_budget::RetryBudget;
use crate::stored::ResponseStore;
use crate::{buffer, open, speech, stream, tap};

/// What the answers of one generation of the configuration share.
pub struct Relay {
    budget: Arc<RetryBudget>,
    pub store: Arc<ResponseStore>,
}

impl Relay {
    /// It keeps the stored responses of `before`, and its budget unless that is set anew.
    pub fn new(config: &Config, before: Option<&Self>) -> Self {
        let budget = RetryBudget::new(&config.guard);
        let kept = before.map(|old| &old.budget).filter(|old| old.is_set_as(&budget));
        Self {
            budget: kept.map_or_else(|| Arc::new(budget), Arc::clone),
            store: before.map(|old| Arc::clone(&old.store)).unwrap_or_default(),
        }
    }

    pub async fn answer(&self, exchange: Arc<Exchange>, observer: Box<dyn Observer>) -> Response {
        let (budget, store) = (Arc::clone(&self.budget), Arc::clone(&self.store));
        let mut log = AnswerLog::new(Arc::clone(&exchange), observer, budget, store);
        let info = &exchange.request.info;
        let is_watched_only = exchange.plan.mode == Mode::Observe || info.is_watched_only;
        let mut as_stream = !is_watched_only && can_assemble(&exchange);
        loop {
            let upstream = match open::open(&mut log, as_stream).await {
                Ok(upstream) => upstream,
                Err(response) => return response,
            };
            if is_watched_only {
                return tap::answer(log, upstream);
            }
            if info.medium == Medium::Speech {
                return Box::pin(speech::answer(log, upstream)).await;
            }
            if upstream.is_event_stream() && !as_stream {
                return stream::answer(log, upstream);
            }
            match buffer::answer(&mut log, upstream).await {
                Some(response) => return response,
                // The stream was our idea, and the request may do better as it came.
                None => as_stream = false,
            }
        }
    }
}

/// Whether a whole answer is asked for as a stream, so that a loop in it can be dropped early.
fn can_assemble(exchange: &Exchange) -> bool {
    let (guard, request) = (&exchange.plan.guard, &exchange.request);
    guard.stream_upstream
        && !request.info.stream
        && matches!(guard.on_loop, OnLoop::Failover | OnLoop::Stop)
        && (request.original.is_none() || exchange.has_chat_equivalent())
        && dialect::can_stream(&request.chat)
}
