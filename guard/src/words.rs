//! Cuts text into words, and words into overlapping phrases.

use crate::symbol::{Class, Symbol, mix};

/// An ideograph says about as much as this many letters.
pub const IDEOGRAPH_WEIGHT: i32 = 3;
const NUMBER_WEIGHT: i32 = 2;
const NUMBER_HASH: u64 = 0x6a09_e667_f3bc_c908;
/// Scripts without spaces are cut where their content says so, into pieces of about this length
/// and more, so that the cuts fall in the same places in every copy.
pub const LONG_WORD: i32 = 12;
const MAX_WORD: i32 = 64;
/// How many letters make a phrase: about four words, more than is shared by chance.
const PHRASE_WEIGHT: i32 = 16;
const MAX_PHRASE_WORDS: usize = 16;

/// A run of letters, a run of digits, or one ideograph.
#[derive(Clone, Copy, Default)]
pub struct Word {
    /// Blind to case, and the same for all numbers.
    pub hash: u64,
    /// How much it says, in letters.
    pub weight: i32,
    pub start: usize,
    pub shape: Shape,
    pub gap: Gap,
    pub is_capitalized: bool,
    /// What stands before it is not how sentences are punctuated: brackets, operators, indentation.
    pub follows_syntax: bool,
}

impl Word {
    pub fn is_number(self) -> bool {
        matches!(self.shape, Shape::Number(_))
    }

    /// Whether it follows the word before as words do in a sentence.
    pub fn is_prose(self) -> bool {
        self.gap <= Gap::Space
    }

    fn make_number(&mut self, value: u32) {
        (self.shape, self.hash, self.weight) = (Shape::Number(value), NUMBER_HASH, NUMBER_WEIGHT);
    }
}

/// The most that stands between a word and the one before.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    #[default]
    None,
    Space,
    /// Or several spaces, which align columns.
    Punctuation,
    LineBreak,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Shape {
    #[default]
    Letters,
    Ideograph,
    Number(u32),
}

#[derive(Default)]
pub struct Words {
    open: Word,
    gap: Gap,
    /// The gap's last code point, and whether it has had syntax.
    last: char,
    has_syntax: bool,
    /// Whether the open word is long enough to be cut.
    ripe: bool,
    /// The open word's value as a spreadsheet's column, while it is one or two capitals.
    label: Option<u32>,
}

impl Words {
    /// Reads the symbol at `position`, and returns the word that ended just before it.
    #[inline(always)]
    pub fn read(&mut self, symbol: Symbol, position: usize) -> Option<Word> {
        let continues = match (symbol.class, self.open.shape) {
            (Class::Escape, _) => return None,
            (Class::Letter, Shape::Letters) | (Class::Digit, Shape::Number(_)) => !self.ripe,
            _ => false,
        };
        let ended = (!continues && self.open.weight > 0).then(|| self.close(symbol));
        if !symbol.class.is_alphanumeric() {
            self.gap = self.gap.max(match symbol.char {
                '\n' => Gap::LineBreak,
                ' ' | '\u{a0}' if self.gap == Gap::None => Gap::Space,
                _ => Gap::Punctuation,
            });
            let last = std::mem::replace(&mut self.last, symbol.char);
            self.has_syntax |= match symbol.char {
                ' ' => last == ' ',
                '\n' | '.' | ',' | ':' | '!' | '?' | '\'' | '-' | '*' => false,
                char => char.is_ascii(),
            };
            return ended;
        }
        let word = &mut self.open;
        if word.weight == 0 {
            (word.start, word.gap) = (position, std::mem::take(&mut self.gap));
            if word.gap == Gap::None && symbol.char.is_ascii_alphabetic() {
                word.gap = Gap::Punctuation; // A piece of an identifier or of encoded data.
            }
            let is_glued = symbol.char.is_ascii() && matches!(self.last, '\0' | '.' | ':' | ',');
            word.follows_syntax = std::mem::take(&mut self.has_syntax) || is_glued;
            self.last = '\0';
            word.is_capitalized = symbol.char.is_uppercase();
            (self.ripe, self.label) = (false, Some(0));
        }
        match symbol.class {
            Class::Digit => {
                let before = if let Shape::Number(value) = word.shape { value } else { 0 };
                word.make_number(before.wrapping_mul(10).wrapping_add(digit_value(symbol.char)));
            }
            Class::Ideograph => {
                (word.shape, word.weight) = (Shape::Ideograph, IDEOGRAPH_WEIGHT);
                word.hash = symbol.caseless_hash();
            }
            _ => {
                let hash = symbol.caseless_hash();
                word.hash = word.hash.wrapping_mul(31).wrapping_add(hash);
                word.weight += 1;
                let is_label = word.weight <= 2 && symbol.char.is_ascii_uppercase();
                let label = self.label.filter(|_| is_label);
                self.label = label.map(|value| value * 26 + u32::from(symbol.char) % 32);
                self.ripe =
                    word.weight >= LONG_WORD && hash.is_multiple_of(4) || word.weight >= MAX_WORD;
            }
        }
        ended
    }

    /// Letters count too: "Option C:", "D)" and the cell "E7" are read as numbers.
    fn close(&mut self, next: Symbol) -> Word {
        let mut word = std::mem::take(&mut self.open);
        let is_marked = next.class == Class::Digit || matches!(next.char, ':' | ')' | '.');
        if let Some(value @ 1..) = self.label.filter(|_| is_marked) {
            word.make_number(value);
        }
        word
    }
}

/// Unicode's decimal digits run from 0 to 9, starting at …0 or, in Indic scripts, at …6.
fn digit_value(digit: char) -> u32 {
    let zero = if ('\u{966}'..='\u{def}').contains(&digit) { 6 } else { 0 };
    u32::from(digit).wrapping_sub(zero) & 0xf
}

/// The words of a whole text.
pub fn of(text: &str) -> impl Iterator<Item = Word> {
    let mut words = Words::default();
    let symbols = text.chars().chain([' ']).map(Symbol::of).enumerate();
    symbols.filter_map(move |(position, symbol)| words.read(symbol, position))
}

/// The fewest latest words that weigh [`PHRASE_WEIGHT`].
#[derive(Default)]
pub struct Phrase {
    words: [Word; MAX_PHRASE_WORDS],
    first: usize,
    end: usize,
    weight: i32,
    hash: u64,
}

impl Phrase {
    pub fn advance(&mut self, word: Word) {
        self.hash = self.hash.rotate_left(3) ^ word.hash;
        self.weight += word.weight;
        while self.first < self.end {
            let (oldest, age) = (self.words[self.first % MAX_PHRASE_WORDS], self.end - self.first);
            if self.weight - oldest.weight < PHRASE_WEIGHT && age < MAX_PHRASE_WORDS {
                break;
            }
            self.hash ^= oldest.hash.rotate_left(3 * age as u32);
            self.weight -= oldest.weight;
            self.first += 1;
        }
        self.words[self.end % MAX_PHRASE_WORDS] = word;
        self.end += 1;
    }

    pub fn hash(&self) -> u64 {
        mix(self.hash)
    }

    pub fn start(&self) -> usize {
        self.words[self.first % MAX_PHRASE_WORDS].start
    }
}
