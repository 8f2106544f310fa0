//! The log of one answer: what went wrong, what was tried, and how it ended.

mod attempts;
mod conclusion;
mod finding;
mod times;

use std::sync::Arc;
use std::time::Duration;

use plumbline_fleet::backend::Backend;
use plumbline_guard::{Channel, Level};
use plumbline_protocol::defect::{Defect, DefectKind, Place};
use plumbline_protocol::event::{Delta, Finish};
use plumbline_request::exchange::Exchange;
use plumbline_request::fault::{Cause, Fault, LoopAlarm};
use plumbline_request::observer::{FirstAttempt, Inspection, Observer, Outcome, Part};
use serde_json::{Value, json};

use crate::retry_budget::RetryBudget;
use crate::stored::ResponseStore;
use attempts::Attempts;
use finding::Notes;
use times::Stopwatch;

const MAX_EVENTS: usize = 64;

/// Dropping it unconcluded counts the answer as abandoned.
pub struct AnswerLog {
    pub exchange: Arc<Exchange>,
    pub store: Arc<ResponseStore>,
    /// How the answer stands, if nothing more goes wrong.
    pub outcome: Outcome,
    /// The longest that any of its text has been kept back.
    pub longest_hold: Duration,
    observer: Box<dyn Observer>,
    attempts: Attempts,
    /// The backend that began the answer.
    origin: Arc<Backend>,
    /// The backend that the request was first meant for.
    first_tried: Arc<Backend>,
    /// What that backend made of it. `None` until it has written, finished or gone wrong.
    first_attempt: Option<FirstAttempt>,
    /// The alarms and the hand-overs, for the incident file.
    events: Vec<Value>,
    /// `None` while nothing has gone wrong.
    notes: Option<Box<Notes>>,
    stopwatch: Stopwatch,
    rescued: Option<Cause>,
    /// Whether the client is left with a loop at the answer's end, or with a broken answer.
    pub is_flawed: bool,
    was_busy: bool,
    /// Whether another response than the origin's has taken over.
    handed_over: bool,
    concluded: bool,
    /// Whether it is streamed, and its time to first token is still running.
    awaits_text: bool,
    /// What each backend generated, the origin first. Empty if the observer doesn't want it.
    parts: Vec<Part>,
}

impl AnswerLog {
    pub fn new(
        exchange: Arc<Exchange>,
        observer: Box<dyn Observer>,
        budget: Arc<RetryBudget>,
        store: Arc<ResponseStore>,
    ) -> Self {
        let origin = Arc::clone(exchange.generation.fleet.primary());
        Self {
            awaits_text: exchange.request.info.stream,
            exchange,
            store,
            outcome: Outcome::Complete,
            longest_hold: Duration::ZERO,
            observer,
            attempts: Attempts::new(budget),
            first_tried: Arc::clone(&origin),
            origin,
            first_attempt: None,
            events: Vec::new(),
            notes: None,
            stopwatch: Stopwatch::default(),
            rescued: None,
            is_flawed: false,
            was_busy: false,
            handed_over: false,
            concluded: false,
            parts: Vec::new(),
        }
    }

    /// Names the backend that the request is meant for. One that is opened again keeps the first.
    pub fn meant_for(&mut self, backend: &Arc<Backend>) {
        if self.first_attempt.is_none() && self.rescued.is_none() {
            (self.first_tried, self.origin) = (Arc::clone(backend), Arc::clone(backend));
        }
    }

    pub fn is_rescued(&self) -> bool {
        self.rescued.is_some()
    }

    /// The cause to tell of, if a rescue has left the answer sound.
    pub fn successful_rescue(&self) -> Option<Cause> {
        let is_sound = !matches!(self.outcome, Outcome::Failed | Outcome::Ended);
        self.rescued.filter(|_| is_sound && !self.is_flawed)
    }

    /// Notes an alarm that nothing is done about.
    pub fn kept_to(&mut self, alarm: LoopAlarm) {
        let ran_on = alarm.finish == Some(Finish::Length) && self.rescued == Some(Cause::Loop);
        self.is_flawed |= ran_on || (alarm.finish.is_some() && alarm.is_replaceable());
    }

    /// Makes the backend that accepted the request the one that the answer is held against.
    pub fn began_on(&mut self, backend: &Arc<Backend>) {
        self.origin = Arc::clone(backend);
        (self.outcome, self.handed_over) = (Outcome::Complete, false);
        let is_kept = self.exchange.plan.keep_requests;
        let is_wanted = is_kept || self.observer.wants_text();
        self.parts = Vec::from_iter(is_wanted.then(|| Part::new(backend, is_kept)));
    }

    /// Holds a fault against its backend, once, if it shows that the backend failed.
    pub fn fault(&mut self, backend: &Backend, fault: Fault) {
        use Fault::{Aborted, Cut, Error, Stall, Unreachable};
        self.was_busy |= fault == Fault::Busy && backend.id == self.first_tried.id;
        if matches!(fault, Unreachable | Cut | Error | Stall | Aborted) {
            self.backend_failed(backend, fault.cause());
        }
    }

    pub fn backend_failed(&mut self, backend: &Backend, cause: Cause) {
        if self.attempts.rule_out(backend, cause) {
            self.mark_first(backend.id, |attempt| attempt.failed = true);
            self.exchange.metrics().backend_failures.count([backend.name(), cause.name()]);
            self.observer.backend_failed(backend);
            if cause != Cause::Down {
                self.went_wrong("failure", cause.name());
            }
        }
    }

    /// Records a loop that `backend` began by itself. One that it was handed is not its fault.
    pub fn backend_looped(&mut self, backend: &Backend, alarm: &LoopAlarm) {
        if alarm.reported >= Some(alarm.level) {
            return;
        }
        let (name, kind, level) = (backend.name(), alarm.kind.name(), alarm.level.name());
        // So that each level's count covers every loop that reached it, also in one step.
        let passed = |&level: &Level| alarm.reported < Some(level) && level <= alarm.level;
        for level in Level::ALL.into_iter().filter(passed) {
            self.exchange.metrics().loops.count([name, kind, level.name()]);
        }
        self.mark_first(backend.id, |attempt| attempt.looped = true);
        if alarm.reported.is_none() {
            self.observer.backend_looped(backend);
        }
        let onset = alarm.onset;
        self.went_wrong("loop", kind);
        let (choice, channel) = (alarm.choice, alarm.channel.name());
        self.note(json!({"loop": kind, "level": level, "backend": name, "choice": choice, "onset": onset, "channel": channel}));
        let (request_id, trace_id) = (&self.exchange.id, self.exchange.trace_id());
        tracing::info!(request_id, trace_id, backend = name, kind, level, onset, "loop");
    }

    /// Records what the checks made of an answer of `backend`.
    pub fn inspected(&mut self, backend: &Backend, inspection: Inspection, defect: Option<Defect>) {
        self.observer.inspected(backend, inspection);
        let Some(Defect { kind, detail, from, .. }) = defect else { return };
        // Polling is healthy, and is no server's doing.
        let is_broken = kind != DefectKind::RepeatedTurns;
        let (name, kind) = (backend.name(), kind.name());
        self.exchange.metrics().broken_answers.count([name, kind]);
        self.mark_first(backend.id, |attempt| attempt.is_broken |= is_broken);
        self.went_wrong("broken", kind);
        let (channel, from) = match from {
            Some(Place::Reasoning(byte)) => (Some(Channel::Reasoning.name()), Some(byte)),
            Some(Place::Content(byte)) => (Some(Channel::Content.name()), Some(byte)),
            None => (None, None),
        };
        self.note(json!({"broken": kind, "detail": detail, "backend": name, "channel": channel, "from_byte": from}));
        let (request_id, trace_id) = (&self.exchange.id, self.exchange.trace_id());
        tracing::info!(request_id, trace_id, backend = name, kind, detail, "broken answer");
    }

    pub fn is_systematic(&self, backend: &Backend, kind: DefectKind) -> bool {
        self.observer.is_systematic(backend, kind)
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
        let (engine, from, cause_name) = (&from.profile().engine, from.name(), cause.name());
        self.exchange.metrics().failovers.count([from, to.name(), cause_name, method]);
        self.observer.took_over(to);
        (self.rescued, self.handed_over) = (Some(cause), true);
        tracing::info!(
            request_id = self.exchange.id,
            trace_id = self.exchange.trace_id(),
            completion_id,
            from,
            to = to.name(),
            cause = cause_name,
            method,
            engine,
            model_revision = self.exchange.generation.model_revision(),
            "rescued"
        );
        // While a backend is down every request moves, and none of them is news.
        if cause != Cause::Down {
            self.went_wrong("failure", cause_name).was_steered = method == "nudge";
            self.note_id(|| completion_id.map(str::to_owned));
            self.note(
                json!({"from": from, "to": to.name(), "cause": cause_name, "method": method}),
            );
        }
    }

    /// Says of the latest hand-over how many code points of `channel` the client had before it.
    pub fn note_seam(&mut self, choice: usize, channel: Channel, seam: usize) {
        if let Some(event) =
            self.events.last_mut().filter(|it| it["to"].is_string() && it["seam"].is_null())
        {
            (event["choice"], event["channel"], event["seam"]) =
                (choice.into(), channel.name().into(), seam.into());
        }
    }

    /// Numbers a rescue's response for [`AnswerLog::record`]. The first response is number 0.
    ///
    /// `handed` is the reasoning and content that its text follows.
    pub fn begin_part(
        &mut self,
        backend: &Arc<Backend>,
        is_nudged: bool,
        handed: (String, String),
    ) -> usize {
        if !self.parts.is_empty() {
            self.parts.push(Part {
                handed,
                is_nudged,
                ..Part::new(backend, self.exchange.plan.keep_requests)
            });
        }
        self.parts.len().saturating_sub(1)
    }

    /// Records a delta of `backend`, with whether it raised an alarm.
    pub fn record(&mut self, backend: &Backend, part: usize, delta: &Delta, looped: bool) {
        if self.awaits_text && delta.has_text() {
            self.awaits_text = false;
            let series = self.exchange.metrics().of_backend(self.origin.name());
            series.time_to_first_token.observe(self.exchange.arrived.elapsed().as_secs_f64());
        }
        if backend.id == self.first_tried.id && self.rescued.is_none() {
            self.stopwatch.record(&self.exchange, delta);
        }
        if self.first_attempt.is_none() && delta.has_text() {
            self.mark_first(backend.id, |_| {});
        }
        if let Some(finish) = delta.finish {
            self.mark_first(backend.id, |attempt| {
                attempt.hit_length |= finish == Finish::Length;
                attempt.looped |= finish == Finish::Repetition;
            });
        }
        if let Some(part) = self.parts.get_mut(part) {
            part.looped |= looped;
        }
    }

    /// Adds to a part's text what its backend wrote.
    pub fn written(&mut self, part: usize, delta: &Delta) {
        if let Some(part) = self.parts.get_mut(part) {
            part.answer.record(delta);
            part.has_begun = true;
        }
    }

    /// For a response that didn't fit its seam, so that nothing shows what its text follows.
    pub fn lost_context(&mut self, part: usize) {
        self.parts.get_mut(part).into_iter().for_each(|part| part.is_out_of_context = true);
    }

    pub fn discarded(&self, backend: &Backend, tokens: u64) {
        if tokens > 0 {
            self.exchange.metrics().discarded_tokens.add([backend.name()], tokens);
        }
    }

    fn mark_first(&mut self, backend_id: usize, mark: impl FnOnce(&mut FirstAttempt)) {
        if backend_id == self.first_tried.id && !self.handed_over {
            mark(self.first_attempt.get_or_insert_default());
        }
    }

    fn note(&mut self, mut event: Value) {
        if self.events.len() < MAX_EVENTS {
            event["after_ms"] = json!(self.exchange.arrived.elapsed().as_millis() as u64);
            self.events.push(event);
        }
    }
}
