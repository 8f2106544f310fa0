//! Lines in the log that show how far a long piece of work has come.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Work that is done sooner says nothing.
const INTERVAL: Duration = Duration::from_secs(10);

/// Logs how much of something is done, at most every ten seconds.
pub struct ProgressLog {
    what: String,
    last_line: Cell<Instant>,
}

impl ProgressLog {
    /// `what` is said before the percentage, as in `loading the weights: 40%`.
    pub fn new(what: String) -> Self {
        Self { what, last_line: Cell::new(Instant::now()) }
    }

    /// Takes the part that is done, from 0 to 1.
    pub fn report(&self, done: f32) {
        if self.last_line.get().elapsed() >= INTERVAL {
            self.last_line.set(Instant::now());
            tracing::info!("{}: {:.0}%", self.what, (100.0 * done).floor());
        }
    }
}
