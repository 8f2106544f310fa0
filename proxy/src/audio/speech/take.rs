//! One backend's try at the speech, as far as it has been read.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use plumbline_config::OnLoop;
use plumbline_guard::{Channel, Level, LoopKind};
use tokio::time::Instant;

use super::bound;
use super::feed::Feed;
use super::gauge::{Gauge, State};
use crate::api::Content;
use crate::backend::Lease;
use crate::exchange::Exchange;
use crate::failover::Cause;
use crate::failover::ledger::{Ledger, Outcome};
use crate::failover::lookout::Loop;
use crate::failover::open::Opened;
use crate::failover::whole::{Draft, MAX_RESPONSE_BYTES, Verdict};
use crate::{audio, headers};

pub struct Take {
    lease: Lease,
    head: Parts,
    sent_at: Instant,
    feed: Feed,
    /// `None` if there is no bound.
    gauge: Option<Gauge>,
    /// Whether the gauge decides what goes out, or only looks on.
    acts: bool,
    /// Read, and not yet sent.
    kept: Vec<u8>,
}

impl Draft for Take {
    fn new(exchange: &Arc<Exchange>, opened: Opened, _: bool, _: usize) -> Self {
        let Opened { lease, response, sent_at, .. } = opened;
        let (mut head, body) = response.into_parts();
        headers::remove_hop_by_hop(&mut head.headers);
        let (guard, event_size) = (&exchange.plan.guard, exchange.shared.config.limits.event_size);
        let request = exchange.original.as_ref().and_then(Content::json);
        let gauge = request.filter(|_| guard.on_loop != OnLoop::Off).and_then(|request| {
            let Some(limit) = bound::of(request) else {
                exchange.shared.metrics.speech_skipped.count(["request"]);
                return None;
            };
            let format = request.get::<&str>("response_format").unwrap_or_default();
            Some(Gauge::new(limit, &head.headers, format.starts_with("pcm"), event_size))
        });
        // A file had been generated when its head came, however long that took.
        let is_timed = !head.headers.contains_key(CONTENT_LENGTH);
        let first = guard.first_token_timeout.map(|time| time.saturating_sub(sent_at.elapsed()));
        let feed =
            Feed::new(body, first.filter(|_| is_timed), guard.stall_timeout.filter(|_| is_timed));
        let acts = audio::acts_on_loops(exchange);
        Self { lease, head, sent_at, feed, gauge, acts, kept: Vec::new() }
    }

    fn lease(&self) -> &Lease {
        &self.lease
    }

    async fn read(&mut self, ledger: &mut Ledger, _: Option<Level>) -> Verdict {
        let is_file = self.head.headers.contains_key(CONTENT_LENGTH);
        let enough = if is_file { MAX_RESPONSE_BYTES } else { 1 };
        while self.end().is_none() && self.kept.len() < enough {
            let piece = self.next(ledger).await;
            self.kept.extend_from_slice(&piece);
        }
        match self.feed.end {
            _ if self.is_cut() => Verdict::Loops(Level::Certain),
            _ if self.reports_failure() => Verdict::Broken(Cause::Error),
            Some(Err(cause)) => Verdict::Broken(cause),
            _ => Verdict::Sound,
        }
    }

    fn is_complete(&self) -> bool {
        self.feed.end == Some(Ok(()))
    }

    fn elapsed(&self) -> Duration {
        self.sent_at.elapsed()
    }

    fn id(&self) -> Option<String> {
        None
    }

    fn discard(self, _: &Ledger) {}
}

impl Take {
    /// Reads a piece, and gives what may go out now.
    pub async fn next(&mut self, ledger: &mut Ledger) -> Bytes {
        let piece = self.feed.next().await;
        let before = self.state();
        let mut passed = None;
        if let Some(gauge) = &mut self.gauge {
            let mut within = gauge.pass(piece.clone());
            if self.feed.end == Some(Ok(())) {
                within = [within, gauge.rest()].concat().into();
            }
            passed = self.acts.then_some(within);
        }
        match self.state().filter(|&state| Some(state) != before) {
            Some(State::Overrun) => ledger.backend_looped(&self.lease, &OVERRUN),
            Some(State::Lost) => ledger.exchange.shared.metrics.speech_skipped.count(["format"]),
            Some(State::Failed) => ledger.backend_failed(&self.lease, Cause::Error),
            Some(State::Measuring | State::Done) | None => {}
        }
        if let Some(Err(cause)) = self.feed.end {
            ledger.backend_failed(&self.lease, cause);
        }
        passed.unwrap_or(piece)
    }

    /// The response's head, and what has been read of its body.
    pub fn opening(&mut self) -> (Parts, Bytes) {
        let mut kept = std::mem::take(&mut self.kept);
        if let Some(gauge) = self.gauge.as_ref().filter(|_| self.is_cut()) {
            gauge.mend(&mut kept);
        }
        (self.head.clone(), kept.into())
    }

    /// `Some` once nothing more is to be read.
    pub fn end(&self) -> Option<Result<(), Cause>> {
        if self.is_cut() { Some(Ok(())) } else { self.feed.end }
    }

    /// How the answer turned out, as soon as that is known.
    pub fn outcome(&self) -> Option<Outcome> {
        match (self.state(), self.feed.end) {
            _ if self.is_cut() => Some(Outcome::Ended),
            (Some(State::Failed), _) | (_, Some(Err(_))) => Some(Outcome::Failed),
            (Some(State::Done), _) | (_, Some(Ok(()))) => Some(Outcome::Complete),
            (_, None) => None,
        }
    }

    /// Whether less may go out than the backend announced.
    pub fn may_be_cut(&self) -> bool {
        self.is_cut()
            || (self.acts && self.end().is_none() && self.state() == Some(State::Measuring))
    }

    /// Whether the backend has sent an error event of its own.
    pub fn reports_failure(&self) -> bool {
        self.state() == Some(State::Failed)
    }

    fn is_cut(&self) -> bool {
        self.acts && self.state() == Some(State::Overrun)
    }

    fn state(&self) -> Option<State> {
        self.gauge.as_ref().map(Gauge::state)
    }
}

const OVERRUN: Loop = Loop {
    choice: 0,
    level: Level::Certain,
    kind: LoopKind::Overrun,
    channel: Channel::Content,
    onset: 0,
    is_new: true,
};
