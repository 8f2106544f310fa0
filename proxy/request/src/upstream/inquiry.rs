//! Holds back a failure that came before any output, until the server has shown whose it is.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use plumbline_config::Mode;
use plumbline_net::body::ApiError;
use plumbline_protocol::event::{Event, Payload};
use plumbline_protocol::request::Medium;
use plumbline_protocol::sse;
use serde_json::json;
use tokio::task::JoinHandle;

use super::{Framing, Next, Upstream, blame};
use crate::fault::Fault;

pub struct Inquiry {
    /// `None` after a cut.
    error: Option<Event>,
    /// Gives the server's reason, if the request is at fault.
    asking: JoinHandle<Option<Bytes>>,
}

impl Upstream {
    /// For an `error` event, or else for a cut, with no output before it.
    pub(super) fn inquire(&mut self, error: Option<Event>) -> Next {
        let (exchange, backend) = (Arc::clone(&self.exchange), Arc::clone(self.backend()));
        let blames_client =
            matches!(error, Some(Event { payload: Payload::Error { is_clients: true }, .. }));
        // A response's failure has no code that could blame anyone.
        let is_silent_on_blame = match &error {
            Some(_) => exchange.api.refers_to_stored_responses() && !self.overrides.as_chat,
            None => !self.progress.has_events(),
        };
        let may_ask = exchange.plan.mode == Mode::Guard
            && exchange.request.info.medium == Medium::Text
            && self.is_event_stream
            && !backend.down.is_set();
        let asking = if may_ask && blames_client {
            tokio::spawn(
                async move { (!blame::is_dead(&exchange, &backend).await).then(Bytes::new) },
            )
        } else if may_ask && is_silent_on_blame {
            tokio::spawn(blame::hidden_refusal(exchange, backend, self.overrides.as_chat))
        } else {
            return self.conclude(error, blames_client.then(Bytes::new));
        };
        self.inquiry = Some(Box::new(Inquiry { error, asking }));
        Next::Pending
    }

    /// Nothing is lost if it is cancelled.
    pub(super) async fn settle_inquiry(&mut self) {
        let Some(inquiry) = &mut self.inquiry else { return };
        let reason = (&mut inquiry.asking).await.unwrap_or_default();
        let (error, at) = (self.inquiry.take().and_then(|it| it.error), self.ahead.len());
        let next = self.conclude(error, reason);
        self.ahead.insert(at, next);
    }

    fn conclude(&mut self, error: Option<Event>, reason: Option<Bytes>) -> Next {
        let raw = match (error, reason) {
            (None, None) => return self.fail(Fault::Cut),
            (Some(error), None) => {
                self.error_event = Some(error.raw);
                return self.fail(Fault::Error);
            }
            (Some(error), Some(_)) => error.raw,
            (None, Some(reason)) => {
                (self.framing, self.body) = (Framing::Ended, Err(Ok(())));
                self.refusal_event(&reason)
            }
        };
        self.progress.finish();
        self.ahead
            .push_back(Next::Event(Event { raw, payload: Payload::Error { is_clients: true } }));
        Next::Fault(Fault::Refused)
    }

    /// All of a stream that only tells of a refusal.
    fn refusal_event(&self, reason: &[u8]) -> Bytes {
        let message = blame::message_of(reason).unwrap_or("the backend refused the request".into());
        let error =
            json!({"error": {"message": message, "type": "invalid_request_error", "code": 400}});
        let (event, mut stream) = (sse::event(&error), Vec::new());
        if !self.exchange.request.info.stream {
            return event;
        }
        let ours = ApiError::new(StatusCode::BAD_REQUEST, "invalid_request", message);
        let mut writer =
            self.exchange.format_of(self.overrides).writer(self.exchange.answer_context());
        writer.fail(&mut stream, Some(event.as_ref()), &ours);
        stream.into()
    }
}
