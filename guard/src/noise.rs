//! Judges text that has no period and no meaning: floods of whitespace, token soup, word salad.

use crate::alarm::{Finding, LoopKind};
use crate::cusum::Cusum;
use crate::prompt::Prompt;
use crate::symbol::{Class, Symbol};
use crate::words::{Gap, LONG_WORD, Shape, Word};

/// For signs that a healthy answer could show without end.
const NEVER: i32 = i32::MAX;

// Whitespace in a row, where a line break counts as several spaces.
const LINE_BREAK: i32 = 5;
const BLANK_HOLD: i32 = 40;
const BLANK_SUSPECT: i32 = 300;
const BLANK_CERTAIN: i32 = 1200;

// What a broken code point or a clash of scripts adds. Every other code point takes 1 away.
const ODDITY: i32 = 60;
const SOUP_SUSPECT: i32 = 500;
const SOUP_CERTAIN: i32 = 3000;

/// A sign waits from its second copy on. `!`, which is what NaN logits give, and U+FFFD wait from
/// the first: that delays a healthy answer by one token, and leaves no trace of a flood.
const FLOOD_HOLD: i32 = 2;

/// Commas and the like with no letter or digit between them.
const MARKS_SUSPECT: i32 = 100;

// Sentences keep coming back to a few common words, and have punctuation. A new word after a
// space adds 1, and these take away.
const KNOWN_WORD: i32 = 3;
const PUNCTUATION: i32 = 1;
const SALAD_SUSPECT: i32 = 100;
const SALAD_CERTAIN: i32 = 300;

#[derive(Default)]
pub struct Noise {
    blank: Cusum,
    soup: Cusum,
    marks: Cusum,
    salad: Cusum,
    /// The last code point, and the run of it.
    last: char,
    flood: Cusum,
    /// The script of the last code point, if it was a letter.
    script: Option<Script>,
    last_clash: Option<(Script, Script)>,
}

impl Noise {
    /// Reads the symbol at `position`.
    #[inline(always)]
    pub fn read(&mut self, symbol: Symbol, position: usize, prompt: &Prompt) -> Option<Finding> {
        let script = Script::of(symbol);
        if script.is_some() && script == self.script {
            // Most code points are inside a word, where nothing here can be new.
            self.soup.add(-1, position, SOUP_CERTAIN);
            return None;
        }
        let (blank, mark) = match (symbol.class, symbol.char) {
            (Class::Escape, _) => return None,
            (Class::Space, '\n') => (LINE_BREAK, 0),
            (Class::Space, _) => (1, 0),
            (class, _) if class.is_alphanumeric() => (-BLANK_CERTAIN, -MARKS_SUSPECT),
            (_, ',' | ';' | '!' | '?' | '，' | '。' | '、') => (-BLANK_CERTAIN, 1),
            _ => (-BLANK_CERTAIN, 0),
        };
        self.blank.add(blank, position, BLANK_CERTAIN);
        self.marks.add(mark, position, MARKS_SUSPECT);

        if std::mem::replace(&mut self.last, symbol.char) != symbol.char {
            self.flood.score = 0;
        }
        let flood = match (symbol.class, symbol.char) {
            (Class::Broken, _) | (_, '!') => FLOOD_HOLD,
            (Class::Sign, _) => 1,
            _ => 0,
        };
        self.flood.add(flood, position, FLOOD_HOLD);

        let is_odd = self.clashes(script)
            || symbol.class == Class::Broken
                && (self.soup.score < SOUP_SUSPECT / 2 || !prompt.digest().is_damaged());
        self.soup.add(if is_odd { ODDITY } else { -1 }, position, SOUP_CERTAIN);

        if is_odd {
            return self.soup.judge(LoopKind::Garbage, SOUP_SUSPECT, SOUP_CERTAIN);
        }
        let blank = self.blank.judge(LoopKind::Whitespace, BLANK_SUSPECT, BLANK_CERTAIN);
        blank.or(self.marks.judge(LoopKind::Garbage, MARKS_SUSPECT, NEVER))
    }

    /// Reads a word, which the answer may not have used before.
    pub fn read_word(&mut self, word: Word, is_new: bool, prompt: &Prompt) -> Option<Finding> {
        let amount = match word.shape {
            Shape::Letters if !is_new => -KNOWN_WORD,
            Shape::Letters if word.gap == Gap::Space && word.weight < LONG_WORD => 1,
            _ => -PUNCTUATION,
        };
        self.salad.add(amount, word.start, SALAD_CERTAIN);
        let may_be_asked = self.salad.score == SALAD_CERTAIN && prompt.digest().asks_for_many();
        let certain = if may_be_asked { NEVER } else { SALAD_CERTAIN };
        self.salad.judge(LoopKind::Garbage, SALAD_SUSPECT, certain).filter(|_| is_new)
    }

    pub fn nears_prompt(&self) -> bool {
        self.soup.score >= 2 * ODDITY || self.salad.score >= SALAD_CERTAIN * 9 / 10
    }

    pub fn hold_from(&self) -> Option<usize> {
        let held = [
            (self.blank, BLANK_HOLD),
            (self.flood, FLOOD_HOLD),
            (self.soup, 2 * ODDITY),
            (self.marks, MARKS_SUSPECT / 8),
            (self.salad, SALAD_SUSPECT / 3),
        ];
        let held = held.into_iter().filter(|(cusum, level)| cusum.score >= *level);
        held.map(|(cusum, _)| cusum.onset).min()
    }

    /// Whether letters of two scripts touch with no reason. Latin names touch every script, and a
    /// language lesson mixes the same two again and again.
    fn clashes(&mut self, script: Option<Script>) -> bool {
        let Some((left, right)) = std::mem::replace(&mut self.script, script).zip(script) else {
            return false;
        };
        let pair = (left.min(right), left.max(right));
        left != right && pair.0 != Script::Latin && self.last_clash.replace(pair) != Some(pair)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Script {
    /// With Greek, which formulas mix into it.
    Latin,
    Cyrillic,
    /// Han, kana and Hangul.
    EastAsian,
    /// Another script, by its block of 128 code points.
    Other(u32),
}

impl Script {
    fn of(symbol: Symbol) -> Option<Self> {
        match (symbol.class, u32::from(symbol.char)) {
            (Class::Ideograph, _) => Some(Self::EastAsian),
            (Class::Letter, ..0x400) => Some(Self::Latin),
            (Class::Letter, ..0x530) => Some(Self::Cyrillic),
            (Class::Letter, code @ ..0x1100) => Some(Self::Other(code >> 7)),
            _ => None,
        }
    }
}
