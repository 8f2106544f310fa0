//! Keeps a waiting client from hanging up.

use std::time::Duration;

use bytes::Bytes;
use plumbline_request::fault::Fault;
use tokio::time::Instant;

use super::client::ClientStream;

/// How often a comment goes out while a broken answer waits for its rescue.
pub const COMMENT_INTERVAL: Duration = Duration::from_secs(2);
/// After so long without a byte, a client gets an event that resets its idle timer. An answer that
/// may be healthy gets nothing sooner.
pub const LONG_WAIT: Duration = Duration::from_secs(10);

/// What the client gets while a rescue or an ending is being worked out.
pub struct Waiting {
    /// `None` if the answer may be a healthy one.
    comment: Option<Bytes>,
    event: Bytes,
    last_event: Instant,
}

impl Waiting {
    pub fn new(
        client: &mut ClientStream,
        last_sent: Option<Instant>,
        fault: Option<Fault>,
    ) -> Self {
        let may_be_healthy = matches!(fault, Some(Fault::Loop(alarm)) if !alarm.is_proven())
            || matches!(fault, Some(Fault::Broken(_)));
        Self {
            comment: (!may_be_healthy).then(|| client.comment()),
            event: client.keep_alive(),
            last_event: last_sent.unwrap_or_else(Instant::now),
        }
    }

    /// Called every [`COMMENT_INTERVAL`].
    pub fn keep_alive(&mut self) -> Option<Bytes> {
        if self.last_event.elapsed() < LONG_WAIT {
            return self.comment.clone();
        }
        self.last_event = Instant::now();
        Some(self.event.clone())
    }
}
