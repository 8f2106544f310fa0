//! One backend's stream, between its socket and the client: watched, and held while it repeats.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use plumbline_config::OnLoop;
use plumbline_guard::Channel;
use tokio::time::Instant;

use super::hold::Hold;
use super::seam::{Diverged, Seam};
use crate::api::{Chunk, Event, Finish, Payload, Usage};
use crate::backend::Lease;
use crate::exchange::Exchange;
use crate::failover::Cause;
use crate::failover::events::{End, Events, Next};
use crate::failover::ledger::Ledger;
use crate::failover::lookout::{Lookout, Loop, Mark};
use crate::failover::open::Opened;

/// Something that the relay has to decide on, for one choice.
#[derive(Clone, Copy)]
pub struct Trouble {
    pub choice: usize,
    pub fault: Fault,
}

#[derive(Clone, Copy)]
pub enum Fault {
    Loop(Loop),
    /// The server's own loop detector finished the choice.
    EndedAsLoop,
    /// The server finished the choice by giving up on it.
    Aborted,
    /// The stream stopped before the choice was finished.
    Broken(Cause),
}

impl Fault {
    pub fn cause(self) -> Cause {
        match self {
            Self::Loop(_) | Self::EndedAsLoop => Cause::Loop,
            Self::Aborted => Cause::Error,
            Self::Broken(cause) => cause,
        }
    }
}

pub struct Leg {
    pub lease: Lease,
    events: Events,
    pub lookout: Lookout,
    /// Joins a rescue's text to what the client has. The first leg has none.
    seam: Option<Box<Seam>>,
    /// Its number in the ledger.
    part: usize,
    acts_on_loops: bool,
    /// Choices that this leg is still to finish.
    open: BTreeSet<usize>,
    /// Choices that were taken from it. Their deltas are dropped.
    muted: BTreeSet<usize>,
    hold: Hold,
    troubles: VecDeque<Trouble>,
    end: Option<End>,
    /// The backend's own error event, for the client if no rescue works.
    error: Option<Bytes>,
    refused: bool,
    diverged: bool,
    usage: Option<Usage>,
    discarded: u64,
}

impl Leg {
    pub fn first(exchange: &Arc<Exchange>, opened: Opened) -> Self {
        let Opened { lease, response, sent, sent_at } = opened;
        let reader = exchange.reader(&lease, &sent);
        let guard = &exchange.plan.guard;
        let holds = matches!(guard.on_loop, OnLoop::Failover | OnLoop::Stop);
        Self {
            lease,
            events: Events::new(exchange, response.into_body(), reader, sent_at),
            lookout: Lookout::new(exchange),
            seam: None,
            part: 0,
            acts_on_loops: holds,
            open: (0..exchange.asked.choices).collect(),
            muted: BTreeSet::new(),
            hold: Hold::new(if holds { guard.max_hold } else { Duration::ZERO }),
            troubles: VecDeque::new(),
            end: None,
            error: None,
            refused: false,
            diverged: false,
            usage: None,
            discarded: 0,
        }
    }

    /// Makes this the leg of a rescue, which finishes one choice.
    pub fn joined_by(self, seam: Seam, part: usize) -> Self {
        Self { open: [seam.choice].into(), seam: Some(Box::new(seam)), part, ..self }
    }

    /// Takes in the next event that has arrived. False if there is none: call [`Leg::wait`].
    pub fn read(&mut self, ledger: &mut Ledger, now: Instant) -> bool {
        if self.end.is_some() {
            return false;
        }
        match self.events.next() {
            Next::Pending => return false,
            Next::Event(event) => self.accept(ledger, event, now),
            Next::End(end) => {
                // Half an event would spoil the one that a rescue writes next.
                let is_last = |event: &Event| {
                    let finishes = |choice: &usize| {
                        event
                            .deltas()
                            .iter()
                            .any(|delta| delta.choice == *choice && delta.finish.is_some())
                    };
                    matches!(event.payload, Payload::Done) || self.open.iter().all(finishes)
                };
                if let Some(event) = self.events.unterminated().filter(is_last)
                    && matches!(end, End::Closed)
                {
                    self.accept(ledger, event, now);
                }
                self.stop(ledger, end);
            }
        }
        true
    }

    fn stop(&mut self, ledger: &mut Ledger, end: End) {
        let end = match end {
            End::Closed if !self.open.is_empty() => End::Broken(Cause::Cut),
            end => end,
        };
        if let (None, End::Broken(cause)) = (self.end, end)
            && !self.open.is_empty()
        {
            ledger.backend_failed(&self.lease, cause);
        }
        self.end.get_or_insert(end);
    }

    fn accept(&mut self, ledger: &mut Ledger, mut event: Event, now: Instant) {
        let is_rescue = self.seam.is_some();
        let mut marks = Vec::new();
        match &mut event.payload {
            Payload::Chunk(chunk) => marks = self.watch(ledger, chunk),
            Payload::Error { is_clients: true } if !is_rescue => {
                self.refused = true;
                self.open.clear();
            }
            Payload::Error { .. } if !self.open.is_empty() => {
                self.error = Some(event.raw);
                return self.stop(ledger, End::Broken(Cause::Error));
            }
            Payload::Done if is_rescue => return self.stop(ledger, End::Closed),
            // A server that says it is done is believed, even if it ignored `n`.
            Payload::Done => self.open.clear(),
            Payload::Error { .. } | Payload::Comment | Payload::Unreadable => {}
        }
        self.hold.push(event, marks, now);
    }

    fn watch(&mut self, ledger: &mut Ledger, chunk: &mut Chunk) -> Vec<Mark> {
        self.usage = chunk.usage.or(self.usage);
        if let Some(seam) = &mut self.seam {
            // Events that we can't write anew would be lost without a word.
            self.diverged |= chunk.is_opaque && ledger.exchange.original.is_some();
            chunk.deltas.truncate(self.open.len());
            if let Some(delta) = chunk.deltas.first_mut() {
                let before = delta.tokens;
                self.diverged |= matches!(seam.join(delta), Err(Diverged));
                self.discarded += before - delta.tokens;
            }
            if self.diverged {
                chunk.deltas.clear();
                self.end = Some(End::Broken(Cause::Cut));
            } else if seam.met_stop_string() {
                self.end = Some(End::Closed);
            }
        }
        let muted = chunk.deltas.extract_if(.., |delta| self.muted.contains(&delta.choice));
        self.discarded += muted.map(|delta| delta.tokens).sum::<u64>();

        let mut marks = Vec::new();
        for delta in &chunk.deltas {
            let (mark, found) = self.lookout.read(delta);
            marks.extend(mark);
            ledger.heard(self.part, delta, found.is_some());
            if let Some(found) =
                found.filter(|_| self.seam.as_ref().is_none_or(|seam| seam.is_fresh_start()))
            {
                ledger.backend_looped(&self.lease, &found);
            }

            let fault = match delta.finish {
                Some(Finish::Abort) => Some(Fault::Aborted),
                Some(Finish::Repetition) => self.acts_on_loops.then_some(Fault::EndedAsLoop),
                _ => found.filter(|_| self.acts_on_loops).map(Fault::Loop),
            };
            if self.open.contains(&delta.choice) {
                self.troubles.extend(fault.map(|fault| Trouble { choice: delta.choice, fault }));
            }
            if delta.finish.is_some() {
                self.open.remove(&delta.choice);
            }
        }
        marks
    }

    /// What has to be decided before anything more goes out.
    pub fn trouble(&self) -> Option<Trouble> {
        self.troubles.front().copied().or_else(|| match (self.end?, self.open.first()) {
            (End::Broken(cause), Some(&choice)) => {
                Some(Trouble { choice, fault: Fault::Broken(cause) })
            }
            _ => None,
        })
    }

    /// Marks [`Leg::trouble`] as seen. A broken stream stays in trouble until its choices are muted.
    pub fn acknowledge(&mut self) {
        self.troubles.pop_front();
    }

    /// The next event, if it may go out. With no choice left open, all may.
    pub fn release(&mut self, now: Instant) -> Option<Event> {
        let is_ready = self.open.is_empty() || self.hold.ready(&self.lookout, now).next().is_some();
        if is_ready { self.hold.pop() } else { None }
    }

    /// Whether words or a finish are ready to go out.
    pub fn offers_text(&self, now: Instant) -> bool {
        self.open.is_empty()
            || self.hold.ready(&self.lookout, now).flat_map(Event::deltas).any(|delta| {
                let is_blank = delta.content.trim().is_empty() && delta.reasoning.trim().is_empty();
                !is_blank || !delta.calls.is_empty()
            })
    }

    /// Returns when more has arrived, or when the time is up of an event that was held at `now`.
    pub async fn wait(&mut self, ledger: &mut Ledger, now: Instant) {
        let wake = self.hold.deadline(&self.lookout, now);
        self.events.wait(wake).await;
        if let Some(since) = self.hold.since().filter(|_| wake.is_some()) {
            ledger.longest_hold = ledger.longest_hold.max(since.elapsed());
        }
    }

    /// The start of a choice's text in one channel that the client hasn't seen.
    pub fn held_text(&self, choice: usize, channel: Channel) -> String {
        let deltas = self.hold.deltas().filter(|delta| delta.choice == choice);
        let texts = deltas.map(|delta| match channel {
            Channel::Reasoning => &delta.reasoning,
            _ => &delta.content,
        });
        texts.flat_map(|text| text.chars()).take(64).collect()
    }

    /// Takes a choice from this leg, with whatever of it is held.
    pub fn mute(&mut self, choice: usize) {
        self.open.remove(&choice);
        self.muted.insert(choice);
        self.troubles.retain(|trouble| trouble.choice != choice);
        let held = self.hold.deltas().filter(|delta| delta.choice == choice);
        self.discarded += held.map(|delta| delta.tokens).sum::<u64>();
        self.hold.drop_choice(choice);
    }

    /// Everything that is held, and the backend's error event.
    pub fn drain(&mut self) -> (Vec<Event>, Option<Bytes>) {
        (std::iter::from_fn(|| self.hold.pop()).collect(), self.error.take())
    }

    /// Whether nothing more is wanted from it. A muted choice isn't waited for.
    pub fn is_spent(&self) -> bool {
        self.open.is_empty()
            && self.hold.is_empty()
            && (self.end.is_some() || !self.muted.is_empty())
    }

    pub fn closed_cleanly(&self) -> bool {
        matches!(self.end, Some(End::Closed))
    }

    /// Whether the backend put a 4xx into the stream.
    pub fn was_refused(&self) -> bool {
        self.refused
    }

    /// Whether a rescue's text turned out not to begin with what the client has.
    pub fn diverged(&self) -> bool {
        self.diverged
    }

    /// The size of the client's own prompt, if this leg's `usage` shows it.
    pub fn prompt_tokens(&self) -> Option<u64> {
        let added = self.seam.as_ref().map_or(Some(0), |seam| seam.tokens_added_to_prompt)?;
        self.usage?.prompt_tokens.checked_sub(added)
    }

    /// The one choice that this leg finished, and its tokens from the very start.
    pub fn completion_tokens(&self, choices: usize) -> Option<(usize, u64)> {
        let own = self.usage.filter(|_| self.muted.is_empty())?.completion_tokens;
        match &self.seam {
            Some(seam) if seam.met_stop_string() => None,
            Some(seam) => Some((seam.choice, seam.tokens_before.saturating_add(own))),
            None => (choices == 1).then_some((0, own)),
        }
    }

    pub fn discarded_tokens(&self) -> u64 {
        self.discarded + self.hold.deltas().map(|delta| delta.tokens).sum::<u64>()
    }
}
