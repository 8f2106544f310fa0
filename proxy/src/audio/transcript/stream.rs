//! A streamed transcript. It is held and watched as chat is. At its first trouble another backend
//! hears the whole recording, and the client gets the part of that which it lacks.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http_body::Frame;
use http_body_util::StreamBody;
use plumbline_config::OnLoop;
use tokio::time::Instant;

use super::hearing::{Hearing, is_ended};
use super::seam;
use super::wire::{Said, Wire};
use crate::api::{Event, Payload};
use crate::audio::{self, event};
use crate::body::{self, Response};
use crate::failover::events::{End, Events, Next};
use crate::failover::ledger::{Ledger, Outcome};
use crate::failover::lookout::{Lookout, Loop, first_chars};
use crate::failover::open::Opened;
use crate::failover::stream::KEEP_ALIVE_INTERVAL;
use crate::failover::stream::hold::Hold;
use crate::failover::whole::{self, Draft, Fate};
use crate::failover::{Cause, Remedy, mark};

/// A week of talk. A longer transcript is still relayed and watched, but isn't redone.
const MAX_TEXT_BYTES: usize = 8 << 20;

pub fn answer(ledger: Ledger, opened: Opened) -> Response {
    let (exchange, sent_at) = (Arc::clone(&ledger.exchange), opened.sent_at);
    let (guard, keep_alive) = (&exchange.plan.guard, exchange.api.format().keep_alive());
    let mut first = Hearing::new(&exchange, opened, false, 0);
    let (mut head, rescued) = (first.head.clone(), ledger.rescued());
    head.headers.remove(CONTENT_LENGTH);
    let mut relay = Relay {
        events: first
            .unread
            .take()
            .map(|body| Events::new(&exchange, body, Box::new(Wire), sent_at)),
        lookout: Lookout::new(&exchange),
        hold: Hold::new(if audio::acts_on_loops(&exchange) {
            guard.max_hold
        } else {
            Duration::ZERO
        }),
        may_move: guard.on_loop == OnLoop::Failover,
        is_settled: false,
        sent: Said::default(),
        out: Vec::new(),
        ledger,
        first,
    };
    // Runs only while hyper polls it: a slow client slows the backend, and one that leaves drops it.
    let frames = async_stream::stream! {
        while relay.events.is_some() {
            let trouble = relay.follow().await;
            if let Some(bytes) = relay.take() {
                yield Ok(Frame::data(bytes));
            }
            let Some(trouble) = trouble else { continue };
            let mut mending = Box::pin(relay.mend(trouble));
            let result = loop {
                match tokio::time::timeout(KEEP_ALIVE_INTERVAL, &mut mending).await {
                    Ok(result) => break result,
                    Err(_) => yield Ok(Frame::data(Bytes::from(keep_alive))),
                }
            };
            drop(mending);
            if let Some(bytes) = relay.take() {
                yield Ok(Frame::data(bytes));
            }
            if let Err(cause) = result {
                yield Err(cause.name());
            }
        }
    };
    let mut response = Response::from_parts(head, body::boxed(StreamBody::new(frames)));
    mark(&mut response, rescued);
    response
}

struct Relay {
    ledger: Ledger,
    first: Hearing,
    /// `None` once nothing more is wanted of the first backend.
    events: Option<Events>,
    lookout: Lookout,
    hold: Hold,
    /// A loop is checked against a second hearing once, since that covers the whole recording.
    may_move: bool,
    /// The books are closed, and whatever else comes is passed on.
    is_settled: bool,
    /// What the client has.
    sent: Said,
    out: Vec<u8>,
}

enum Trouble {
    Loop(Loop),
    /// With the backend's own error event, if it sent one.
    Broken(Cause, Option<Bytes>),
}

impl Relay {
    /// Reads until there is something to send or to decide.
    async fn follow(&mut self) -> Option<Trouble> {
        loop {
            let now = Instant::now();
            while self.hold.ready(&self.lookout, now).next().is_some() {
                self.release();
            }
            let events = self.events.as_mut()?;
            let trouble = match events.next() {
                Next::Event(event) => self.accept(event, now),
                Next::Pending if !self.out.is_empty() => return None,
                Next::Pending => {
                    events.wait(self.hold.deadline(&self.lookout, now)).await;
                    None
                }
                Next::End(end) => {
                    let last = events.unterminated().filter(|_| matches!(end, End::Closed));
                    last.and_then(|event| self.accept(event, now)).or_else(|| self.stop(end))
                }
            };
            if trouble.is_some() {
                return trouble;
            }
        }
    }

    fn accept(&mut self, mut event: Event, now: Instant) -> Option<Trouble> {
        let (mut mark, mut found, mut outcome) = (None, None, None);
        match &mut event.payload {
            _ if self.is_settled => outcome = Some(Outcome::Complete),
            Payload::Chunk(chunk) => {
                for delta in &mut chunk.deltas {
                    self.ledger.heard(0, delta, false);
                    // It ends only one window of the recording, and the guard reads on.
                    let finish = delta.finish.take();
                    (mark, found) = self.lookout.read(delta);
                    delta.finish = finish;
                }
            }
            Payload::Error { is_clients: false }
                if !audio::only_observes(&self.ledger.exchange) =>
            {
                return Some(Trouble::Broken(Cause::Error, Some(event.raw)));
            }
            Payload::Error { is_clients: false } => {
                self.ledger.backend_failed(self.first.lease(), Cause::Error);
                outcome = Some(Outcome::Failed);
            }
            Payload::Error { is_clients: true } => outcome = Some(Outcome::Refused),
            Payload::Done => outcome = Some(Outcome::Complete),
            Payload::Comment | Payload::Unreadable => {}
        }
        self.sent.model_on(&event);
        self.hold.push(event, mark.into_iter().collect(), now);
        if let Some(outcome) = outcome {
            self.release_all();
            self.is_settled = true;
            self.ledger.conclude(outcome, None);
        }
        self.ledger.backend_looped(self.first.lease(), &found?);
        found.map(Trouble::Loop)
    }

    fn stop(&mut self, end: End) -> Option<Trouble> {
        let held_is_open = self.hold.deltas().last().map(|delta| delta.finish.is_none());
        let cause = match end {
            _ if self.is_settled => None,
            End::Broken(cause) => Some(cause),
            End::Closed => held_is_open.unwrap_or(self.sent.is_open).then_some(Cause::Cut),
        };
        if cause.is_none() {
            self.release_all();
            self.close(Bytes::new(), Outcome::Complete);
        }
        cause.map(|cause| Trouble::Broken(cause, None))
    }

    /// An error breaks the client's connection, as the backend's broke.
    async fn mend(&mut self, trouble: Trouble) -> Result<(), Cause> {
        let can_join = !self.sent.has_gaps && !audio::only_observes(&self.ledger.exchange);
        match trouble {
            Trouble::Loop(found) if is_ended(&self.ledger.exchange, &found) => {
                self.close(self.sent.close("", &self.sent, true), Outcome::Ended);
            }
            Trouble::Loop(Loop { level, .. }) if self.may_move => {
                self.may_move = false;
                if can_join
                    && let Some(second) =
                        whole::redo(&mut self.ledger, &self.first, Remedy::Move, level, false).await
                {
                    self.join(second);
                } else {
                    // Nothing more can come of waiting.
                    self.release_all();
                    self.hold = Hold::new(Duration::ZERO);
                }
            }
            Trouble::Loop(_) => {}
            Trouble::Broken(cause, error) => {
                self.ledger.backend_failed(self.first.lease(), cause);
                if can_join && let Some(second) = self.hear_again(cause).await {
                    self.join(second);
                    return Ok(());
                }
                self.release_all();
                if audio::only_observes(&self.ledger.exchange) {
                    self.close(Bytes::new(), Outcome::Failed);
                    return Err(cause);
                }
                let error = error.unwrap_or_else(|| event(&cause.to_api_error().to_json()));
                self.close(self.sent.fail(&error), Outcome::Failed);
            }
        }
        Ok(())
    }

    async fn hear_again(&mut self, cause: Cause) -> Option<Hearing> {
        let second = whole::restart(&mut self.ledger, &self.first, cause, false).await?;
        let (hearing, fate) = whole::choose(&mut self.ledger, second, false).await;
        (!matches!(fate, Fate::Fail(_))).then_some(hearing)
    }

    fn join(&mut self, mut second: Hearing) {
        let end = second.end(&self.ledger.exchange);
        let said = &mut second.said;
        said.text.truncate(first_chars(&said.text, end.unwrap_or(usize::MAX)).len());
        let (at, needs_space) = seam::resume(&self.sent.text, &said.text);
        let rest = [if needs_space { " " } else { "" }, &said.text[at..]].concat();
        let outcome = if end.is_some() { Outcome::Ended } else { Outcome::Complete };
        self.close(self.sent.close(&rest, said, end.is_some()), outcome);
    }

    fn close(&mut self, last: Bytes, outcome: Outcome) {
        self.out.extend_from_slice(&last);
        self.events = None;
        self.hold = Hold::new(Duration::ZERO);
        self.ledger.conclude(outcome, None);
    }

    fn release(&mut self) {
        let Some(event) = self.hold.pop() else { return };
        self.out.extend_from_slice(&event.raw);
        self.sent.add(&event);
        if self.sent.text.len() > MAX_TEXT_BYTES {
            (self.sent.text, self.sent.has_gaps) = (String::new(), true);
        }
    }

    fn release_all(&mut self) {
        while !self.hold.is_empty() {
            self.release();
        }
    }

    fn take(&mut self) -> Option<Bytes> {
        (!self.out.is_empty()).then(|| std::mem::take(&mut self.out).into())
    }
}
