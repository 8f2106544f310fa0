//! Prices each word by the news that it brings, for suspicion and for certainty.
//!
//! Lists, code and data reuse phrases too, but as a frame around something new. So a phrase counts
//! for more each time it returns, and a word that the answer has never used undoes a lot.

use crate::evidence::Evidence;
use crate::memory::{News, Recall};
use crate::words::Word;

/// What a letter is worth, in hundredths, in a word that brings each kind of [`News`].
pub struct Prices {
    word: i32,
    pair: i32,
    datum: i32,
    /// In prose, and after punctuation, where code and data keep their values.
    choice: [i32; 2],
    /// No news, in a phrase that has come once, twice, up to seven times, and more often.
    nothing: [i32; 4],
    /// The percentage of those that a word after punctuation gets.
    structured: i32,
}

/// Any reuse adds up, as long as no new words come.
pub const SUSPICION: Prices = Prices {
    word: -1000,
    pair: -100,
    datum: -100,
    choice: [40, 25],
    nothing: [10, 60, 70, 100],
    structured: 60,
};

/// A second copy proves nothing, since drafts get restated. Changing values are information.
pub const CERTAINTY: Prices = Prices {
    word: -600,
    pair: -40,
    datum: -1200,
    choice: [0, -150],
    nothing: [0, 30, 80, 100],
    structured: 40,
};

/// What a word that the prompt explains is worth at most.
const EXCUSED: i32 = -10;

pub struct Score {
    prices: &'static Prices,
    threshold: i32,
    evidence: Evidence,
}

impl Score {
    /// Starts a score whose threshold is so many `letters` at the full price.
    pub fn new(prices: &'static Prices, letters: i32) -> Self {
        Self { prices, threshold: letters * 100, evidence: Evidence::default() }
    }

    /// Adds a word as many `times`.
    pub fn add(&mut self, word: Word, recall: Recall, times: i32, is_excused: bool) {
        let price = self.prices.of(word, recall);
        let price = if is_excused { price.min(EXCUSED) } else { price };
        self.evidence.add(price * word.weight * times, recall.start, 2 * self.threshold);
    }

    /// Where the evidence began, if it has reached `percent` of the threshold.
    pub fn reached(&self, percent: i32) -> Option<usize> {
        (self.evidence.score * 100 >= self.threshold * percent).then_some(self.evidence.onset)
    }
}

impl Prices {
    fn of(&self, word: Word, recall: Recall) -> i32 {
        let is_structured = !word.is_prose() && !word.is_number();
        match recall.news {
            News::Word => self.word,
            News::Pair => self.pair,
            News::Phrase => 0,
            News::Datum => self.datum,
            News::Choice => self.choice[usize::from(is_structured)],
            // Grids and tables are full of numbers that stay the same.
            News::Nothing if word.is_number() && !recall.counts => 0,
            News::Nothing => {
                let price = match recall.copies {
                    ..=1 => self.nothing[0],
                    2 => self.nothing[1],
                    3..8 => self.nothing[2],
                    8.. => self.nothing[3],
                };
                if is_structured { price * self.structured / 100 } else { price }
            }
        }
    }
}
