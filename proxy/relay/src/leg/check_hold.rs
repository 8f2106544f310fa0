//! Keeps tool calls, and text that looks broken, until the answer's finish shows whether they are.

use std::time::Duration;

use plumbline_guard::Level;
use plumbline_protocol::defect::{DefectKind, Place};
use plumbline_protocol::event::Event;
use tokio::time::Instant;

use crate::attempt;
use crate::log::AnswerLog;
use crate::source::{self, Source};

#[derive(Clone, Copy, Default)]
pub enum CheckHold {
    /// Nothing waits.
    #[default]
    Idle,
    Until(Instant),
    /// Its time is up, or no second answer could be had. Nothing waits any more.
    Over,
}

impl CheckHold {
    /// Whether `event`, which is next to go out and whose text ends at `place`, has to wait.
    pub fn keeps(
        &mut self,
        log: &AnswerLog,
        source: &Source,
        (event, place): (&Event, Option<Place>),
        now: Instant,
    ) -> bool {
        let has_calls = event.deltas().iter().any(|delta| !delta.calls.is_empty());
        if matches!(self, Self::Over) {
            return false;
        }
        if !source.checks.holds(place, has_calls) {
            *self = Self::Idle;
            return false;
        }
        let until = match *self {
            Self::Until(until) => until,
            _ => now + longest(log, source, has_calls),
        };
        // Once its start has gone out, a call that loops can't be replaced.
        let alarm = source.monitor.alarm(0).filter(|_| source::acts_on_loops(&log.exchange));
        let awaits_proof = matches!(self, Self::Until(_))
            && log.exchange.plan.guard.max_hold.is_none()
            && alarm.is_some_and(|it| it.level >= Level::Certain && !it.kind.is_series());
        let keeps = now < until || awaits_proof;
        *self = if keeps { Self::Until(until) } else { Self::Over };
        keeps
    }

    pub fn deadline(self, now: Instant) -> Option<Instant> {
        match self {
            Self::Until(until) if until > now => Some(until),
            _ => None,
        }
    }
}

fn longest(log: &AnswerLog, source: &Source, has_calls: bool) -> Duration {
    use DefectKind::{Format, Gibberish, LostCall, Markup, RepeatedCalls, ToolCall};
    let kinds: &[_] =
        if has_calls { &[ToolCall, RepeatedCalls] } else { &[LostCall, Markup, Format, Gibberish] };
    let can_replace = |&kind: &_| attempt::has_second_answer(log, source.backend(), kind);
    match source::may_edit(&log.exchange) && kinds.iter().any(can_replace) {
        true => log.exchange.plan.guard.max_call_hold,
        false => Duration::ZERO,
    }
}
