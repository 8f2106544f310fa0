//! Scores each word by its novelty, for suspicion and for certainty.
//!
//! Lists, code and data reuse phrases too, but as a frame around something new. So a phrase counts
//! for more each time it returns, and a word that the answer has never used undoes a lot.

use crate::cusum::Cusum;
use crate::novelty::{Novelty, Occurrence};
use crate::words::Word;

/// What a letter is worth, in hundredths, in a word with each kind of [`Novelty`].
pub struct PointTable {
    word: i32,
    pair: i32,
    datum: i32,
    /// In prose, and after punctuation, where code and data keep their values.
    choice: [i32; 2],
    /// Nothing new, in a phrase that has come once, twice, up to seven times, and more often.
    nothing: [i32; 4],
    /// The percentage of those that a word after punctuation gets.
    structured: i32,
}

/// Any reuse adds up, as long as no new words come.
pub const SUSPICION: PointTable = PointTable {
    word: -1000,
    pair: -100,
    datum: -100,
    choice: [40, 25],
    nothing: [10, 60, 70, 100],
    structured: 60,
};

/// A second copy proves nothing, since drafts get restated. Changing values are information.
pub const CERTAINTY: PointTable = PointTable {
    word: -600,
    pair: -40,
    datum: -1200,
    choice: [0, -150],
    nothing: [0, 30, 80, 100],
    structured: 40,
};

/// What a word that the prompt explains is worth at most.
const JUSTIFIED_POINTS: i32 = -10;

pub struct Score {
    table: &'static PointTable,
    threshold: i32,
    cusum: Cusum,
}

impl Score {
    /// Starts a score whose threshold is so many `letters` at full points.
    pub fn new(table: &'static PointTable, letters: i32) -> Self {
        Self { table, threshold: letters * 100, cusum: Cusum::default() }
    }

    /// Adds a word as many `times`.
    pub fn add(&mut self, word: Word, occurrence: Occurrence, times: i32, is_justified: bool) {
        let points = self.table.of(word, occurrence);
        let points = if is_justified { points.min(JUSTIFIED_POINTS) } else { points };
        self.cusum.add(points * word.weight * times, occurrence.start, 2 * self.threshold);
    }

    /// Where the evidence began, if it has reached `percent` of the threshold.
    pub fn reached(&self, percent: i32) -> Option<usize> {
        (self.cusum.score * 100 >= self.threshold * percent).then_some(self.cusum.onset)
    }
}

impl PointTable {
    fn of(&self, word: Word, occurrence: Occurrence) -> i32 {
        let is_structured = !word.is_prose() && !word.is_number();
        match occurrence.novelty {
            Novelty::Word => self.word,
            Novelty::Pair => self.pair,
            Novelty::Phrase => 0,
            Novelty::Datum => self.datum,
            Novelty::Choice => self.choice[usize::from(is_structured)],
            // Grids and tables are full of numbers that stay the same.
            Novelty::Nothing if word.is_number() && !occurrence.counts => 0,
            Novelty::Nothing => {
                let points = match occurrence.copies {
                    ..=1 => self.nothing[0],
                    2 => self.nothing[1],
                    3..8 => self.nothing[2],
                    8.. => self.nothing[3],
                };
                if is_structured { points * self.structured / 100 } else { points }
            }
        }
    }
}
