//! Judges text that keeps reusing its own phrases, in any order and with any numbers.

use crate::alarm::{Finding, Level, LoopKind};
use crate::cusum::Cusum;
use crate::guard::Channel;
use crate::novelty::Occurrence;
use crate::prompt::Prompt;
use crate::score::Scorer;
use crate::variation::Variation;
use crate::words::Word;

// The scores for suspicion and for certainty, in hundredths of a letter.
const ANSWER: (i32, i32) = (14_000, 46_000);
const REASONING: (i32, i32) = (28_000, 70_000);
/// The percentage of the threshold of suspicion from which text waits.
const HOLD_PERCENT: i32 = 20;
/// The percentage of it from which the prompt is read. Most answers never get there.
const CONSULT_PERCENT: i32 = 50;
/// How far the score may rise past certainty, which bounds how much new text withdraws that.
const HEADROOM: i32 = 16_000;

/// The bytes of recycled phrases, with nothing new, that prove a loop.
const RECYCLED_PROOF: usize = 16 << 10;
/// The bytes of a series, in which only a count has changed, that prove a loop.
pub const COUNTING_PROOF: usize = 64 << 10;
/// A series looks endless only after so many bytes in which nothing but its count has changed.
const ONLY_COUNTS: usize = 400;

/// What a letter is worth at most in a word that the prompt explains.
const EXPLAINED_POINTS: i32 = -10;
/// So many explained words in a row are a passage that need not wait.
const EXPLAINED_PASSAGE: usize = 8;

pub struct PhraseReuse {
    suspect: i32,
    certain: i32,
    scorer: Scorer,
    cusum: Cusum,
    variation: Variation,
    consults_prompt: bool,
    explained_words: usize,
}

/// Where a word stands.
#[derive(Clone, Copy)]
pub struct Place {
    /// The bytes that have been read.
    pub bytes: usize,
    /// It is in a verbatim run that the prompt explains.
    pub in_explained_run: bool,
    /// The period of the verbatim run that it is in.
    pub period: Option<usize>,
}

impl PhraseReuse {
    pub fn new(channel: Channel) -> Self {
        let (suspect, certain) = if channel == Channel::Reasoning { REASONING } else { ANSWER };
        Self {
            suspect,
            certain,
            scorer: Scorer::default(),
            cusum: Cusum::default(),
            variation: Variation::default(),
            consults_prompt: false,
            explained_words: 0,
        }
    }

    pub fn read(
        &mut self,
        word: Word,
        occurrence: Occurrence,
        place: Place,
        prompt: &Prompt,
    ) -> Option<Finding> {
        self.consults_prompt |= self.has_reached(CONSULT_PERCENT);
        let is_explained =
            place.in_explained_run || self.consults_prompt && explains(prompt, word, occurrence);
        self.explained_words = if is_explained { self.explained_words + 1 } else { 0 };

        let points = self.scorer.points(word, occurrence);
        let points = if is_explained { points.min(EXPLAINED_POINTS) } else { points };
        self.cusum.add(points * word.weight, occurrence.start, self.certain + HEADROOM);
        if self.cusum.score == 0 {
            self.variation.restart(place.bytes);
            return None;
        }
        self.variation.read(word, occurrence, place.bytes, place.period.is_some());
        let finding = self.cusum.judge(LoopKind::Drift, self.suspect, self.certain);
        let Finding { level, onset, .. } = finding.filter(|_| points > 0)?;
        let (kind, stale) = (self.variation.kind(), self.variation.stale_bytes());
        // "60 stub handlers" doesn't ask for 60 copies, but gives their count an end.
        let is_finite = || usize::from(occurrence.copies) < prompt.digest().items();
        let level = match kind {
            _ if level == Level::Suspect => level,
            LoopKind::Counting if stale < ONLY_COUNTS || is_finite() => Level::Suspect,
            _ if stale >= if kind.is_series() { COUNTING_PROOF } else { RECYCLED_PROOF } => {
                Level::Proven
            }
            _ => level,
        };
        let series_end = self.variation.end_of_series().filter(|_| !kind.is_series());
        let onset = onset.max(series_end.unwrap_or(0));
        // This score can be the first to see a verbatim loop.
        let period = place.period.filter(|_| kind == LoopKind::Drift);
        let kind = period.map_or(kind, |_| LoopKind::Exact);
        Some(Finding { period, ..Finding::new(level, kind, onset) })
    }

    /// Whether the text is in a passage that the prompt explains.
    pub fn is_explained(&self) -> bool {
        self.explained_words >= EXPLAINED_PASSAGE
    }

    pub fn nears_prompt(&self) -> bool {
        self.has_reached(CONSULT_PERCENT * 4 / 5)
    }

    pub fn hold_from(&self) -> Option<usize> {
        self.has_reached(HOLD_PERCENT).then_some(self.cusum.onset)
    }

    fn has_reached(&self, percent: i32) -> bool {
        self.cusum.score * 100 >= self.suspect * percent
    }
}

/// Whether the prompt asks for or contains so many copies of the phrase, or so many numbers.
fn explains(prompt: &Prompt, word: Word, occurrence: Occurrence) -> bool {
    let (digest, copies) = (prompt.digest(), usize::from(occurrence.copies));
    copies > 0
        && (copies < digest.copies_of_phrase(occurrence.phrase, word)
            || occurrence.counts && copies < digest.items())
}
