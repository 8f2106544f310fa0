//! Says what went wrong with an answer, and what was done about it or would have been.

use plumbline_config::{Mode, OnLoop};
use plumbline_net::offload::is_large;
use plumbline_protocol::event::{Event, Finish};
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::sse;
use plumbline_request::fault::{Cause, Fault};
use plumbline_request::observer::{Decision, Finding, Generated, Outcome};

use super::AnswerLog;
use crate::decide::Action;

const MAX_ID_BYTES: usize = 256;

/// What there is to tell of an answer that has gone wrong.
pub struct Notes {
    /// Of the first thing that did.
    kind: &'static str,
    reason: &'static str,
    /// The gravest fault that was decided on, and what `mode = "guard"` does about it first.
    gravest: Option<(Fault, Action)>,
    /// Why the latest attempt at a rescue was not made or did not work.
    pub miss: Option<&'static str>,
    pub was_steered: bool,
    /// `None` until it has been looked for.
    completion_id: Option<Option<String>>,
    delivered: Option<Generated>,
}

impl AnswerLog {
    pub(super) fn went_wrong(&mut self, kind: &'static str, reason: &'static str) -> &mut Notes {
        self.notes.get_or_insert_with(|| {
            let (gravest, miss, completion_id, delivered) = Default::default();
            Box::new(Notes {
                kind,
                reason,
                gravest,
                miss,
                was_steered: false,
                completion_id,
                delivered,
            })
        })
    }

    pub fn note_decision(&mut self, fault: Fault, action: Action) {
        if fault == Fault::EndedAsLoop {
            self.went_wrong("loop", "ended_by_server");
        }
        if let Some(notes) = &mut self.notes
            && notes.gravest.is_none_or(|before| gravity(before) <= gravity((fault, action)))
        {
            notes.gravest = Some((fault, action));
        }
    }

    /// The server's log knows the answer by this id. Only one that has gone wrong is read for it.
    pub fn note_id_in(&mut self, event: &Event) {
        if let Some(notes) = self.notes.as_mut().filter(|it| it.completion_id.is_none()) {
            let json =
                sse::data(&event.raw).map_or(event.raw.clone(), |data| data.into_owned().into());
            let json = Some(json).filter(|json| !is_large(json.len())).and_then(RequestJson::parse);
            notes.completion_id = Some(json.and_then(|json| json.get("id")));
        }
    }

    pub fn note_id(&mut self, id: impl FnOnce() -> Option<String>) {
        if let Some(notes) =
            self.notes.as_mut().filter(|it| !matches!(it.completion_id, Some(Some(_))))
        {
            notes.completion_id = Some(id());
        }
    }

    /// `text` is called only if an incident is going to hold it.
    pub fn note_delivered(&mut self, text: impl FnOnce(&Self) -> Option<Generated>) {
        let delivered =
            (self.notes.is_some() && self.exchange.plan.keep_requests).then(|| text(self));
        self.notes.iter_mut().zip(delivered).for_each(|(notes, text)| notes.delivered = text);
    }

    /// What one response's backend wrote.
    pub fn text_of(&self, part: usize) -> Option<Generated> {
        self.parts.get(part).map(|part| part.answer.clone())
    }

    pub(super) fn take_finding(&mut self) -> Option<Finding> {
        let is_watched =
            self.exchange.plan.mode != Mode::Guard || self.exchange.request.info.is_watched_only;
        if is_watched {
            self.note_delivered(|log| log.text_of(0));
        }
        let notes = self.notes.take()?;
        let rescued = self.rescued.filter(|&cause| cause != Cause::Down);
        let cause = rescued.or((self.outcome == Outcome::Ended).then_some(Cause::Loop));
        let (kind, reason) = cause.map_or((notes.kind, notes.reason), |it| ("rescue", it.name()));
        let decision = match self.exchange.plan.mode {
            Mode::Guard => self.what_was_done(&notes, rescued.is_some()),
            _ => self.what_guard_would_do(&notes),
        };
        let completion_id = notes.completion_id.flatten().filter(|id| id.len() <= MAX_ID_BYTES);
        Some(Finding { kind, reason, decision, completion_id, delivered: notes.delivered })
    }

    fn what_was_done(&self, notes: &Notes, is_rescued: bool) -> Decision {
        let (action, sequel) = match self.outcome {
            Outcome::Ended if self.exchange.plan.guard.on_loop == OnLoop::Stop => {
                ("end", "`on_loop` is `stop`")
            }
            Outcome::Ended => ("end", notes.miss.map_or("nothing could finish it", explain_miss)),
            Outcome::Failed => ("fail", notes.miss.map_or("nothing could finish it", explain_miss)),
            _ if is_rescued && notes.was_steered => ("steer", "it was steered onto other words"),
            _ if is_rescued => ("move", "it was asked for again from there on, or from its start"),
            Outcome::Abandoned => ("none", "the client left"),
            _ => match notes.miss {
                Some(miss @ ("not_needed" | "repeats" | "broken_too" | "diverged" | "timeout")) => {
                    ("ask", explain_miss(miss))
                }
                miss => ("none", miss.map_or_else(|| self.why_nothing(notes), explain_miss)),
            },
        };
        Decision::new(action, format!("{}, and {sequel}.", describe(notes)), true)
    }

    fn what_guard_would_do(&self, notes: &Notes) -> Decision {
        let (action, sequel) = match notes.gravest {
            Some((fault, Action::Move)) if is_only_suspect(fault) => (
                "ask",
                "a second answer would have been asked for, and dropped when this one finished",
            ),
            Some((_, Action::Move)) => {
                ("move", "a second answer would have taken its place if that was sound")
            }
            Some((_, Action::Steer)) => {
                ("steer", "with no other backend it would have been steered, or else ended")
            }
            Some((_, Action::End)) => ("end", "it would have been ended where the loop begins"),
            Some((_, Action::Fail)) => ("fail", "no other backend could have taken it"),
            Some((_, Action::GoOn)) | None => ("none", self.why_nothing(notes)),
        };
        Decision::new(action, format!("{}, and {sequel}.", describe(notes)), false)
    }

    fn why_nothing(&self, notes: &Notes) -> &'static str {
        let is_counted =
            matches!(self.exchange.plan.on_loop_in_guard, OnLoop::Observe | OnLoop::Off);
        match notes.gravest {
            _ if self.exchange.request.info.has_side_effects => "the request may have side effects",
            Some((Fault::Loop(_) | Fault::EndedAsLoop, _)) if is_counted => {
                "`on_loop` has loops only counted"
            }
            Some((Fault::Loop(_), _)) => "without proof or a better answer it stands",
            None => "this kind is only counted",
            _ => "no second answer could take its place",
        }
    }
}

/// The first answer wins such a race by finishing.
fn is_only_suspect(fault: Fault) -> bool {
    matches!(fault, Fault::Loop(it) if !it.is_proven() && !it.is_replaceable() && it.finish != Some(Finish::Length))
}

fn gravity((fault, action): (Fault, Action)) -> u8 {
    match action {
        Action::GoOn => 0,
        Action::Move if is_only_suspect(fault) => 1,
        _ => 2,
    }
}

fn describe(notes: &Notes) -> String {
    match notes.gravest {
        Some((Fault::Loop(alarm), _)) if alarm.is_proven() => {
            "The answer was proven to loop".into()
        }
        Some((Fault::Loop(alarm), _)) if alarm.is_senseless => {
            "The answer repeated itself word for word".into()
        }
        Some((Fault::Loop(_), _)) => "The answer looked like a loop".into(),
        Some((Fault::EndedAsLoop, _)) => "The server ended the answer as a loop".into(),
        Some((Fault::Broken(defect), _)) => format!("The answer was broken ({})", defect.detail),
        Some((fault, _)) => format!("The backend failed ({})", fault.cause().name()),
        None if notes.kind == "failure" => format!("The backend failed ({})", notes.reason),
        None => format!(
            "The answer was found to be {} ({})",
            if notes.kind == "loop" { "a loop" } else { "broken" },
            notes.reason
        ),
    }
}

fn explain_miss(miss: &'static str) -> &'static str {
    match miss {
        "no_backend" => "no other backend could be asked",
        "cannot_move" => "the request would have lost its meaning on another backend",
        "budget" => "the retry budget was spent",
        "attempts" => "it had had all its attempts",
        "refused" => "the second request was refused",
        "backend_failed" => "the second request failed",
        "repeats" => "the second answer repeated itself too",
        "broken_too" => "the second answer was broken too",
        "diverged" => "the second answer didn't fit what the client had",
        "timeout" => "the second answer took too long",
        "not_needed" => "it finished or brought new text before a second answer was needed",
        _ => "the proxy lacked memory or connections for a second answer",
    }
}
