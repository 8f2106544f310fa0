//! Tells random tokens from text, with no model.
//!
//! A sampler that has gone wrong draws from the whole vocabulary. So no word comes twice, the short
//! words that hold sentences together are missing, and pieces of words are glued to each other and to
//! stray brackets. A list of names has some of that, but its items are all of one form.

use crate::cusum::Cusum;
use crate::prompt::Prompt;
use crate::symbol::mix;

/// The score at which text waits, and at which it is gibberish.
const DOUBT: i32 = 25;
const THRESHOLD: i32 = 100;

/// So many U+FFFD, each within so many bytes of the last and none right after it, are damage.
const DAMAGE: (usize, usize) = (3, 200);

/// Watches one text. Positions are in bytes.
pub struct Gibberish {
    position: usize,
    piece: Piece,
    last: Piece,
    /// A byte of the hash of each recent word.
    words: [u8; 512],
    cusum: Cusum,
    /// Where the score last rose to doubt.
    doubted_at: usize,
    /// Where the U+FFFD began, where the last one ended, and how many there were.
    damage: (usize, usize, usize),
    random: Option<GibberishFinding>,
    damaged: Option<GibberishFinding>,
}

/// Where gibberish begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GibberishFinding {
    /// In bytes.
    pub onset: usize,
    /// Up to here it could not be told from text.
    pub doubted_at: usize,
    /// It is scattered U+FFFD, and not random tokens.
    pub is_damage: bool,
}

/// What stands between two runs of whitespace.
#[derive(Clone, Copy, Default)]
struct Piece {
    start: usize,
    length: usize,
    last: char,
    /// Only one space comes before it.
    is_spaced: bool,
    /// Of the word that is being read.
    hash: u64,
    letters: usize,
    new_words: i32,
    known_words: i32,
    /// How often letters follow another case, another script or punctuation.
    joints: i32,
    is_capitalized: bool,
    mixes_scripts: bool,
    has_digit: bool,
    depth: i32,
    has_stray_bracket: bool,
}

impl Default for Gibberish {
    fn default() -> Self {
        let (position, piece, last, cusum, doubted_at, damage) = Default::default();
        let (words, random, damaged) = ([0; 512], None, None);
        Self { position, piece, last, words, cusum, doubted_at, damage, random, damaged }
    }
}

impl Gibberish {
    /// Reads the next part of the text.
    pub fn push(&mut self, text: &str) {
        for char in text.chars() {
            if self.random.is_some() {
                return;
            }
            if char.is_ascii_lowercase() && self.piece.last.is_ascii_alphabetic() {
                self.piece.add_letter(char);
                self.piece.add(char);
            } else {
                self.read(char);
            }
            self.position += char.len_utf8();
        }
    }

    /// It stays once it is made. An answer may quote the U+FFFD of its `prompt`.
    pub fn finding(&self, prompt: &Prompt) -> Option<GibberishFinding> {
        self.random.or_else(|| self.damaged.filter(|_| !prompt.has_undecoded()))
    }

    /// Text from here on may turn out to be gibberish.
    pub fn doubts_from(&self) -> Option<usize> {
        let (onset, end, count) = self.damage;
        let damaged = (count > 0 && self.position < end + DAMAGE.1).then_some(onset);
        damaged.into_iter().chain((self.cusum.score >= DOUBT).then_some(self.cusum.onset)).min()
    }

    fn read(&mut self, char: char) {
        let (last, is_letter) = (self.piece.last, char.is_alphabetic());
        let is_joint = is_letter
            && self.piece.length > 0
            && (!last.is_alphabetic()
                || (last.is_lowercase() && char.is_uppercase())
                || script(last) != script(char));
        if !is_letter || is_joint {
            self.end_word();
        }
        if char.is_whitespace() {
            let is_spaced = self.piece.length > 0 && char == ' ';
            if self.piece.length > 0 {
                self.end_piece();
            }
            self.piece = Piece { start: self.position, is_spaced, ..Piece::default() };
            return;
        }
        let piece = &mut self.piece;
        piece.joints += i32::from(is_joint && piece.new_words + piece.known_words > 0);
        piece.is_capitalized |= piece.length == 0 && char.is_uppercase();
        piece.mixes_scripts |= is_joint && last.is_alphabetic() && script(last) != script(char);
        match char {
            _ if is_letter => piece.add_letter(char),
            '0'..='9' => piece.has_digit = true,
            '(' | '[' | '{' => piece.depth += 1,
            ')' | ']' | '}' => {
                piece.has_stray_bracket |= piece.depth == 0 && !last.is_alphanumeric();
                piece.depth = (piece.depth - 1).max(0);
            }
            char::REPLACEMENT_CHARACTER if last != char => self.note_damage(),
            _ => {}
        }
        self.piece.add(char);
    }

    fn end_word(&mut self) {
        let (hash, letters) = (mix(self.piece.hash), std::mem::take(&mut self.piece.letters));
        self.piece.hash = 0;
        if letters == 0 {
            return;
        }
        let tag = (hash >> 56) as u8 | 1;
        let is_known = std::mem::replace(&mut self.words[hash as usize % 512], tag) == tag;
        self.piece.known_words += i32::from(is_known);
        self.piece.new_words += i32::from(!is_known && letters > 2);
    }

    fn end_piece(&mut self) {
        let (piece, last) = (self.piece, std::mem::replace(&mut self.last, self.piece));
        if self.cusum.score < DOUBT {
            self.doubted_at = self.position;
        }
        self.cusum.add(piece.points(&last), piece.start, THRESHOLD);
        if self.cusum.score >= THRESHOLD {
            let (onset, doubted_at) = (self.cusum.onset, self.doubted_at);
            self.random = Some(GibberishFinding { onset, doubted_at, is_damage: false });
        }
    }

    fn note_damage(&mut self) {
        let (onset, end, count) = self.damage;
        let is_near = count > 0 && self.position < end + DAMAGE.1;
        let (onset, count) = if is_near { (onset, count + 1) } else { (self.position, 1) };
        self.damage = (onset, self.position, count);
        if count >= DAMAGE.0 {
            self.damaged.get_or_insert(GibberishFinding {
                onset,
                doubted_at: onset,
                is_damage: true,
            });
        }
    }
}

impl Piece {
    fn add(&mut self, char: char) {
        (self.length, self.last) = (self.length + 1, char);
    }

    fn add_letter(&mut self, letter: char) {
        self.hash = self.hash.wrapping_mul(31).wrapping_add(u64::from(letter) | 0x20);
        self.letters += if letter < '\u{3000}' { 1 } else { 2 };
    }

    fn points(&self, last: &Self) -> i32 {
        let is_new = self.known_words == 0 && self.new_words > 0;
        let follows_on = is_new && self.is_spaced;
        let signs = [
            (self.known_words > 0, -10),
            (self.new_words == 0, -1),
            (self.has_digit, -17),
            (matches!(self.last, ',' | '.' | ':' | ';' | '，' | '。'), -6),
            (!self.is_spaced, -2),
            (self.length <= 3 && self.last.is_alphabetic(), -2),
            (follows_on, 1),
            (follows_on && self.is_capitalized != last.is_capitalized, 3),
            (follows_on && self.joints > 0, 7),
            (is_new && self.new_words > 2, 6),
            (self.has_stray_bracket && self.new_words > 0, 7),
            (is_new && self.mixes_scripts, 17),
        ];
        signs.iter().map(|&(applies, points)| i32::from(applies) * points).sum()
    }
}

/// Latin, or another block of scripts. Japanese mixes three, which count as one.
fn script(letter: char) -> u32 {
    match u32::from(letter) {
        ..0x370 | 0x1e00..0x1f00 => 0,
        0x3000.. => 1,
        code => code >> 8,
    }
}
