//! A running score: Page's cumulative sum.

use crate::alarm::{Finding, Level, LoopKind};

/// Rises with each sign of a fault and falls with healthy text, but never below zero. So no amount
/// of healthy text hides a later loop, and repetition that ends is forgotten.
#[derive(Clone, Copy, Default)]
pub struct Cusum {
    pub score: i32,
    /// Where the score last left zero.
    pub onset: usize,
}

impl Cusum {
    /// Adds what the text at `position` showed. The `ceiling` bounds how long forgetting takes.
    pub fn add(&mut self, amount: i32, position: usize, ceiling: i32) {
        if self.score == 0 {
            self.onset = position;
        }
        self.score = (self.score + amount).clamp(0, ceiling);
    }

    /// What the score amounts to, given the thresholds for the two levels.
    pub fn judge(self, kind: LoopKind, suspect: i32, certain: i32) -> Option<Finding> {
        let level = if self.score >= certain { Level::Certain } else { Level::Suspect };
        (self.score >= suspect).then_some(Finding::new(level, kind, self.onset))
    }
}
