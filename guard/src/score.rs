//! Says how much each word speaks for a loop, or against one.
//!
//! Files reuse phrases all the time, but from far back, with much that is new in between. A loop
//! copies itself. So a phrase counts only if the answer has said next to nothing since it last came,
//! and for more each time it returns.

use crate::novelty::{Novelty, Occurrence};
use crate::words::Word;

/// What a letter is worth, in hundredths, in a word with each kind of [`Novelty`].
struct PointTable {
    word: i32,
    pair: i32,
    datum: i32,
    choice: i32,
    /// Nothing new, in a phrase that has come once, twice, up to seven times, and more often.
    nothing: [i32; 4],
}

const PROSE: PointTable =
    PointTable { word: -300, pair: -50, datum: 0, choice: 100, nothing: [30, 60, 100, 200] };

/// Code and data say much with few words, so any change in them is news.
const CODE: PointTable =
    PointTable { word: -2000, pair: -1000, datum: -600, choice: -100, nothing: [10, 10, 20, 30] };

/// With more new words and pairs since a phrase last came, it counts half, and then no more.
const RECENT: (u8, u8) = (2, 8);
/// What an older one is worth, so that text which says neither yes nor no wears a score down.
const OLD_PHRASE: i32 = -5;
/// A phrase that has come this often in prose is a frame, and the word that fills it is no news.
const FRAME_COPIES: u16 = 7;

/// The share of words after syntax is averaged over about so many, and kept in these units.
const MEMORY: i32 = 32;
const ALL: i32 = 1024;

#[derive(Default)]
pub struct Scorer {
    /// Text in which over a third of the words follow syntax is code or data.
    after_syntax: i32,
    /// Words since the last of a frame, while it may go on.
    since_frame: Option<u8>,
}

impl Scorer {
    /// Reads the next word, and gives the points for each of its letters.
    pub fn points(&mut self, word: Word, occurrence: Occurrence) -> i32 {
        if !word.is_number() {
            let target = if word.follows_syntax { ALL } else { 0 };
            self.after_syntax += (target - self.after_syntax) / MEMORY;
        }
        let is_code = self.after_syntax > ALL / 3;
        let table = if is_code { &CODE } else { &PROSE };
        let since_frame = self.since_frame.filter(|_| !is_code);
        self.since_frame = match occurrence {
            Occurrence { copies: FRAME_COPIES.., news_since, .. } if news_since <= RECENT.0 => {
                Some(0)
            }
            _ => since_frame.filter(|&words| words == 0).map(|words| words + 1),
        };
        let points = match occurrence.novelty {
            Novelty::Word | Novelty::Pair if since_frame.is_some() => 0,
            Novelty::Word => table.word,
            Novelty::Pair => table.pair,
            Novelty::Phrase => 0,
            Novelty::Datum => table.datum,
            Novelty::Choice => table.choice,
            // Grids and tables are full of numbers that stay the same.
            Novelty::Nothing if word.is_number() && !occurrence.counts => 0,
            Novelty::Nothing => match occurrence.copies {
                ..=1 => table.nothing[0],
                2 => table.nothing[1],
                3..8 => table.nothing[2],
                8.. => table.nothing[3],
            },
        };
        match occurrence.news_since {
            news if points < 0 || news <= RECENT.0 => points,
            news if news <= RECENT.1 => points / 2,
            _ => OLD_PHRASE,
        }
    }
}
