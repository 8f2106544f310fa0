//! Judges text that keeps reusing its own phrases, in any order and with any numbers.

use crate::alarm::{Finding, Level, LoopKind};
use crate::guard::Channel;
use crate::memory::{News, Recall};
use crate::prompt::Prompt;
use crate::score::{CERTAINTY, SUSPICION, Score};
use crate::words::{Gap, Word};

// Thresholds in letters, for suspicion and for certainty.
const ANSWER: (i32, i32) = (140, 440);
const REASONING: (i32, i32) = (280, 700);
/// The percentage of the threshold of suspicion from which text waits.
const HOLD_PERCENT: i32 = 20;
/// The percentage of a threshold from which the prompt is read. Most answers never get there.
const CONSULT_PERCENT: i32 = 50;

/// Prose that brings no news at all for this many letters, list numbers aside, is as good as a
/// verbatim loop, and from then on counts several times towards certainty.
const UNBROKEN: i32 = 150;
const UNBROKEN_TIMES: i32 = 3;
/// The text is counting if a number has counted on within this many letters.
const COUNTING_REACH: i32 = 200;
/// So many explained words in a row are a passage that need not wait.
const EXPLAINED_PASSAGE: usize = 8;

pub struct Recycling {
    suspicion: Score,
    certainty: Score,
    /// Letters since the last news.
    since_news: i32,
    /// Letters since a number counted on, and since one did that was more than a list's number.
    since_count: i32,
    since_count_in_line: i32,
    consults_prompt: bool,
    explained_words: usize,
}

/// What the prompt says about a recycled word.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Excuse {
    None,
    /// "60 stub handlers" doesn't ask for 60 copies, but makes them too plausible to end.
    Plausible,
    Explained,
}

impl Recycling {
    pub fn new(channel: Channel) -> Self {
        let (suspect, certain) = if channel == Channel::Reasoning { REASONING } else { ANSWER };
        Self {
            suspicion: Score::new(&SUSPICION, suspect),
            certainty: Score::new(&CERTAINTY, certain),
            since_news: 0,
            since_count: COUNTING_REACH,
            since_count_in_line: COUNTING_REACH,
            consults_prompt: false,
            explained_words: 0,
        }
    }

    /// Reads the next word, which may be part of a verbatim run that the prompt explains.
    pub fn read(
        &mut self,
        word: Word,
        recall: Recall,
        in_explained_run: bool,
        prompt: &Prompt,
    ) -> Option<Finding> {
        let advance = |since: &mut i32, happened| {
            *since = if happened { 0 } else { since.saturating_add(word.weight) };
        };
        advance(&mut self.since_news, recall.news != News::Nothing);
        // A number that begins a line and is followed by words only marks a list's item.
        let is_content =
            if word.gap == Gap::LineBreak { self.since_count == 0 } else { recall.counts };
        advance(&mut self.since_count_in_line, is_content);
        advance(&mut self.since_count, recall.counts);

        let excuse =
            if in_explained_run { Excuse::Explained } else { self.excuse(word, recall, prompt) };
        let is_explained = excuse == Excuse::Explained;
        self.explained_words = if is_explained { self.explained_words + 1 } else { 0 };

        let is_unbroken = self.since_news.min(self.since_count_in_line) >= UNBROKEN;
        let times = if is_unbroken && word.is_prose() { UNBROKEN_TIMES } else { 1 };
        self.suspicion.add(word, recall, 1, is_explained);
        self.certainty.add(word, recall, times, excuse != Excuse::None);

        let certain = self.certainty.reached(100).map(|onset| (Level::Certain, onset));
        let (level, onset) =
            certain.or(self.suspicion.reached(100).map(|onset| (Level::Suspect, onset)))?;
        let is_counting = self.since_count < COUNTING_REACH;
        let kind = if is_counting { LoopKind::Counting } else { LoopKind::Drift };
        Some(Finding { level, kind, onset, period: None })
    }

    fn excuse(&mut self, word: Word, recall: Recall, prompt: &Prompt) -> Excuse {
        let scores = [&self.suspicion, &self.certainty];
        self.consults_prompt |= scores.iter().any(|score| score.reached(CONSULT_PERCENT).is_some());
        let is_series = self.since_count_in_line < COUNTING_REACH;
        if !self.consults_prompt || recall.copies == 0 {
            return Excuse::None;
        }
        let (digest, copies) = (prompt.digest(), usize::from(recall.copies));
        let is_item = copies < digest.items();
        if copies < digest.copies_of_phrase(recall.phrase, word) || is_item && recall.counts {
            Excuse::Explained
        } else if is_item && is_series {
            Excuse::Plausible
        } else {
            // That includes "15 ideas" that differ only in their list numbers.
            Excuse::None
        }
    }

    /// Whether the text is in a passage that the prompt explains.
    pub fn is_explained(&self) -> bool {
        self.explained_words >= EXPLAINED_PASSAGE
    }

    pub fn hold_from(&self) -> Option<usize> {
        self.suspicion.reached(HOLD_PERCENT)
    }
}
