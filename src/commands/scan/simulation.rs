//! Plays a text to the guard at a fixed pace, and holds chunks back as the proxy does.

use plumbline_guard::{Alarm, Channel, Guard, Level, Prompt};

/// Code points in a chunk.
const CHUNK: usize = 4;
/// What arrives, at 50 chunks a second, during the default `max_hold` of 2 s.
const MAX_WAITING: usize = 100 * CHUNK;

/// What the guard and the client saw of one text. All positions are in code points.
#[derive(Default)]
pub struct Simulation {
    pub length: usize,
    pub spans: Vec<AlarmSpan>,
    /// How much the client had when suspicion first fell, or else all.
    pub delivered: usize,
    /// The total of the chunks that did not go out on arrival.
    pub held: usize,
}

/// One stretch of text for which an alarm stood.
pub struct AlarmSpan {
    pub first: Alarm,
    pub certain: Option<Alarm>,
    /// Where the guard withdrew its suspicion.
    pub cleared_at: Option<usize>,
}

impl Simulation {
    pub fn of(text: &str, channel: Channel, prompt: Prompt) -> Self {
        let mut guard = Guard::new(channel, prompt);
        let mut simulation = Self { length: text.chars().count(), ..Self::default() };
        let (mut released, mut delivered) = (0, None);
        let mut chars = text.chars();
        for start in (0..simulation.length).step_by(CHUNK) {
            released = released.max((start + CHUNK).saturating_sub(MAX_WAITING));
            for char in chars.by_ref().take(CHUNK) {
                guard.push(char.encode_utf8(&mut [0; 4]));
                simulation.observe(&guard);
            }
            if !simulation.spans.is_empty() {
                delivered.get_or_insert(released);
            }
            let end = guard.position();
            match guard.hold_from().filter(|&from| from < end) {
                Some(from) => {
                    released = released.max(from - from % CHUNK);
                    simulation.held += end - start;
                }
                None => released = end,
            }
        }
        Self { delivered: delivered.unwrap_or(simulation.length), ..simulation }
    }

    pub fn suspect_at(&self) -> Option<usize> {
        Some(self.spans.first()?.first.at)
    }

    pub fn certain_at(&self) -> Option<usize> {
        Some(self.spans.last()?.certain?.at)
    }

    fn observe(&mut self, guard: &Guard) {
        let open = self.spans.last_mut().filter(|span| span.cleared_at.is_none());
        let certain = guard.alarm().filter(|alarm| alarm.level == Level::Certain);
        match (open, guard.alarm()) {
            (None, None) => {}
            (None, Some(first)) => self.spans.push(AlarmSpan { first, certain, cleared_at: None }),
            (Some(span), Some(_)) => span.certain = certain,
            (Some(span), None) => span.cleared_at = Some(guard.position()),
        }
    }
}
