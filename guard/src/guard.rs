//! Feeds the detectors, and turns their findings into one alarm and one hold.

use crate::alarm::{Alarm, Finding, Level};
use crate::clause::Clause;
use crate::noise::Noise;
use crate::novelty::{Novelty, PhraseTable};
use crate::prompt::Prompt;
use crate::reuse::{PhraseReuse, Place};
use crate::standing::Standing;
use crate::stutter::Stutter;
use crate::symbol::{Class, Symbol, Unescaper};
use crate::verbatim::Verbatim;
use crate::words::{Word, Words};

/// Text that is only suspect lags by at most this many code points.
pub const MAX_LAG: usize = 1000;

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

impl Channel {
    /// What incidents and `scan` call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Content => "content",
            Self::Reasoning => "reasoning",
            Self::ToolArguments => "tool_arguments",
        }
    }
}

/// Watches one channel of one answer. All positions are in code points.
pub struct Guard {
    prompt: Prompt,
    position: usize,
    /// The same in UTF-8, which proofs are measured in.
    bytes: usize,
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
    standing: Standing,
    worst: Option<Alarm>,
    /// Whether the series that is under way has been let go.
    series_flows: bool,
}

impl Guard {
    /// Starts at the beginning of an answer. Its larger tables grow as the text comes.
    pub fn new(channel: Channel, prompt: Prompt) -> Self {
        Self {
            prompt,
            position: 0,
            bytes: 0,
            opened: false,
            unescaper: Unescaper::default(),
            words: Words::default(),
            phrases: PhraseTable::default(),
            clause: Clause::default(),
            verbatim: Verbatim::default(),
            reuse: PhraseReuse::new(channel),
            stutter: Stutter::default(),
            noise: Noise::default(),
            standing: Standing::default(),
            worst: None,
            series_flows: false,
        }
    }

    /// Reads the next piece of the answer.
    pub fn push(&mut self, text: &str) {
        for char in text.chars() {
            // Most code points are small letters, and a copy of `read` for them has few branches.
            if char.is_ascii_lowercase() && matches!(self.unescaper, Unescaper::Plain) {
                self.read(Symbol { char, class: Class::Letter }, 1);
            } else {
                let symbol = self.unescaper.read(char);
                self.read(symbol, char.len_utf8());
            }
        }
    }

    /// Code points read so far.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Text from this position on has begun to repeat and should wait. With `None`, everything
    /// read may go out. The position may lie in text that has gone out already.
    ///
    /// What looks endless waits for its proof, unless it is a series. The rest lags by [`MAX_LAG`]
    /// at most.
    pub fn hold_from(&self) -> Option<usize> {
        let lagging = self.repeats_from()?.max(self.position.saturating_sub(MAX_LAG));
        let endless = self.standing.at(Level::Certain).filter(|alarm| !alarm.kind.is_series());
        Some(endless.map_or(lagging, |alarm| alarm.onset.min(lagging)))
    }

    /// Whether it may soon need the prompt, which [`Prompt::read`] can read on another thread.
    pub fn nears_prompt(&self) -> bool {
        self.reuse.nears_prompt()
            || self.verbatim.nears_prompt(self.position)
            || self.noise.nears_prompt()
    }

    /// Stops holding the series that is under way, for when no other backend is going to replace it.
    pub fn let_series_flow(&mut self) {
        self.series_flows = self.alarm().is_some();
    }

    /// The alarm that stands now. It falls again when new text follows.
    pub fn alarm(&self) -> Option<Alarm> {
        self.standing.highest()
    }

    /// The gravest alarm so far, whether or not it still stands.
    pub fn worst(&self) -> Option<Alarm> {
        self.worst
    }

    /// Whether it repeats now, or has looked endless anywhere.
    pub fn has_looped(&self) -> bool {
        self.alarm().is_some() || self.worst.is_some_and(|alarm| alarm.level >= Level::Certain)
    }

    /// Says that the token limit has cut the text here. That proves a loop that looked endless, and
    /// a long run of the same words, but not a series, which is of use as far as it got.
    pub fn reach_limit(&mut self) {
        let Some(alarm) = self.standing.at(Level::Certain) else {
            return self.raise(self.verbatim.at_limit(self.position));
        };
        let Alarm { kind, onset, period, is_senseless, .. } = alarm;
        if !kind.is_series() {
            self.raise(Some(Finding { level: Level::Proven, kind, onset, period, is_senseless }));
        }
    }

    fn repeats_from(&self) -> Option<usize> {
        if !self.opened {
            return Some(0);
        }
        if let Some(suspicion) = self.standing.at(Level::Suspect) {
            let flows = self.series_flows && self.alarm().is_some_and(|it| it.kind.is_series());
            let own = earliest(self.noise.hold_from(), self.verbatim.hold_from(self.position));
            return if flows { own } else { Some(suspicion.onset) };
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

    #[inline(always)]
    fn read(&mut self, symbol: Symbol, bytes: usize) {
        let at = self.position;
        self.position += 1;
        self.bytes += bytes;
        self.opened |= symbol.says_something();

        let finding = self.verbatim.read(symbol, self.position, &self.prompt);
        self.raise(finding);
        self.clause.read(symbol, at, self.verbatim.periods());
        let finding = self.noise.read(symbol, at, &self.prompt);
        self.raise(finding.filter(|_| !self.verbatim.is_explained(self.position)));
        if let Some(word) = self.words.read(symbol, at) {
            self.read_word(word);
        }

        if self.standing.at(Level::Suspect).is_some() {
            self.standing.lapse(self.position, self.reuse.hold_from().is_some());
            self.series_flows &= self.alarm().is_some();
        }
    }

    #[inline(never)]
    fn read_word(&mut self, word: Word) {
        let occurrence = self.phrases.observe(word);
        let in_explained_run = self.verbatim.is_explained(self.position);
        let place = Place {
            bytes: self.bytes,
            in_explained_run,
            period: self.verbatim.period(self.position),
        };
        let finding = self.reuse.read(word, occurrence, place, &self.prompt);
        self.raise(finding);
        let stutter = self.stutter.read(word);
        self.raise(stutter.filter(|_| !in_explained_run && !self.reuse.is_explained()));
        let salad = self.noise.read_word(word, occurrence.novelty == Novelty::Word, &self.prompt);
        self.raise(salad);
    }

    #[inline(always)]
    fn raise(&mut self, finding: Option<Finding>) {
        if let Some(finding) = finding {
            self.raise_to(finding);
        }
    }

    #[cold]
    fn raise_to(&mut self, finding: Finding) {
        self.standing.raise(finding, self.position);
        let gravity = |alarm: Option<Alarm>| {
            alarm.map(|it| (it.is_senseless && it.level >= Level::Certain, it.level))
        };
        if gravity(self.alarm()) > gravity(self.worst) {
            self.worst = self.alarm();
        }
    }
}

fn earliest(one: Option<usize>, other: Option<usize>) -> Option<usize> {
    one.into_iter().chain(other).min()
}
