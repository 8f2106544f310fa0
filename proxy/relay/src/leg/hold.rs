//! Events on their way to the client. They keep their order, so a healthy stream is unchanged.

use std::collections::VecDeque;
use std::time::Duration;

use plumbline_guard::Channel;
use plumbline_net::memory::Reservation;
use plumbline_protocol::defect::Place;
use plumbline_protocol::event::{Chunk, Delta, Event, Payload};
use plumbline_request::exchange::Exchange;
use tokio::time::Instant;

use crate::loop_monitor::{LoopMonitor, Marks};

/// Past this the oldest events go out before their time.
const MAX_BYTES: usize = 16 << 20;
/// A hold grows by this much at a time. All but the first step count against `limits.buffered_size`.
const STEP_BYTES: usize = 256 << 10;

pub struct Hold {
    events: VecDeque<Held>,
    bytes: usize,
    room: usize,
    reservation: Option<Reservation>,
    /// The operator's cap. Without one, the guard alone says what waits.
    pub max_hold: Option<Duration>,
    is_stopped: bool,
}

struct Held {
    event: Event,
    marks: Marks,
    /// Where the answer's text ended after it.
    place: Option<Place>,
    since: Instant,
}

impl Hold {
    pub fn new(max_hold: Option<Duration>) -> Self {
        Self {
            events: VecDeque::new(),
            bytes: 0,
            room: STEP_BYTES,
            reservation: None,
            max_hold,
            is_stopped: false,
        }
    }

    pub fn push(
        &mut self,
        exchange: &Exchange,
        event: Event,
        (marks, place): (Marks, Option<Place>),
        now: Instant,
    ) {
        self.bytes += event.raw.len();
        if self.is_full() && self.bytes <= MAX_BYTES {
            let more = (self.bytes - self.room).max(STEP_BYTES).min(MAX_BYTES - self.room);
            let reservation =
                self.reservation.get_or_insert_with(|| exchange.process.memory.reserve());
            // An event is held both as it came and as it was read.
            let limit = exchange.generation.config.limits.buffered_size;
            self.room += if reservation.grow(2 * more as u64, limit) { more } else { 0 };
        }
        self.events.push_back(Held { event, marks, place, since: now });
    }

    /// The oldest event, whether or not it may go out.
    pub fn pop(&mut self) -> Option<Event> {
        let Held { event, .. } = self.events.pop_front()?;
        self.bytes -= event.raw.len();
        if self.events.is_empty() {
            (self.room, self.reservation) = (STEP_BYTES, None);
        }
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

    /// The oldest event, with where its text ends.
    pub fn front(&self) -> Option<(&Event, Option<Place>)> {
        self.events.front().map(|held| (&held.event, held.place))
    }

    /// When the newest came.
    pub fn last_arrival(&self) -> Option<Instant> {
        self.events.back().map(|held| held.since)
    }

    pub fn is_full(&self) -> bool {
        self.bytes > self.room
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

    /// Takes the events with a choice's text in `channel` up to so many `bytes`, the last one split.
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
                let tail = text.split_off(text.floor_char_boundary(bytes));
                bytes = if tail.is_empty() { bytes - text.len() } else { 0 };
                (delta.finish, delta.calls) = (None, Vec::new());
                delta.content.retain(|_| channel == Channel::Content);
                if tail.is_empty() {
                    self.bytes -= held.event.raw.len();
                } else {
                    let rest = Delta { choice, tokens: 0, ..Delta::token(channel, 0, tail) };
                    let payload = Payload::Chunk(Chunk::of(rest));
                    let event = Event { raw: held.event.raw.clone(), payload };
                    let Held { place, since, .. } = held;
                    self.events.push_back(Held { event, marks: held.marks, place, since });
                }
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
