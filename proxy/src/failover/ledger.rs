//! The books of one answer: what went wrong, what was tried, and how it ended.

use std::sync::Arc;
use std::time::Duration;

use plumbline_guard::Level;
use serde_json::{Value, json};

use super::lookout::Loop;
use super::{Cause, Remedy};
use crate::api::{Delta, Finish};
use crate::backend::{Backend, State};
use crate::court;
use crate::exchange::Exchange;
use crate::incidents::Incident;
use crate::rollout::FirstAttempt;
use crate::shadow::Part;

/// No answer tries more often than this for one choice, however many backends there are.
const MAX_ATTEMPTS_PER_CHOICE: usize = 6;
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

    /// Where a rescue from `current` may go, best first.
    pub fn candidates(&self, current: &Backend, remedy: Remedy) -> Vec<Arc<Backend>> {
        let mut backends = match &self.exchange.asked.pinned_to {
            Some(backend) => vec![Arc::clone(backend)],
            None => self.exchange.shared.fleet.for_rescue(&self.exchange.plan),
        };
        backends.retain(|backend| {
            let is_usable = if backend.id == current.id {
                remedy == Remedy::Nudge
            } else {
                backend.state() != State::Ejected
            };
            is_usable && !self.failed.contains(&backend.id)
        });
        // The origin may be the one at fault.
        backends
            .sort_by_key(|backend| (backend.state() == State::Down, backend.id == self.origin.id));
        backends
    }

    /// Pays for one attempt to take over from `current`. False if it may not be made.
    pub async fn pay(&mut self, current: &Backend, cause: Cause) -> bool {
        self.attempts += 1;
        let shared = &self.exchange.shared;
        if self.attempts > MAX_ATTEMPTS_PER_CHOICE * self.exchange.asked.choices {
            self.missed("attempts");
            return false;
        }
        // A hung backend stalls all of its streams at once, and works on none of them.
        let is_hung = cause == Cause::Stall && self.attempts <= self.exchange.asked.choices;
        // A canary is expected to fail, and must not use up the others' rescues.
        if cause == Cause::Down || is_hung || shared.fleet.is_on_trial(current) {
            return true;
        }
        if shared.budget.spend() {
            self.paid = true;
            return true;
        }
        // A backend that has crashed does no work, so finishing its answers doubles nothing.
        let is_free = matches!(cause, Cause::Cut | Cause::Error) && current.is_gone().await;
        if !is_free {
            self.missed("budget");
        }
        is_free
    }

    /// Records a rescue that wasn't made or didn't work.
    pub fn missed(&self, reason: &'static str) {
        self.exchange.shared.metrics.failed_rescues.count([reason]);
        tracing::debug!(
            request_id = self.exchange.id,
            trace_id = self.exchange.trace_id(),
            reason,
            "a rescue was not possible"
        );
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

    /// Closes the books, once, and hands the exchange to the checks that run after it.
    pub fn conclude(&mut self, outcome: Outcome, prompt_tokens: Option<u64>) {
        if std::mem::replace(&mut self.concluded, true) {
            return;
        }
        let (exchange, origin) = (&self.exchange, &self.origin);
        let shared = &exchange.shared;
        let label = match outcome {
            Outcome::Complete if self.rescued.is_some() => "rescued",
            Outcome::Complete => "complete",
            Outcome::Ended => "ended",
            Outcome::Failed => "failed",
            Outcome::Refused => "refused",
            Outcome::Abandoned => "abandoned",
        };
        let series = shared.metrics.of_backend(origin.name());
        series.answers.count(label);
        if outcome == Outcome::Complete {
            series.answer_duration.observe(exchange.arrived.elapsed().as_secs_f64());
        }
        if exchange.asked.stream {
            shared.metrics.of_process().hold_delay.observe(self.longest_hold.as_secs_f64());
        }
        origin.tally().answers += 1;
        // An answer that was refused or abandoned before anything was seen says nothing.
        let ran_to_end = outcome == Outcome::Complete && origin.id == self.first_tried.id;
        if let Some(attempt) = self.first_attempt.or(ran_to_end.then(FirstAttempt::default)) {
            shared.metrics.of_backend(self.first_tried.name()).first_attempts.count(attempt.name());
            exchange.ticket.first_attempt(attempt);
        }
        if matches!(outcome, Outcome::Ended | Outcome::Failed) {
            tracing::warn!(
                request_id = exchange.id,
                trace_id = exchange.trace_id(),
                backend = origin.name(),
                outcome = label,
                "not rescued"
            );
        }
        if outcome == Outcome::Complete && self.rescued.is_some() && self.paid {
            shared.budget.refund();
        }
        if let Some(cause) = self
            .rescued
            .or((outcome == Outcome::Ended).then_some(Cause::Loop))
            .filter(|_| !self.events.is_empty())
        {
            let incident =
                Incident::new(shared, "rescue", cause.name(), &self.first_tried).about(exchange);
            let events = std::mem::take(&mut self.events).into();
            shared
                .incidents
                .file(shared, incident.with("outcome", label.into()).with("events", events));
        }
        origin.record().earn(shared.config.shadow.probe_share.get());
        let prompt_tokens = prompt_tokens.filter(|_| !self.handed_over);
        if matches!(outcome, Outcome::Complete | Outcome::Ended) {
            shared.verifier.offer(exchange, origin, prompt_tokens);
        }
        // Abandoned answers are scored too, or a client could keep the unlikely ones and drop the rest.
        if outcome != Outcome::Refused && self.parts.iter().any(|part| part.was_heard) {
            shared.shadow.offer(exchange, std::mem::take(&mut self.parts), prompt_tokens);
        }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.conclude(Outcome::Abandoned, None);
    }
}
