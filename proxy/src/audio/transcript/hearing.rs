//! One backend's try at a transcript, read whole, in whichever form it comes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use plumbline_config::OnLoop;
use plumbline_guard::Level;
use tokio::time::Instant;

use super::text;
use super::wire::Said;
use crate::api::Delta;
use crate::backend::{self, Lease, Received};
use crate::exchange::Exchange;
use crate::failover::Cause;
use crate::failover::ledger::Ledger;
use crate::failover::lookout::{Lookout, Loop};
use crate::failover::open::Opened;
use crate::failover::whole::{Draft, MAX_RESPONSE_BYTES, Verdict};
use crate::headers;

pub struct Hearing {
    lease: Lease,
    sent_at: Instant,
    pub head: Parts,
    /// The body, until it is read here or taken by the relay for streams.
    pub unread: Option<Received>,
    pub body: Bytes,
    pub said: Said,
    found: Option<Loop>,
}

impl Draft for Hearing {
    fn new(_: &Arc<Exchange>, opened: Opened, _: bool, _: usize) -> Self {
        let Opened { lease, response, sent_at, .. } = opened;
        let (mut head, unread) = response.into_parts();
        headers::remove_hop_by_hop(&mut head.headers);
        let (body, said) = Default::default();
        Self { lease, sent_at, head, unread: Some(unread), body, said, found: None }
    }

    fn lease(&self) -> &Lease {
        &self.lease
    }

    async fn read(&mut self, ledger: &mut Ledger, stop_at: Option<Level>) -> Verdict {
        if let Some(body) = self.unread.take()
            && let Err(cause) = self.hear(ledger, body).await
        {
            ledger.backend_failed(&self.lease, cause);
            return Verdict::Broken(cause);
        }
        match (self.found, stop_at) {
            (Some(found), Some(level)) if found.level >= level => Verdict::Loops(found.level),
            _ => Verdict::Sound,
        }
    }

    /// A stream that is being relayed can be gone back to as well.
    fn is_complete(&self) -> bool {
        self.unread.is_none()
    }

    fn elapsed(&self) -> Duration {
        self.sent_at.elapsed()
    }

    fn id(&self) -> Option<String> {
        None
    }

    fn discard(self, _: &Ledger) {}
}

impl Hearing {
    async fn hear(&mut self, ledger: &mut Ledger, body: Received) -> Result<(), Cause> {
        self.body = backend::read_all(body, MAX_RESPONSE_BYTES).await.map_err(|_| Cause::Cut)?;
        if headers::is_event_stream(&self.head.headers) {
            self.said = Said::in_stream(&self.body)?;
        } else {
            self.said.text = text::words(&self.body);
        }
        let delta = Delta { content: self.said.text.clone(), ..Delta::default() };
        (_, self.found) = Lookout::new(&ledger.exchange).read(&delta);
        if let Some(found) = &self.found {
            ledger.backend_looped(&self.lease, found);
        }
        Ok(())
    }

    /// After how many code points it is to be ended, if it is.
    pub fn end(&self, exchange: &Exchange) -> Option<usize> {
        self.found.filter(|found| is_ended(exchange, found)).map(|found| found.onset)
    }
}

pub fn is_ended(exchange: &Exchange, found: &Loop) -> bool {
    exchange.plan.guard.on_loop == OnLoop::Stop && found.level == Level::Certain
}
