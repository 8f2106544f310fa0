//! Judges text that keeps reusing its own phrases, in any order and with any numbers.

use crate::alarm::{Finding, Level, LoopKind};
use crate::guard::Channel;
use crate::novelty::{Novelty, Occurrence};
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

/// Prose that brings nothing new for this many letters, list numbers aside, is as good as a
/// verbatim loop, and from then on counts several times towards certainty.
const UNBROKEN: i32 = 150;
const UNBROKEN_TIMES: i32 = 3;
/// The text is counting if a number has counted on within this many letters.
const COUNTING_REACH: i32 = 200;
/// So many explained words in a row are a passage that need not wait.
const EXPLAINED_PASSAGE: usize = 8;

pub struct PhraseReuse {
    suspicion: Score,
    certainty: Score,
    /// Letters since anything was new.
    since_novelty: i32,
    /// Letters since a number counted on, and since one did that was more than a list's number.
    since_count: i32,
    since_count_in_line: i32,
    consults_prompt: bool,
    explained_words: usize,
}

/// What the prompt says about a reused word.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Justification {
    None,
    /// "60 stub handlers" doesn't ask for 60 copies, but makes them too plausible to end.
    Plausible,
    Explained,
}

impl PhraseReuse {
    pub fn new(channel: Channel) -> Self {
        let (suspect, certain) = if channel == Channel::Reasoning { REASONING } else { ANSWER };
        Self {
            suspicion: Score::new(&SUSPICION, suspect),
            certainty: Score::new(&CERTAINTY, certain),
            since_novelty: 0,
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
        occurrence: Occurrence,
        in_explained_run: bool,
        prompt: &Prompt,
    ) -> Option<Finding> {
        let advance = |since: &mut i32, happened| {
            *since = if happened { 0 } else { since.saturating_add(word.weight) };
        };
        advance(&mut self.since_novelty, occurrence.novelty != Novelty::Nothing);
        // A number that begins a line and is followed by words only marks a list's item.
        let is_content =
            if word.gap == Gap::LineBreak { self.since_count == 0 } else { occurrence.counts };
        advance(&mut self.since_count_in_line, is_content);
        advance(&mut self.since_count, occurrence.counts);

        let justification = if in_explained_run {
            Justification::Explained
        } else {
            self.justification(word, occurrence, prompt)
        };
        let is_explained = justification == Justification::Explained;
        self.explained_words = if is_explained { self.explained_words + 1 } else { 0 };

        let is_unbroken = self.since_novelty.min(self.since_count_in_line) >= UNBROKEN;
        let times = if is_unbroken && word.is_prose() { UNBROKEN_TIMES } else { 1 };
        self.suspicion.add(word, occurrence, 1, is_explained);
        self.certainty.add(word, occurrence, times, justification != Justification::None);

        let certain = self.certainty.reached(100).map(|onset| (Level::Certain, onset));
        let (level, onset) =
            certain.or(self.suspicion.reached(100).map(|onset| (Level::Suspect, onset)))?;
        let is_counting = self.since_count < COUNTING_REACH;
        let kind = if is_counting { LoopKind::Counting } else { LoopKind::Drift };
        Some(Finding { level, kind, onset, period: None })
    }

    fn justification(
        &mut self,
        word: Word,
        occurrence: Occurrence,
        prompt: &Prompt,
    ) -> Justification {
        let scores = [&self.suspicion, &self.certainty];
        self.consults_prompt |= scores.iter().any(|score| score.reached(CONSULT_PERCENT).is_some());
        let is_series = self.since_count_in_line < COUNTING_REACH;
        if !self.consults_prompt || occurrence.copies == 0 {
            return Justification::None;
        }
        let (digest, copies) = (prompt.digest(), usize::from(occurrence.copies));
        let is_item = copies < digest.items();
        if copies < digest.copies_of_phrase(occurrence.phrase, word) || is_item && occurrence.counts
        {
            Justification::Explained
        } else if is_item && is_series {
            Justification::Plausible
        } else {
            // That includes "15 ideas" that differ only in their list numbers.
            Justification::None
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
