//! Events on their way to the client. They keep their order, so a healthy stream is unchanged.

use std::collections::VecDeque;
use std::time::Duration;

use plumbline_protocol::event::{Delta, Event, Payload};
use tokio::time::Instant;

use crate::loop_monitor::{LoopMonitor, Marks};

/// Past this the oldest events go out before their time.
const MAX_BYTES: usize = 4 << 20;

pub struct Hold {
    events: VecDeque<Held>,
    bytes: usize,
    max_hold: Duration,
    is_stopped: bool,
}

struct Held {
    event: Event,
    marks: Marks,
    until: Instant,
}

impl Hold {
    pub fn new(max_hold: Duration) -> Self {
        Self { events: VecDeque::new(), bytes: 0, max_hold, is_stopped: false }
    }

    pub fn push(&mut self, event: Event, marks: Marks, now: Instant) {
        self.bytes += event.raw.len();
        self.events.push_back(Held { event, marks, until: now + self.max_hold });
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
        self.events.iter().find(|held| self.waits(held, monitor, now)).map(|held| held.until)
    }

    /// When the oldest event came.
    pub fn since(&self) -> Option<Instant> {
        self.events.front().map(|held| held.until - self.max_hold)
    }

    fn waits(&self, held: &Held, monitor: &LoopMonitor, now: Instant) -> bool {
        let may_wait = now < held.until && !self.is_stopped && self.bytes <= MAX_BYTES;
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

    /// Lets everything go out, now and from now on.
    pub fn stop_holding(&mut self) {
        self.is_stopped = true;
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }
}
