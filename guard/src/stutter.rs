//! Judges text in which word after word comes twice: "the the leaf absorbs absorbs light".

use crate::alarm::{Finding, LoopKind};
use crate::cusum::Cusum;
use crate::words::{self, Shape, Word};

/// What a doubling adds. Every other word takes 1 away, so rarer doublings never add up.
const DOUBLING: i32 = 40;
const STUTTER_SUSPECT: i32 = 160;
const STUTTER_CERTAIN: i32 = 1200;
/// More doublings in a row are a row of data, a refrain or a verbatim loop.
const MAX_IN_A_ROW: i32 = 3;
/// Words that C and French double all the time.
const GRAMMAR: &str = "long nous vous";

#[derive(Default)]
pub struct Stutter {
    /// The latest words' hashes, newest first, back to the last punctuation or number.
    recent: [u64; 6],
    in_a_row: i32,
    since_doubling: i32,
    /// The latest words that doubled.
    doubled: [u64; 4],
    cusum: Cusum,
}

impl Stutter {
    pub fn read(&mut self, word: Word) -> Option<Finding> {
        if !word.is_prose() {
            self.recent.fill(0);
        }
        self.recent.copy_within(..5, 1);
        // Case counts here: `User user` declares a variable.
        let is_word = word.weight > 1 && !word.is_number();
        self.recent[0] = if is_word { word.hash ^ u64::from(word.is_capitalized) } else { 0 };

        self.in_a_row = if self.has_doubled(word) { self.in_a_row.saturating_add(1) } else { 0 };
        self.since_doubling =
            if self.in_a_row > 0 { 0 } else { self.since_doubling.saturating_add(1) };
        let amount = match self.in_a_row {
            1 => self.weigh(word),
            beyond if beyond == MAX_IN_A_ROW + 1 => -DOUBLING,
            _ => -1,
        };
        self.cusum.add(amount, word.start, STUTTER_CERTAIN);
        let finding = self.cusum.judge(LoopKind::Stutter, STUTTER_SUSPECT, STUTTER_CERTAIN);
        finding.filter(|_| self.in_a_row == 1)
    }

    pub fn hold_from(&self) -> Option<usize> {
        (self.cusum.score > 2 * DOUBLING && self.since_doubling < DOUBLING)
            .then_some(self.cusum.onset)
    }

    fn has_doubled(&self, word: Word) -> bool {
        let doubles = |span: usize| {
            let (second, first) = (&self.recent[..span], &self.recent[span..2 * span]);
            second[0] == first[0] && second == first && !second.contains(&0)
        };
        // One ideograph twice is ordinary grammar.
        let doubled =
            if word.shape == Shape::Ideograph { doubles(2) || doubles(3) } else { doubles(1) };
        doubled && words::of(GRAMMAR).all(|usual| usual.hash != word.hash)
    }

    /// A few words that double may be a name or a refrain, so they never lead to certainty.
    fn weigh(&mut self, word: Word) -> i32 {
        if self.doubled.contains(&word.hash) {
            return if self.cusum.score < 2 * STUTTER_SUSPECT { DOUBLING } else { 0 };
        }
        self.doubled.rotate_right(1);
        self.doubled[0] = word.hash;
        DOUBLING
    }
}
