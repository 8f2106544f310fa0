//! Events on their way to the client. They keep their order, so a healthy stream is unchanged.

use std::collections::VecDeque;
use std::time::Duration;

use plumbline_guard::Channel;
use plumbline_protocol::event::{Delta, Event, Payload};
use tokio::time::Instant;

use crate::loop_monitor::{LoopMonitor, Marks};

/// Past this the oldest events go out before their time.
const MAX_BYTES: usize = 4 << 20;

pub struct Hold {
    events: VecDeque<Held>,
    bytes: usize,
    /// The operator's cap. Without one, the guard alone says what waits.
    pub max_hold: Option<Duration>,
    is_stopped: bool,
}

struct Held {
    event: Event,
    marks: Marks,
    since: Instant,
}

impl Hold {
    pub fn new(max_hold: Option<Duration>) -> Self {
        Self { events: VecDeque::new(), bytes: 0, max_hold, is_stopped: false }
    }

    pub fn push(&mut self, event: Event, marks: Marks, now: Instant) {
        self.bytes += event.raw.len();
        self.events.push_back(Held { event, marks, since: now });
    }

    /// The oldest event, whether or not it may go out.
    pub fn pop(&mut self) -> Option<Event> {
        let Held { event, .. } = self.events.pop_front()?;
        self.bytes -= event.raw.len();
        Some(event)
    }

    /// The oldest events, up to the first that has to wait.
    pub fn ready(&self, monitor: &LoopMonitor, now: Instant) -> impl Iterator<Item = &Event> {
        self.events
            .iter()
            .take_while(move |held| !self.waits(held, monitor, now))
            .map(|held| &held.event)
    }

    /// When the time is up of the first event that has to wait.
    pub fn deadline(&self, monitor: &LoopMonitor, now: Instant) -> Option<Instant> {
        let max_hold = self.max_hold?;
        Some(self.events.iter().find(|held| self.waits(held, monitor, now))?.since + max_hold)
    }

    /// When the oldest event came.
    pub fn since(&self) -> Option<Instant> {
        self.events.front().map(|held| held.since)
    }

    /// When the newest came.
    pub fn last_arrival(&self) -> Option<Instant> {
        self.events.back().map(|held| held.since)
    }

    pub fn is_full(&self) -> bool {
        self.bytes > MAX_BYTES
    }

    fn waits(&self, held: &Held, monitor: &LoopMonitor, now: Instant) -> bool {
        let has_time = self.max_hold.is_none_or(|max_hold| now < held.since + max_hold);
        let may_wait = has_time && !self.is_stopped && !self.is_full();
        may_wait && held.marks.iter().any(|&mark| monitor.holds(mark))
    }

    pub fn deltas(&self) -> impl Iterator<Item = &Delta> {
        self.events.iter().flat_map(|held| held.event.deltas())
    }

    /// Drops a choice's deltas, and every event that is left without one.
    pub fn drop_choice(&mut self, choice: usize) {
        self.events.retain_mut(|held| {
            if let Payload::Chunk(chunk) = &mut held.event.payload {
                chunk.deltas.retain(|delta| delta.choice != choice);
            }
            held.marks.retain(|mark| mark.choice != choice);
            !held.event.deltas().is_empty()
        });
        self.bytes = self.events.iter().map(|held| held.event.raw.len()).sum();
    }

    /// Takes the events with a choice's text in `channel` up to so many `bytes`, the last one cut.
    pub fn take_start(&mut self, choice: usize, channel: Channel, mut bytes: usize) -> Vec<Event> {
        let mut taken = Vec::new();
        for mut held in std::mem::take(&mut self.events) {
            if let Payload::Chunk(chunk) = &mut held.event.payload
                && let [delta] = &mut chunk.deltas[..]
                && delta.choice == choice
                && (bytes > 0 || (channel == Channel::Content && !delta.reasoning.is_empty()))
            {
                let text = match channel {
                    Channel::Reasoning => &mut delta.reasoning,
                    _ => &mut delta.content,
                };
                text.truncate(text.floor_char_boundary(bytes));
                bytes -= text.len();
                (delta.finish, delta.calls) = (None, Vec::new());
                delta.content.retain(|_| channel == Channel::Content);
                self.bytes -= held.event.raw.len();
                taken.push(held.event);
            } else {
                self.events.push_back(held);
            }
        }
        taken
    }

    /// Lets everything go out, now and from now on.
    pub fn stop_holding(&mut self) {
        self.is_stopped = true;
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }
}
