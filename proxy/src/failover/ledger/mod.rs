//! The books of one answer: what went wrong, what was tried, and how it ended.

mod attempts;
mod closing;

use std::sync::Arc;
use std::time::Duration;

use plumbline_guard::Level;
use serde_json::{Value, json};

use super::lookout::Loop;
use super::{Cause, Remedy};
use crate::api::{Delta, Finish};
use crate::backend::Backend;
use crate::court;
use crate::exchange::Exchange;
use crate::rollout::FirstAttempt;
use crate::shadow::Part;

const MAX_EVENTS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// The client got an answer that ran to its end.
    Complete,
    /// The guard ended it.
    Ended,
    /// It broke off, and the client was told.
    Failed,
    /// The backend's 4xx, or anything else that isn't an answer, was relayed.
    Refused,
    /// The client left.
    Abandoned,
}

pub struct Ledger {
    pub exchange: Arc<Exchange>,
    /// The backend that began the answer.
    origin: Arc<Backend>,
    /// The backend that the request was first meant for.
    first_tried: Arc<Backend>,
    /// What that backend made of it. `None` until it has written, finished or gone wrong.
    first_attempt: Option<FirstAttempt>,
    /// Backends that broke or refused this request, and aren't asked again.
    failed: Vec<usize>,
    attempts: usize,
    /// Whether any attempt was paid for.
    paid: bool,
    /// The alarms and the hand-overs, for the incident file.
    events: Vec<Value>,
    rescued: Option<Cause>,
    /// Whether the origin's own `usage` still describes the prompt.
    handed_over: bool,
    concluded: bool,
    /// Whether it is streamed, and its time to first token is still running.
    awaits_text: bool,
    /// The longest that any of its text has been kept back.
    pub longest_hold: Duration,
    /// What each backend generated, the origin first. Empty if the shadow won't want it.
    parts: Vec<Part>,
}

impl Ledger {
    pub fn new(exchange: Arc<Exchange>, origin: Arc<Backend>) -> Self {
        exchange.shared.budget.earn();
        let is_wanted = exchange.plan.sample > 0.0 && exchange.shared.model.is_some();
        Self {
            parts: is_wanted.then(|| Part::new(&origin)).into_iter().collect(),
            awaits_text: exchange.asked.stream,
            longest_hold: Duration::ZERO,
            exchange,
            first_tried: Arc::clone(&origin),
            origin,
            first_attempt: None,
            failed: Vec::new(),
            attempts: 0,
            paid: false,
            events: Vec::new(),
            rescued: None,
            handed_over: false,
            concluded: false,
        }
    }

    /// Why the answer was last rescued, if it was.
    pub fn rescued(&self) -> Option<Cause> {
        self.rescued
    }

    pub fn backend_failed(&mut self, backend: &Backend, cause: Cause) {
        if self.failed.contains(&backend.id) {
            return;
        }
        self.failed.push(backend.id);
        self.mark_first(backend, |attempt| attempt.failed = true);
        self.exchange.shared.metrics.backend_failures.count([backend.name(), cause.name()]);
        backend.tally().failures += 1;
        if cause == Cause::Down && backend.id != self.origin.id && std::mem::take(&mut self.paid) {
            self.exchange.shared.budget.refund();
        }
    }

    /// Records a loop that `backend` began by itself. One that it was handed is not its fault.
    pub fn backend_looped(&mut self, backend: &Backend, found: &Loop) {
        let level = if found.level == Level::Certain { "certain" } else { "suspect" };
        let (name, kind) = (backend.name(), found.kind.name());
        let loops = &self.exchange.shared.metrics.loops;
        // So that the suspect count covers every loop, also one that was certain at first sight.
        if found.is_new {
            backend.tally().loops += 1;
            loops.count([name, kind, "suspect"]);
        }
        if found.level == Level::Certain {
            loops.count([name, kind, level]);
        }
        self.mark_first(backend, |attempt| attempt.looped = true);
        court::suspect(&self.exchange.shared, backend);
        self.note(json!({"loop": kind, "level": level, "backend": name, "choice": found.choice, "onset": found.onset}));
        let (request_id, trace_id) = (&self.exchange.id, self.exchange.trace_id());
        tracing::info!(
            request_id,
            trace_id,
            backend = name,
            kind,
            level,
            onset = found.onset,
            "loop"
        );
    }

    /// Records that `to` has taken the answer over. `completion_id` is the id that the client knows.
    pub fn took_over(
        &mut self,
        from: &Backend,
        to: &Backend,
        cause: Cause,
        method: &'static str,
        completion_id: Option<&str>,
    ) {
        let engine = &from.profile().engine;
        let (request_id, from, cause_name) = (&self.exchange.id, from.name(), cause.name());
        self.exchange.shared.metrics.failovers.count([from, to.name(), cause_name, method]);
        to.tally().takeovers += 1;
        self.rescued = Some(cause);
        self.handed_over = true;
        let model_revision = self.exchange.shared.model_revision();
        tracing::info!(
            request_id,
            trace_id = self.exchange.trace_id(),
            completion_id,
            from,
            to = to.name(),
            cause = cause_name,
            method,
            engine,
            model_revision,
            "rescued"
        );
        // While a backend is down every request moves, and none of them is news.
        if cause != Cause::Down {
            self.note(
                json!({"from": from, "to": to.name(), "cause": cause_name, "method": method}),
            );
        }
    }

    /// Makes the backend that accepted the request the one that the answer is held against.
    pub fn began_on(&mut self, backend: &Arc<Backend>) {
        self.origin = Arc::clone(backend);
        self.handed_over = false;
        self.parts.iter_mut().for_each(|part| part.backend = Arc::clone(backend));
    }

    /// Numbers a rescue's response for [`Ledger::heard`]. The first response is number 0.
    ///
    /// `handed` is the reasoning and content that its text follows.
    pub fn begin_part(
        &mut self,
        backend: &Arc<Backend>,
        remedy: Remedy,
        handed: (&str, &str),
    ) -> usize {
        if !self.parts.is_empty() {
            let mut part = Part::new(backend);
            part.handed = (handed.0.to_owned(), handed.1.to_owned());
            part.is_nudged = remedy == Remedy::Nudge;
            self.parts.push(part);
        }
        self.parts.len().saturating_sub(1)
    }

    /// Keeps a delta for the shadow, with whether it raised an alarm.
    pub fn heard(&mut self, part: usize, delta: &Delta, looped: bool) {
        if self.awaits_text && delta.has_text() {
            self.awaits_text = false;
            let series = self.exchange.shared.metrics.of_backend(self.origin.name());
            series.time_to_first_token.observe(self.exchange.arrived.elapsed().as_secs_f64());
        }
        if self.first_attempt.is_none() && delta.has_text() {
            self.mark_first(&Arc::clone(&self.origin), |_| {});
        }
        if let Some(finish) = delta.finish.filter(|_| !self.handed_over) {
            self.mark_first(&Arc::clone(&self.origin), |attempt| {
                attempt.hit_length |= finish == Finish::Length;
                attempt.looped |= finish == Finish::Repetition;
                attempt.failed |= finish == Finish::Abort;
            });
        }
        if let Some(part) = self.parts.get_mut(part) {
            part.answer.hear(delta);
            part.looped |= looped;
            part.was_heard = true;
        }
    }

    fn mark_first(&mut self, backend: &Backend, mark: impl FnOnce(&mut FirstAttempt)) {
        if backend.id == self.first_tried.id && !self.handed_over {
            mark(self.first_attempt.get_or_insert_default());
        }
    }

    fn note(&mut self, event: Value) {
        if self.events.len() < MAX_EVENTS {
            self.events.push(event);
        }
    }

    pub fn discarded(&self, backend: &Backend, tokens: u64) {
        if tokens > 0 {
            self.exchange.shared.metrics.discarded_tokens.add([backend.name()], tokens);
        }
    }
}
