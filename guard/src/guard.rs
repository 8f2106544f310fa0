//! Feeds the detectors, and turns their findings into one alarm and one hold.

use crate::alarm::{Alarm, Finding, Level, LoopKind};
use crate::clause::Clause;
use crate::noise::Noise;
use crate::novelty::{Novelty, PhraseTable};
use crate::prompt::Prompt;
use crate::reuse::PhraseReuse;
use crate::stutter::Stutter;
use crate::symbol::Unescaper;
use crate::verbatim::Verbatim;
use crate::words::{Word, Words};

/// A suspicion outlasts its last finding by this many code points, to bridge a loop's variations.
const LINGER: usize = 64;
/// The same for stutter and soup, whose signs are scattered.
const LINGER_SCATTERED: usize = 400;

/// The part of an answer that a guard reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// What the user reads.
    Content,
    /// What the model thinks first. It may go over the same ground for longer.
    Reasoning,
    /// The JSON arguments of a tool call.
    ToolArguments,
}

/// Watches one channel of one answer. All positions are in code points.
pub struct Guard {
    prompt: Prompt,
    position: usize,
    /// Whether the answer has had anything but punctuation, whitespace and U+FFFD.
    opened: bool,
    unescaper: Unescaper,
    words: Words,
    phrases: PhraseTable,
    clause: Clause,
    verbatim: Verbatim,
    reuse: PhraseReuse,
    stutter: Stutter,
    noise: Noise,
    /// A suspicion stands at least up to this position.
    stands_until: usize,
    alarm: Option<Alarm>,
}

impl Guard {
    /// Starts at the beginning of an answer. Tables are allocated as the text comes.
    pub fn new(channel: Channel, prompt: Prompt) -> Self {
        Self {
            prompt,
            position: 0,
            opened: false,
            unescaper: Unescaper::default(),
            words: Words::default(),
            phrases: PhraseTable::default(),
            clause: Clause::default(),
            verbatim: Verbatim::default(),
            reuse: PhraseReuse::new(channel),
            stutter: Stutter::default(),
            noise: Noise::default(),
            stands_until: 0,
            alarm: None,
        }
    }

    /// Reads the next piece of the answer.
    pub fn push(&mut self, text: &str) {
        for char in text.chars() {
            self.read(char);
        }
    }

    /// Code points read so far.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Text from this position on has begun to repeat and should wait. With `None`, everything
    /// read may go out. The position may lie in text that has gone out already.
    pub fn hold_from(&self) -> Option<usize> {
        if !self.opened {
            return Some(0);
        }
        if let Some(alarm) = self.alarm {
            return Some(alarm.onset);
        }
        if self.verbatim.is_explained(self.position) {
            return None;
        }
        let mut from = self.noise.hold_from();
        if !self.reuse.is_explained() {
            from = earliest(from, self.clause.hold_from());
            from = earliest(from, self.verbatim.hold_from(self.position));
            from = earliest(from, self.reuse.hold_from());
            from = earliest(from, self.stutter.hold_from());
        }
        from
    }

    /// The alarm that stands now. Certainty stays. A suspicion stands until the repetition has
    /// clearly ended, and a later loop raises a new one.
    pub fn alarm(&self) -> Option<Alarm> {
        self.alarm
    }

    fn read(&mut self, char: char) {
        let at = self.position;
        self.position += 1;
        if self.alarm.is_some_and(|alarm| alarm.level == Level::Certain) {
            return;
        }
        let symbol = self.unescaper.read(char);
        self.opened |= symbol.says_something();

        let finding = self.verbatim.read(symbol, self.position, &self.prompt);
        self.raise(finding);
        self.clause.read(symbol, at, self.verbatim.periods());
        let finding = self.noise.read(symbol, at, &self.prompt);
        self.raise(finding.filter(|_| !self.verbatim.is_explained(self.position)));
        if let Some(word) = self.words.read(symbol, at) {
            self.read_word(word);
        }

        if self.alarm.is_some()
            && self.position > self.stands_until
            && self.reuse.hold_from().is_none()
        {
            self.alarm = None;
        }
    }

    fn read_word(&mut self, word: Word) {
        let occurrence = self.phrases.observe(word);
        let in_explained_run = self.verbatim.is_explained(self.position);
        let finding = self.reuse.read(word, occurrence, in_explained_run, &self.prompt);
        self.raise(finding);
        let stutter = self.stutter.read(word);
        self.raise(stutter.filter(|_| !in_explained_run && !self.reuse.is_explained()));
        let salad = self.noise.read_word(word, occurrence.novelty == Novelty::Word, &self.prompt);
        self.raise(salad);
    }

    fn raise(&mut self, finding: Option<Finding>) {
        let Some(Finding { level, mut kind, onset, mut period }) = finding else { return };
        let is_scattered =
            matches!(kind, LoopKind::Stutter | LoopKind::Garbage) && period.is_none();
        let linger = if is_scattered { LINGER_SCATTERED } else { LINGER };
        self.stands_until = self.stands_until.max(self.position + linger);
        if self.alarm.is_some_and(|alarm| alarm.level >= level) {
            return;
        }
        // The score of reused phrases can be the first to see a verbatim loop.
        if kind == LoopKind::Drift {
            period = self.verbatim.period(self.position);
            kind = period.map_or(kind, |_| LoopKind::Exact);
        }
        let onset = self.alarm.map_or(onset, |suspicion| suspicion.onset.min(onset));
        self.alarm = Some(Alarm { level, kind, at: self.position, onset, period });
    }
}

fn earliest(one: Option<usize>, other: Option<usize>) -> Option<usize> {
    one.into_iter().chain(other).min()
}
