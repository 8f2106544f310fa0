//! A streamed answer, which may be finished by another backend than the one that began it.
//!
//! ```text
//!              ┌──────── goes back, or another leg takes over ────────┐
//!              ▼                                                      │
//! ──▶ following a leg ──── loop, cut, error or stall ────▶ rescuing ──┘
//!              │                                              │ nothing worked
//!              ▼ no leg left                                  ▼
//!          settling: usage, ending  ◀────────── ended as a loop, or an error event
//! ```
//!
//! A [`Leg`] is one backend's stream. Legs form a stack, of which only the top is read: with
//! several choices, the first leg waits while another finishes the one that was taken from it.

mod continuation;
mod cut;
pub mod hold;
mod leg;
mod outbox;
mod rescue;
mod seam;
mod transcript;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http_body::Frame;
use http_body_util::StreamBody;
use plumbline_config::OnLoop;
use plumbline_guard::Level;
use tokio::time::Instant;

use super::ledger::{Ledger, Outcome};
use super::open::Opened;
use super::{Cause, Remedy, usage};
use crate::api::Usage;
use crate::backend::Backend;
use crate::body::{self, Response};
use crate::headers;
use leg::{Fault, Leg, Trouble};
use outbox::Outbox;
use rescue::Rescue;

pub const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(2);

pub fn answer(ledger: Ledger, mut opened: Opened) -> Response {
    let mut head = Response::new(body::full("")).into_parts().0;
    (head.status, head.headers) =
        (opened.response.status(), std::mem::take(opened.response.headers_mut()));
    headers::remove_hop_by_hop(&mut head.headers);
    head.headers.remove(CONTENT_LENGTH);
    let keep_alive = Bytes::from_static(ledger.exchange.api.format().keep_alive().as_bytes());
    let mut outbox = Outbox::new(&ledger.exchange);
    if opened.sent.wish.as_chat {
        outbox.start_rewriting();
    }
    let mut relay = Relay {
        outbox,
        latest: Arc::clone(&opened.lease),
        legs: vec![Leg::first(&ledger.exchange, opened)],
        ledger,
        moved: BTreeSet::new(),
        nudged: BTreeSet::new(),
        prompt_tokens: None,
        outcome: Outcome::Complete,
    };
    let frame = |bytes| Ok::<_, Infallible>(Frame::data(bytes));
    // Runs only while hyper polls it: a slow client slows the backend, and one that leaves drops it.
    let frames = async_stream::stream! {
        loop {
            let (mut work, is_last) = match relay.follow().await {
                Step::Send(bytes) => {
                    yield frame(bytes);
                    continue;
                }
                Step::Mend(trouble) => (futures_util::FutureExt::boxed(relay.mend(trouble)), false),
                Step::Settle => (futures_util::FutureExt::boxed(relay.settle()), true),
            };
            while tokio::time::timeout(KEEP_ALIVE_INTERVAL, &mut work).await.is_err() {
                yield frame(keep_alive.clone());
            }
            if is_last {
                break;
            }
        }
        if let Some(bytes) = relay.outbox.take() {
            yield frame(bytes);
        }
    };
    Response::from_parts(head, body::boxed(StreamBody::new(frames)))
}

struct Relay {
    ledger: Ledger,
    legs: Vec<Leg>,
    outbox: Outbox,
    /// The backend that most recently took on any of the answer.
    latest: Arc<Backend>,
    /// Choices that have been moved, or nudged, because of a loop. Each happens once.
    moved: BTreeSet<usize>,
    nudged: BTreeSet<usize>,
    /// Of the client's own prompt, if a backend has said.
    prompt_tokens: Option<u64>,
    outcome: Outcome,
}

enum Step {
    Send(Bytes),
    Mend(Trouble),
    Settle,
}

impl Relay {
    /// Reads the top leg until there is something to send or to decide.
    async fn follow(&mut self) -> Step {
        let mut now = Instant::now();
        while let Some(leg) = self.legs.last_mut() {
            // Trouble comes first: the event that raised it must not get out.
            if let Some(trouble) = leg.trouble() {
                return self.outbox.take().map_or(Step::Mend(trouble), Step::Send);
            }
            while let Some(event) = leg.release(now) {
                self.outbox.deliver(event);
            }
            if leg.was_refused() {
                self.outcome = Outcome::Refused;
            }
            // Clients hang up on the last event, often before the backend has closed its stream.
            if self.outbox.is_done() {
                self.ledger.conclude(self.outcome, leg.prompt_tokens());
            }
            if leg.is_spent() {
                self.retire();
            } else if !leg.read(&mut self.ledger, now) {
                match self.outbox.take() {
                    Some(bytes) => return Step::Send(bytes),
                    None => leg.wait(&mut self.ledger, now).await,
                }
                now = Instant::now();
            }
        }
        self.outbox.take().map_or(Step::Settle, Step::Send)
    }

    /// Drops the top leg, which aborts its request if it is still running.
    fn retire(&mut self) {
        let Some(leg) = self.legs.pop() else { return };
        self.prompt_tokens = self.prompt_tokens.or(leg.prompt_tokens());
        if let Some((choice, tokens)) = leg.completion_tokens(self.ledger.exchange.asked.choices) {
            self.outbox.transcript(choice).exact_tokens = Some(tokens);
        }
        if leg.closed_cleanly() {
            self.outbox.end_as_it_came();
        }
        self.ledger.discarded(&leg.lease, leg.discarded_tokens());
    }

    async fn mend(&mut self, trouble: Trouble) {
        let (choice, remedies) = (trouble.choice, self.remedies(trouble));
        let Some(leg) = self.legs.last_mut() else { return };
        leg.acknowledge();
        let (channel, _) = self.outbox.transcript(choice).last_passage();
        let (from, ahead) = (Arc::clone(&leg.lease), leg.held_text(choice, channel));
        for remedy in remedies {
            if remedy == Remedy::Nudge {
                self.nudged.insert(choice);
            }
            let transcript = self.outbox.transcript(choice);
            match rescue::attempt(&mut self.ledger, &from, trouble, remedy, transcript, &ahead)
                .await
            {
                Rescue::TakenOver(next, method) => return self.hand_over(trouble, *next, method),
                Rescue::NoTokensLeft if matches!(trouble.fault, Fault::Broken(_)) => {
                    self.give_up_choice(choice);
                    return self.outbox.finish_at_length(choice);
                }
                Rescue::NoTokensLeft | Rescue::Failed => {}
            }
        }
        self.go_on_without_rescue(trouble);
    }

    fn remedies(&mut self, Trouble { choice, fault }: Trouble) -> Vec<Remedy> {
        let exchange = &self.ledger.exchange;
        let (level, is_new) = match fault {
            Fault::Broken(_) | Fault::Aborted => return vec![Remedy::Move],
            _ if exchange.plan.guard.on_loop != OnLoop::Failover => return Vec::new(),
            Fault::Loop(found) => (found.level, found.is_new),
            Fault::EndedAsLoop => (Level::Certain, true),
        };
        let is_certain = level == Level::Certain;
        let is_rigid = self.outbox.transcript(choice).is_rigid(exchange);
        // An alarm that only rose has had its chance to move, unless moving had to wait for certainty.
        let moves = !self.moved.contains(&choice) && if is_rigid { is_certain } else { is_new };
        let nudges =
            is_certain && !is_rigid && exchange.plan.guard.nudge && !self.nudged.contains(&choice);
        [moves.then_some(Remedy::Move), nudges.then_some(Remedy::Nudge)]
            .into_iter()
            .flatten()
            .collect()
    }

    fn hand_over(&mut self, trouble: Trouble, next: Leg, method: &'static str) {
        let cause = trouble.fault.cause();
        if cause == Cause::Loop {
            self.moved.insert(trouble.choice);
        }
        self.outbox.rescued(cause);
        if let Some(leg) = self.legs.last() {
            let id = self.outbox.completion_id();
            self.ledger.took_over(&leg.lease, &next.lease, cause, method, id.as_deref());
        }
        self.give_up_choice(trouble.choice);
        self.latest = Arc::clone(&next.lease);
        self.legs.push(next);
    }

    fn go_on_without_rescue(&mut self, Trouble { choice, fault }: Trouble) {
        let exchange = &self.ledger.exchange;
        match fault {
            Fault::Loop(found) if found.level == Level::Certain => {
                // Half a tool call that claims to be finished would be worse than an error.
                let is_rigid = self.outbox.transcript(choice).is_rigid(exchange);
                let is_error = is_rigid && exchange.plan.guard.on_loop == OnLoop::Failover;
                self.give_up_choice(choice);
                if is_error {
                    self.fail(Cause::Loop, None);
                } else {
                    self.outcome = Outcome::Ended;
                    self.outbox.finish_as_loop(choice);
                }
            }
            Fault::Broken(cause) => {
                let Some(leg) = self.legs.last_mut() else { return };
                let (held, error) = leg.drain();
                held.into_iter().for_each(|event| self.outbox.deliver(event));
                self.fail(cause, error);
            }
            // The text goes through. Where the server ended it, its own finish says so.
            Fault::Loop(_) => {}
            Fault::EndedAsLoop => self.outcome = Outcome::Ended,
            Fault::Aborted => self.outcome = Outcome::Failed,
        }
    }

    fn give_up_choice(&mut self, choice: usize) {
        self.outbox.start_rewriting();
        if let Some(leg) = self.legs.last_mut() {
            leg.mute(choice);
            if leg.is_spent() {
                self.retire();
            }
        }
    }

    /// Ends the whole stream with an error event: the backend's own, if it sent one.
    fn fail(&mut self, cause: Cause, backend_error: Option<Bytes>) {
        self.outcome = Outcome::Failed;
        while !self.legs.is_empty() {
            self.retire();
        }
        self.outbox.fail(backend_error, &cause.to_api_error());
    }

    /// Writes the ending that no backend wrote.
    async fn settle(&mut self) {
        self.ledger.conclude(self.outcome, self.prompt_tokens);
        let exchange = &self.ledger.exchange;
        let mut counted = None;
        if self.outbox.needs_usage() {
            let mut completion_tokens = 0u64;
            for transcript in self.outbox.transcripts() {
                let tokens = match transcript.exact_tokens {
                    Some(tokens) => Some(tokens),
                    None => usage::tokens_in(exchange, &self.latest, &transcript.all_text()).await,
                };
                completion_tokens =
                    completion_tokens.saturating_add(tokens.unwrap_or(transcript.tokens));
            }
            if self.prompt_tokens.is_none() {
                self.prompt_tokens = usage::prompt_tokens(exchange, &self.latest).await;
            }
            counted = Some(Usage::new(self.prompt_tokens.unwrap_or(0), completion_tokens));
        }
        self.outbox.end(counted);
    }
}
