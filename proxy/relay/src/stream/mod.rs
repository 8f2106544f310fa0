//! The sink for a streamed answer, which may be finished by another backend than the one that began it.
//!
//! ```text
//!              ┌──────── goes on, or another leg takes over ─────────┐
//!              ▼                                                     │
//! ──▶ following a leg ─────────────── a fault ───────────────▶ recovering
//!              │                                                     │ nothing worked
//!              ▼ no leg left                                         ▼
//!          finishing: usage, ending  ◀──────── ended as a loop, or an error event
//! ```
//!
//! A [`Leg`] is one backend's stream. Legs form a stack, of which only the top is read: with
//! several choices, the first leg waits while another finishes the one that was taken from it.

mod client;
mod keep_alive;
mod loose_join;
mod recovery;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::CONTENT_LENGTH;
use http_body::Frame;
use http_body_util::StreamBody;
use plumbline_fleet::backend::Backend;
use plumbline_net::body::{self, Response};
use plumbline_net::offload;
use plumbline_protocol::event::Usage;
use plumbline_request::fault::Fault;
use plumbline_request::span::Span;
use plumbline_request::upstream::Upstream;
use tokio::time::Instant;

use crate::attempt::ChoiceState;
use crate::leg::Leg;
use crate::log::AnswerLog;
use crate::source::Source;
use crate::usage;
use client::ClientStream;
use keep_alive::{COMMENT_INTERVAL, LONG_WAIT, Waiting};

pub fn answer(log: AnswerLog, mut upstream: Upstream) -> Response {
    let mut head = Response::new(body::full("")).into_parts().0;
    (head.status, head.headers) =
        (upstream.head.status, std::mem::take(&mut upstream.head.headers));
    head.headers.remove(CONTENT_LENGTH);
    log.mark(&mut head.headers);
    let exchange = &log.exchange;
    let mut client = ClientStream::new(exchange);
    if upstream.overrides.as_chat {
        client.start_rewriting();
    }
    let mut stream = Stream {
        client,
        latest: Arc::clone(upstream.backend()),
        legs: vec![Leg::new(exchange, Source::new(exchange, upstream, 0))],
        log,
        choices: BTreeMap::new(),
        prompt_tokens: None,
        last_sent: None,
        hold_span: Span::default(),
    };
    let frame = |bytes| Ok::<_, Infallible>(Frame::data(bytes));
    // Runs only while hyper polls it: a slow client slows the backend, and one that leaves drops it.
    let frames = async_stream::stream! {
        loop {
            let fault = match stream.follow().await {
                Step::Send(bytes) => {
                    stream.last_sent = None;
                    yield frame(bytes);
                    continue;
                }
                Step::Recover(fault) => Some(fault),
                Step::Finish => None,
            };
            let is_last = fault.is_none();
            let mut waiting = Waiting::new(&mut stream.client, stream.last_sent, fault);
            let mut work = if is_last { stream.finish().boxed() } else { stream.recover().boxed() };
            while tokio::time::timeout(COMMENT_INTERVAL, &mut work).await.is_err() {
                if let Some(bytes) = waiting.keep_alive() {
                    yield frame(bytes);
                }
            }
            if is_last {
                break;
            }
        }
        if let Some(bytes) = stream.client.take() {
            yield frame(bytes);
        }
    };
    Response::from_parts(head, body::boxed(StreamBody::new(frames)))
}

struct Stream {
    log: AnswerLog,
    legs: Vec<Leg>,
    client: ClientStream,
    /// The backend that most recently took on any of the answer.
    latest: Arc<Backend>,
    /// Those that have had a fault.
    choices: BTreeMap<usize, ChoiceState>,
    /// Of the client's own prompt, if a backend has said.
    prompt_tokens: Option<u64>,
    /// When the client last got an event. `None` if that was just now.
    last_sent: Option<Instant>,
    /// Open while any text waits.
    hold_span: Span,
}

impl Drop for Stream {
    /// The client may have left before the end.
    fn drop(&mut self) {
        self.client.tell(&mut self.log);
    }
}

enum Step {
    Send(Bytes),
    Recover(Fault),
    Finish,
}

impl Stream {
    /// Reads the top leg until there is something to send or to decide.
    async fn follow(&mut self) -> Step {
        let mut now = Instant::now();
        let long_wait = *self.last_sent.get_or_insert(now) + LONG_WAIT;
        while let Some(leg) = self.legs.last_mut() {
            // A fault comes first: the event that raised it must not get out.
            if let Some((_, fault)) = leg.source.fault() {
                trace_hold(&mut self.hold_span, &self.log, leg.hold.since());
                return self.client.take().map_or(Step::Recover(fault), Step::Send);
            }
            while let Some(event) = leg.release(&self.log, now) {
                self.client.deliver(event);
            }
            trace_hold(&mut self.hold_span, &self.log, leg.hold.since());
            if self.client.cannot_go_on() {
                self.fail(Fault::Error);
                break;
            }
            // Clients hang up on the last event, often before the backend has closed its stream.
            if self.client.is_done() {
                self.client.tell(&mut self.log);
                self.log.conclude(leg.source.prompt_tokens());
            }
            if leg.is_spent() {
                self.retire();
            } else if let Some(prompt) = leg.source.monitor.prompt_to_read() {
                if let Some(bytes) = self.client.take() {
                    return Step::Send(bytes);
                }
                offload::in_background(move || prompt.read()).await;
                now = Instant::now();
            } else if !leg.read_through(&mut self.log, now, |event| self.client.deliver(event)) {
                if let Some(bytes) = self.client.take() {
                    return Step::Send(bytes);
                }
                let Some(since) = leg.hold.since() else {
                    leg.wait(None).await;
                    now = Instant::now();
                    continue;
                };
                let keep_alive = long_wait.max(since + LONG_WAIT);
                // Text that nothing is suspected of doesn't wait for a backend that has gone quiet.
                let is_quiet = leg.hold.last_arrival().is_some_and(|at| now - at > LONG_WAIT / 2);
                if now >= keep_alive && is_quiet && leg.holds_on_no_evidence() {
                    std::iter::from_fn(|| leg.hold.pop()).for_each(|it| self.client.deliver(it));
                } else if now >= keep_alive {
                    return Step::Send(self.client.keep_alive());
                } else {
                    leg.wait(Some(leg.deadline(now).map_or(keep_alive, |at| at.min(keep_alive))))
                        .await;
                    now = Instant::now();
                    self.log.longest_hold = self.log.longest_hold.max(now - since);
                }
            }
        }
        self.client.take().map_or(Step::Finish, Step::Send)
    }

    /// Drops the top leg.
    fn retire(&mut self) {
        let Some(leg) = self.legs.pop() else { return };
        self.prompt_tokens = self.prompt_tokens.or(leg.source.prompt_tokens());
        if let Some((choice, tokens)) =
            leg.completion_tokens(self.log.exchange.request.info.choices)
        {
            self.client.delivered(choice).exact_tokens = Some(tokens);
        }
        if leg.source.upstream.closed() == Some(Ok(())) && leg.source.is_spent() {
            self.client.end_as_it_came();
        }
        leg.discard(&self.log);
    }

    /// Writes the ending that no backend wrote.
    async fn finish(&mut self) {
        self.client.tell(&mut self.log);
        self.log.conclude(self.prompt_tokens);
        let exchange = &self.log.exchange;
        let mut counted = None;
        if self.client.needs_usage() {
            let mut completion_tokens = 0u64;
            for delivered in self.client.choices() {
                let tokens = match delivered.exact_tokens {
                    Some(tokens) => Some(tokens),
                    None => usage::tokens_in(exchange, &self.latest, &delivered.all_text()).await,
                };
                completion_tokens =
                    completion_tokens.saturating_add(tokens.unwrap_or(delivered.tokens));
            }
            if self.prompt_tokens.is_none() {
                self.prompt_tokens = usage::prompt_tokens(exchange, &self.latest).await;
            }
            counted = Some(Usage::new(self.prompt_tokens.unwrap_or(0), completion_tokens));
        }
        if let Some(response) = self.client.end(counted) {
            self.log.store.keep(exchange, &response);
        }
    }
}

/// `since` is when the oldest event came that still waits.
fn trace_hold(span: &mut Span, log: &AnswerLog, since: Option<Instant>) {
    let request = &log.exchange.span;
    if request.is_on() && span.is_on() != since.is_some() {
        *span = since.map(|since| request.hold(since.elapsed())).unwrap_or_default();
    }
}
