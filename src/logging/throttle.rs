//! Limits each kind of line by itself, so that a flood of one kind hides no other.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tracing::callsite::Identifier;
use tracing::{Event, Level};

use super::line::Line;

pub const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u64 = 100;

/// A kind of line is a place in the source, so there are only so many.
#[derive(Default)]
pub struct Throttle(Mutex<HashMap<Identifier, Count>>);

#[derive(Default)]
struct Count {
    lines: u64,
    /// The message of the first that was left out.
    example: String,
}

impl Throttle {
    /// Debug lines have been asked for, so they all pass.
    pub fn admits(&self, event: &Event<'_>) -> bool {
        if *event.metadata().level() > Level::INFO {
            return true;
        }
        let mut counts = self.counts();
        let count = counts.entry(event.metadata().callsite()).or_default();
        count.lines += 1;
        if count.lines == LINES_PER_WINDOW + 1 {
            count.example = Line::of(event).message;
        }
        count.lines <= LINES_PER_WINDOW
    }

    /// Begins a new window, and says what the last one left out.
    pub fn renew(&self) -> impl Iterator<Item = Line> + use<> {
        let counts = std::mem::take(&mut *self.counts()).into_values();
        counts.filter(|count| count.lines > LINES_PER_WINDOW).map(|count| {
            Line::new(Level::WARN, "repeated log lines were left out")
                .with("like", count.example)
                .with("lines", count.lines - LINES_PER_WINDOW)
        })
    }

    fn counts(&self) -> MutexGuard<'_, HashMap<Identifier, Count>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
