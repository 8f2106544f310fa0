//! Follows what changes from copy to copy in text that repeats: a count, a value or a word.
//!
//! While such changes keep coming at their own pace, the text is a series.

use crate::alarm::LoopKind;
use crate::novelty::{Novelty, Occurrence};
use crate::words::Word;

/// A change is overdue after twice the longest of the last gaps, and this many bytes for each of
/// them. So a long series survives a few rows in which its count isn't recognised.
const SLACK: usize = 64;
/// After so many changes, the text up to the last of them is worth keeping.
const ESTABLISHED: usize = 8;
/// What a new word or value takes off the length that has brought nothing new, in bytes. It takes
/// only so much, because the tables forget, and then mistake a known word for a new one.
const NEWS: usize = 2048;

#[derive(Default)]
pub struct Variation {
    /// Where the latest changes were, in bytes, newest first, and how many there have been.
    changes: [usize; 16],
    count: usize,
    /// A bit for each of them that was a number.
    numbers: u16,
    /// Where the last one was, in code points.
    last_change: usize,
    /// Bytes in which nothing has changed, a count aside.
    stale: usize,
    end: usize,
}

impl Variation {
    /// Reads a word that ends after so many `bytes`. In a verbatim run, nothing is a change.
    pub fn read(&mut self, word: Word, occurrence: Occurrence, bytes: usize, is_verbatim: bool) {
        self.stale += bytes - std::mem::replace(&mut self.end, bytes);
        let is_news = matches!(occurrence.novelty, Novelty::Word | Novelty::Datum);
        // Two phrases that share a slot never seem to have come before.
        let may_count = occurrence.counts || word.is_number() && occurrence.copies == 0;
        if is_verbatim || !(is_news || may_count) {
            return;
        }
        if is_news {
            self.stale = self.stale.saturating_sub(NEWS);
        }
        self.changes.rotate_right(1);
        (self.changes[0], self.last_change) = (bytes, word.start);
        self.count += 1;
        self.numbers = self.numbers << 1 | u16::from(word.is_number());
    }

    /// Forgets all up to here, for text that doesn't repeat.
    pub fn restart(&mut self, bytes: usize) {
        (self.count, self.stale, self.end) = (0, 0, bytes);
    }

    pub fn stale_bytes(&self) -> usize {
        self.stale
    }

    /// Where a series ended, if there was one. A loop that follows it begins no sooner.
    pub fn end_of_series(&self) -> Option<usize> {
        (self.count >= ESTABLISHED).then_some(self.last_change)
    }

    pub fn kind(&self) -> LoopKind {
        let changes = &self.changes[..self.count.min(self.changes.len())];
        let longest_gap = changes.windows(2).map(|pair| pair[0] - pair[1]).max();
        match longest_gap {
            Some(gap) if self.end - changes[0] <= 2 * gap + SLACK * changes.len() => {
                if self.numbers & 0b11 == 0 { LoopKind::Frame } else { LoopKind::Counting }
            }
            _ => LoopKind::Drift,
        }
    }
}
