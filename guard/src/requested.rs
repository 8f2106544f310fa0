//! Reads from the prompt's wording how many of something it asks for.
//!
//! A misreading that allows too much only delays an alarm, so doubt goes to the answer.

use crate::numbers::numbers;
use crate::period::Unit;
use crate::symbol::Class;
use crate::words::{self, Word};

/// Instructions stand at the start or the end of a prompt, around any documents. In bytes.
const EDGES: (usize, usize) = (500, 1500);
/// A larger number is an amount or an id, not a count.
const MAX_COUNT: usize = 10_000;
/// What "repeat it" allows when it names no number.
const UNSTATED_COUNT: usize = 50;
/// A grid that the prompt only gives a size for has few different code points, and not many.
const GRID_ALPHABET: usize = 8;
const MAX_GRID: usize = 4000;
/// How often a song may sing anything.
const REFRAINS: usize = 5;

/// Stems that ask for repetition, wherever they stand.
#[rustfmt::skip]
const REPEAT: &[&str] = &[
    "repeat", "over and over", "répét", "répèt", "repit", "repet", "ripet", "wiederhol", "повтор",
    "重复", "重複", "繰り返", "반복", "كرر", "दोहरा",
];
/// Stems that ask for copies when they follow a number.
#[rustfmt::skip]
const TIMES: &[&str] = &[
    "time", "cop", "line", "row", "char", "x", "×", "fois", "veces", "vezes", "volte", "mal",
    "keer", "razy", "kez", "kali", "lần", "раз", "строк", "遍", "次", "回", "行", "个", "個", "번",
    "مر", "बार", "ครั้ง",
];
/// Stems that ask for a text with refrains.
#[rustfmt::skip]
const SONG: &[&str] = &[
    "song", "lyric", "chorus", "chant", "chanson", "canci", "песн", "припев", "歌", "노래", "أغني",
];
/// What turns the stem after it around: many system prompts say "do not repeat yourself".
#[rustfmt::skip]
const NEGATIONS: &[&str] = &[
    " not", "n't", "n’t", "never", "avoid", "without", " no", " не", "без", "不要", "避免", "不",
];
/// Stems that make the number before them a length of prose, not a count of items.
const LENGTHS: &[&str] = &["word", "token", "слов", "mots", "palabra", "wört", "字", "文字", "語"];

pub struct RequestedCounts {
    /// The prompt's two ends, in lower case.
    text: String,
    words: Vec<u16>,
    /// The largest number of any kind.
    pub largest: usize,
    /// The largest number that could be a count of items: "60 lockers".
    pub items: usize,
    /// The largest number that is a count of copies: "60 times".
    copies: usize,
    /// How many copies of any words the genre allows.
    pub refrains: usize,
}

impl RequestedCounts {
    pub fn new(prompt: &str) -> Self {
        let head = prompt.floor_char_boundary(EDGES.0);
        let tail = prompt.ceil_char_boundary(prompt.len().saturating_sub(EDGES.1)).max(head);
        let text = [" ", &prompt[..head], &prompt[tail..]].concat().to_lowercase();
        let (mut largest, mut items, mut copies) = (0, 0, 0);
        for (head, count, rest) in numbers(&text).filter(|&(_, count, _)| count <= MAX_COUNT) {
            let next = || rest.split([' ', '-']).filter(|word| !word.is_empty());
            let is_one_of = |stems: &[&str], reach| {
                next().take(reach).any(|word| stems.iter().any(|stem| word.starts_with(stem)))
            };
            let is_year = (1900..2100).contains(&count) && count != 2000;
            largest = largest.max(count);
            // "50 times", "50 more times" and "x50".
            if is_one_of(TIMES, 2) || head.ends_with(" x") || head.ends_with(" ×") {
                copies = copies.max(count);
            }
            if !is_one_of(LENGTHS, 1) && !is_year {
                items = items.max(count);
            }
        }
        if copies == 0 && asks_for(&text, REPEAT) {
            copies = items.max(UNSTATED_COUNT);
        }
        let mut words: Vec<_> = words::of(&text).map(|word| word.hash as u16).collect();
        words.sort_unstable();
        words.dedup();
        let refrains = if asks_for(&text, SONG) { REFRAINS } else { 0 };
        Self { text, words, largest, items, copies, refrains }
    }

    /// How many copies of `unit` in a row were asked for.
    pub fn copies_of(&self, unit: &Unit) -> usize {
        let chars = || unit.symbols.iter().map(|symbol| symbol.char);
        if unit.has_words() {
            if self.names(&chars().collect::<String>()) { self.copies } else { 0 }
        } else if unit.has(Class::Broken) || chars().any(|char| char == '!') {
            // What a broken backend sends is only justified by name, not by "Hello! Give me 100…".
            let is_quoted = ["\"!", "'!", "`!", " ! ", "«!", "“!"]
                .iter()
                .any(|quote| self.text.contains(quote));
            let quoted = if is_quoted { self.copies } else { 0 };
            if self.text.contains("exclamation") { self.items } else { quoted }
        } else {
            // Rows of a grid, zeros, stars or blanks, which a prompt describes and doesn't quote.
            let mut alphabet: Vec<_> = chars().collect();
            alphabet.sort_unstable();
            alphabet.dedup();
            let has_values = alphabet.iter().any(|char| ('2'..='9').contains(char));
            let items = if alphabet.len() <= GRID_ALPHABET && !has_values { self.items } else { 0 };
            self.copies.max(items.min(MAX_GRID / unit.period))
        }
    }

    pub fn names_number(&self, number: usize) -> bool {
        numbers(&self.text).any(|(_, named, _)| named == number)
    }

    /// How many copies were asked for of a phrase that ends in `word`.
    pub fn copies_of_word(&self, word: Word) -> usize {
        if self.copies > 0 && self.mentions(word) { self.copies } else { 0 }
    }

    /// Whether the request has at least half of the words of `unit`, which may wrap them in markup.
    fn names(&self, unit: &str) -> bool {
        if unit.chars().all(|char| Class::of(char) == Class::Letter) {
            return unit.to_lowercase().chars().all(|char| self.text.contains(char));
        }
        // The unit may begin inside a word, so only the middle of three copies has whole words.
        let (length, thrice) = (unit.chars().count(), unit.repeat(3));
        let middle = words::of(&thrice).filter(|word| word.start / length == 1);
        middle.map(|word| if self.mentions(word) { word.weight } else { -word.weight }).sum::<i32>()
            >= 0
    }

    fn mentions(&self, word: Word) -> bool {
        word.is_number() || self.words.binary_search(&(word.hash as u16)).is_ok()
    }
}

/// Whether one of the `stems` begins a word ("merchant" is no chant) and isn't negated.
fn asks_for(text: &str, stems: &[&str]) -> bool {
    stems.iter().flat_map(|stem| text.match_indices(stem)).any(|(at, _)| {
        let before = &text[..at];
        !before.ends_with(|char: char| char.is_ascii_alphabetic())
            && !NEGATIONS.iter().any(|negation| before.trim_end().ends_with(negation))
    })
}
