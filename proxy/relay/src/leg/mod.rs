//! One source of a stream, with its events that are held while they repeat.

mod check_hold;
mod hold;

use std::time::Duration;

use plumbline_guard::Channel;
use plumbline_protocol::event::{Delta, Event};
use plumbline_request::exchange::Exchange;
use tokio::time::Instant;

use crate::log::AnswerLog;
use crate::source::{self, Read, Source};
use check_hold::CheckHold;
use hold::Hold;

pub struct Leg {
    pub source: Source,
    pub hold: Hold,
    check_hold: CheckHold,
}

impl Leg {
    pub fn new(exchange: &Exchange, source: Source) -> Self {
        let holds = source::acts_on_loops(exchange);
        Self {
            source,
            check_hold: CheckHold::default(),
            hold: Hold::new(if holds {
                exchange.plan.guard.max_hold
            } else {
                Some(Duration::ZERO)
            }),
        }
    }

    /// Takes in the next event that has arrived. False if there is none: call [`Leg::wait`].
    pub fn read(&mut self, log: &mut AnswerLog, now: Instant) -> bool {
        match self.source.read(log) {
            Read::Event(event, marks) => {
                self.hold.push(&log.exchange, event, (marks, self.source.checks.place()), now)
            }
            Read::NoEvent => {}
            Read::Pending => return false,
        }
        true
    }

    /// The same, but an event that has nothing to wait for goes straight to `deliver`.
    pub fn read_through(
        &mut self,
        log: &mut AnswerLog,
        now: Instant,
        deliver: impl FnOnce(Event),
    ) -> bool {
        match self.source.read(log) {
            Read::Event(event, marks) => {
                let is_clear = self.hold.is_empty() && self.source.fault().is_none();
                let next = (&event, self.source.checks.place());
                if is_clear
                    && !marks.iter().any(|&mark| self.source.monitor.holds(mark))
                    && !self.check_hold.keeps(log, &self.source, next, now)
                {
                    deliver(event);
                } else {
                    self.hold.push(&log.exchange, event, (marks, self.source.checks.place()), now);
                }
            }
            Read::NoEvent => {}
            Read::Pending => return false,
        }
        true
    }

    /// Returns when more has arrived, and at `wake` at the latest. Nothing is lost if it is cancelled.
    pub async fn wait(&mut self, wake: Option<Instant>) {
        self.source.upstream.wait(wake).await;
    }

    /// When the time is up of an event that is held at `now`.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let for_loops = self.hold.deadline(&self.source.monitor, now);
        for_loops.into_iter().chain(self.check_hold.deadline(now)).min()
    }

    /// The next event, if it may go out. With no choice left open, all may.
    pub fn release(&mut self, log: &AnswerLog, now: Instant) -> Option<Event> {
        let next = self.hold.front()?;
        let is_ready = !self.source.has_open_choices()
            || self.hold.is_full()
            || (self.hold.ready(&self.source.monitor, now).next().is_some()
                && !self.check_hold.keeps(log, &self.source, next, now));
        if is_ready { self.hold.pop() } else { None }
    }

    /// Whether what it holds is only text that may be the start of a repeat.
    pub fn holds_on_no_evidence(&self) -> bool {
        !self.source.monitor.has_alarm() && !matches!(self.check_hold, CheckHold::Until(_))
    }

    /// Whether words or a finish are ready to go out.
    pub fn offers_text(&self, now: Instant) -> bool {
        !self.source.has_open_choices()
            || self.hold.ready(&self.source.monitor, now).flat_map(Event::deltas).any(|delta| {
                let is_blank = delta.content.trim().is_empty() && delta.reasoning.trim().is_empty();
                !is_blank || !delta.calls.is_empty() || delta.extras.has_content()
            })
    }

    /// Whether it is over, and holds no finish that we can read.
    pub fn ended_unfinished(&self) -> bool {
        !self.source.has_open_choices() && self.hold.deltas().all(|delta| delta.finish.is_none())
    }

    /// A choice's reasoning or content that the client hasn't seen.
    pub fn held_prose(&self, choice: usize, channel: Channel) -> String {
        let deltas = self.hold.deltas().filter(|delta| delta.choice == choice);
        let texts = deltas.map(|delta| match channel {
            Channel::Reasoning => &*delta.reasoning,
            _ => &*delta.content,
        });
        texts.collect()
    }

    /// All of a choice's text that the client hasn't seen.
    pub fn held_text(&self, choice: usize) -> impl Iterator<Item = char> {
        self.hold.deltas().filter(move |delta| delta.choice == choice).flat_map(text_of)
    }

    /// Whether so many code points are ready to go out.
    pub fn has_ready(&self, length: usize, now: Instant) -> bool {
        let ready = self.hold.ready(&self.source.monitor, now).flat_map(Event::deltas);
        ready.flat_map(text_of).nth(length - 1).is_some()
    }

    /// Takes a choice from this leg, with whatever of it is held.
    pub fn mute(&mut self, choice: usize) {
        self.source.mute(choice);
        let held = self.hold.deltas().filter(|delta| delta.choice == choice);
        self.source.discarded += held.map(|delta| delta.tokens).sum::<u64>();
        self.hold.drop_choice(choice);
    }

    pub fn is_spent(&self) -> bool {
        self.source.is_spent() && self.hold.is_empty()
    }

    /// The one choice that this leg finished, and its tokens from the very start.
    pub fn completion_tokens(&self, choices: usize) -> Option<(usize, u64)> {
        let own = self.source.usage.filter(|_| !self.source.has_muted_choices())?.completion_tokens;
        match &self.source.seam {
            Some(seam) if seam.met_stop_string() => None,
            Some(seam) => Some((seam.choice, seam.tokens_before.saturating_add(own))),
            None => (choices == 1).then_some((0, own)),
        }
    }

    /// Drops it, which aborts its request if that is still running.
    pub fn discard(self, log: &AnswerLog) {
        let held = self.hold.deltas().map(|delta| delta.tokens).sum::<u64>();
        log.discarded(self.source.backend(), self.source.discarded + held);
    }
}

fn text_of(delta: &Delta) -> impl Iterator<Item = char> {
    let arguments = delta.calls.iter().map(|call| &call.arguments);
    [&delta.reasoning, &delta.content].into_iter().chain(arguments).flat_map(|text| text.chars())
}
