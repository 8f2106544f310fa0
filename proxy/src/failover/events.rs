//! A backend's stream as events, with the operator's timeouts.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use tokio::time::Instant;

use super::Cause;
use crate::api::{Event, Payload, Reader};
use crate::backend::Received;
use crate::exchange::Exchange;
use crate::shared::Shared;
use crate::sse::Splitter;

pub struct Events {
    shared: Arc<Shared>,
    body: Received,
    splitter: Splitter,
    reader: Box<dyn Reader>,
    /// How long we have waited for it since its last token. Time spent on a slow client or on a
    /// rescue is not the backend's.
    silence: Duration,
    /// How long it may be silent now.
    timeout: Option<Duration>,
    stall_timeout: Option<Duration>,
    end: Option<End>,
}

/// How the bytes ended. Whether the answer was complete is for the reader to say.
#[derive(Clone, Copy)]
pub enum End {
    Closed,
    Broken(Cause),
}

pub enum Next {
    Event(Event),
    /// Nothing more has arrived: call [`Events::wait`].
    Pending,
    End(End),
}

impl Events {
    pub fn new(
        exchange: &Exchange,
        body: Received,
        reader: Box<dyn Reader>,
        sent_at: Instant,
    ) -> Self {
        let guard = &exchange.plan.guard;
        Self {
            shared: Arc::clone(&exchange.shared),
            body,
            splitter: Splitter::default(),
            reader,
            silence: sent_at.elapsed(),
            timeout: guard.first_token_timeout,
            stall_timeout: guard.stall_timeout,
            end: None,
        }
    }

    pub fn next(&mut self) -> Next {
        let Some(raw) = self.splitter.next_event() else {
            if self.end.is_none() && self.splitter.overflows(self.shared.config.limits.event_size) {
                self.shared.metrics.refusals.count(["event_size"]);
                self.end = Some(End::Broken(Cause::Cut));
            }
            return self.end.map_or(Next::Pending, Next::End);
        };
        let event = Event::read(raw, &mut *self.reader);
        // What we can't read, such as a server's own tool call, shows as well that it is at work.
        let is_progress = match &event.payload {
            Payload::Chunk(chunk) => {
                chunk.is_opaque
                    || chunk.deltas.iter().any(|delta| delta.tokens > 0 || delta.finish.is_some())
            }
            payload => matches!(payload, Payload::Unreadable),
        };
        if is_progress {
            self.timeout = self.stall_timeout;
            self.silence = Duration::ZERO;
        }
        Next::Event(event)
    }

    /// Bytes after the last blank line, as an event. Some servers leave the last one open.
    pub fn unterminated(&mut self) -> Option<Event> {
        let rest = self.splitter.take_rest();
        (!rest.is_empty()).then(|| Event::read(rest, &mut *self.reader))
    }

    /// Returns when more has arrived or the stream has ended, and at `wake` at the latest.
    pub async fn wait(&mut self, wake: Option<Instant>) {
        // Silence matters only under a timeout, and most streams have none.
        let timed = self.timeout.map(|timeout| (Instant::now(), timeout));
        let stall = timed.map(|(start, timeout)| start + timeout.saturating_sub(self.silence));
        let frame = match wake.into_iter().chain(stall).min() {
            Some(deadline) => tokio::time::timeout_at(deadline, self.body.frame()).await,
            None => Ok(self.body.frame().await),
        };
        self.silence += timed.map_or(Duration::ZERO, |(start, _)| start.elapsed());
        match frame {
            Ok(Some(Ok(frame))) => self.splitter.push(frame.data_ref().map_or(&[], |data| data)),
            Ok(Some(Err(_))) => self.end = Some(End::Broken(Cause::Cut)),
            Ok(None) => self.end = Some(End::Closed),
            Err(_) if self.timeout.is_some_and(|timeout| self.silence >= timeout) => {
                self.end = Some(End::Broken(Cause::Stall));
            }
            Err(_) => {}
        }
    }
}
