//! Plays a text to the guard at a fixed pace, and holds chunks back as the proxy does.

use plumbline_guard::{Alarm, Channel, Guard, Level, Prompt};

/// Code points in a chunk.
const CHUNK: usize = 4;
/// What arrives, at 50 chunks a second, during the default `max_hold` of 2 s.
const MAX_WAITING: usize = 100 * CHUNK;

/// What the guard and the client saw of one text. All positions are in code points.
#[derive(Default)]
pub struct Replay {
    pub length: usize,
    pub episodes: Vec<Episode>,
    /// How much the client had when suspicion first fell, or else all.
    pub delivered: usize,
    /// The total of the chunks that did not go out on arrival.
    pub held: usize,
}

/// One stretch of text for which an alarm stood.
pub struct Episode {
    pub first: Alarm,
    pub certain: Option<Alarm>,
    /// Where the guard withdrew its suspicion.
    pub cleared_at: Option<usize>,
}

impl Replay {
    pub fn of(text: &str, channel: Channel, prompt: Prompt) -> Self {
        let mut guard = Guard::new(channel, prompt);
        let mut replay = Self { length: text.chars().count(), ..Self::default() };
        let (mut released, mut delivered) = (0, None);
        let mut chars = text.chars();
        for start in (0..replay.length).step_by(CHUNK) {
            released = released.max((start + CHUNK).saturating_sub(MAX_WAITING));
            for char in chars.by_ref().take(CHUNK) {
                guard.push(char.encode_utf8(&mut [0; 4]));
                replay.observe(&guard);
            }
            if !replay.episodes.is_empty() {
                delivered.get_or_insert(released);
            }
            let end = guard.position();
            match guard.hold_from().filter(|&from| from < end) {
                Some(from) => {
                    released = released.max(from - from % CHUNK);
                    replay.held += end - start;
                }
                None => released = end,
            }
        }
        Self { delivered: delivered.unwrap_or(replay.length), ..replay }
    }

    pub fn suspect_at(&self) -> Option<usize> {
        Some(self.episodes.first()?.first.at)
    }

    pub fn certain_at(&self) -> Option<usize> {
        Some(self.episodes.last()?.certain?.at)
    }

    fn observe(&mut self, guard: &Guard) {
        let open = self.episodes.last_mut().filter(|episode| episode.cleared_at.is_none());
        let certain = guard.alarm().filter(|alarm| alarm.level == Level::Certain);
        match (open, guard.alarm()) {
            (None, None) => {}
            (None, Some(first)) => self.episodes.push(Episode { first, certain, cleared_at: None }),
            (Some(episode), Some(_)) => episode.certain = certain,
            (Some(episode), None) => episode.cleared_at = Some(guard.position()),
        }
    }
}
