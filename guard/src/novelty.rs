//! Remembers the answer's words and phrases, and tells how novel each next word is.
//!
//! The tables hold hashes, and a new entry takes an old one's slot. That bounds their size and
//! makes them forget: a phrase lasts for about 4,000 words unless it comes again.

use std::mem::replace;

use crate::symbol::mix;
use crate::words::{Phrase, Shape, Word};

const MIN_PHRASES: usize = 256;
const MAX_PHRASES: usize = 4096;
/// Numbers that keep rising by no more than this are counting, even if the step varies.
const MAX_UNEVEN_STEP: u16 = 20;

/// So many words make a phrase as old as one new word does.
const WORDS_PER_NEWS: usize = 64;

/// What a word adds to the answer, from most to least.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Novelty {
    /// The answer has not used this word.
    Word,
    /// It has not used it after the word before.
    Pair,
    /// It has not used the phrase that the word ends.
    Phrase,
    /// The phrase is known, but its number neither stayed the same nor counted on.
    Datum,
    /// The phrase is known, but last time the text went on otherwise from here.
    Choice,
    /// The text goes on just as last time, or counts on.
    Nothing,
}

/// What the table knows about one word.
#[derive(Clone, Copy)]
pub struct Occurrence {
    pub novelty: Novelty,
    /// The hash of the phrase that the word ends.
    pub phrase: u64,
    /// Where that phrase begins.
    pub start: usize,
    /// How often it has come before, numbers aside.
    pub copies: u16,
    /// How many new words and pairs the answer has brought since it last came.
    pub news_since: u8,
    /// Whether the word is a number that counts on.
    pub counts: bool,
}

#[derive(Default)]
pub struct PhraseTable {
    phrases: Vec<Slot>,
    /// A byte of the hash of each word and each pair of words.
    vocabulary: Vec<u8>,
    /// For each passage of 16 words, a byte of its hash and a byte of what followed it.
    passages: Vec<(u8, u8)>,
    words: usize,
    /// How many words and pairs were new. It wraps, so now and then an old phrase seems recent.
    news: u8,
    phrase: Phrase,
    passage: u64,
    last_word: u64,
    /// Newest first.
    numbers: [u32; 8],
}

#[derive(Clone, Copy, Default)]
struct Slot {
    tag: u16,
    copies: u16,
    /// What followed the phrase last time: a word's hash or a number's value.
    next: u16,
    /// How that differed from the time before, as in a processor's stride predictor.
    step: u8,
    /// The table's `news` when it last came.
    news: u8,
}

impl PhraseTable {
    /// Notes the next word.
    pub fn observe(&mut self, word: Word) -> Occurrence {
        self.grow();
        let last_word = replace(&mut self.last_word, word.hash);
        let knows_word = self.add_to_vocabulary(word.hash);
        let knows_pair = self.add_to_vocabulary(word.hash ^ last_word.rotate_left(7));
        let (is_same, counts) = self.compare_with_last_time(word);

        self.phrase.advance(word);
        let phrase = self.phrase.hash();
        let (slot, tag) = (entry(&mut self.phrases, phrase), (phrase >> 48) as u16);
        if slot.tag != tag {
            *slot = Slot { tag, ..Slot::default() };
        }
        let copies = slot.copies;
        slot.copies = copies.saturating_add(1);
        let is_news = copies == 0 && !(knows_word && knows_pair);
        let ages = self.words.is_multiple_of(WORDS_PER_NEWS);
        self.news = self.news.wrapping_add(u8::from(is_news) + u8::from(ages));
        let news_since = self.news.wrapping_sub(replace(&mut slot.news, self.news));

        let novelty = match copies {
            0 if !knows_word => Novelty::Word,
            0 if !knows_pair => Novelty::Pair,
            0 => Novelty::Phrase,
            _ if is_same || counts => Novelty::Nothing,
            _ if word.is_number() => Novelty::Datum,
            _ => Novelty::Choice,
        };
        Occurrence {
            novelty,
            phrase,
            start: self.phrase.start(),
            copies,
            news_since,
            counts: counts && copies > 0,
        }
    }

    /// Whether `word` is what followed here last time, and whether it counts on from that.
    ///
    /// A passage decides if it is known: a loop through several variants of one phrase takes them
    /// in the same order every time, and a list of results doesn't.
    fn compare_with_last_time(&mut self, word: Word) -> (bool, bool) {
        let (value, follows) = match word.shape {
            Shape::Number(value) => (value as u16, self.follows_recent_number(value)),
            _ => (word.hash as u16, false),
        };
        let slot = entry(&mut self.phrases, self.phrase.hash());
        let step = value.wrapping_sub(replace(&mut slot.next, value));
        let last_step = replace(&mut slot.step, step as u8);
        let rises = |step| (1..=MAX_UNEVEN_STEP).contains(&step);
        let is_steady = step as u8 == last_step || rises(step) && rises(last_step.into());
        let counts = word.is_number() && step != 0 && (is_steady || follows);

        let passage = mix(self.passage);
        self.passage = self.passage << 4 ^ word.hash;
        let (tag, next) = ((passage >> 56) as u8, (value ^ value >> 8) as u8);
        let (old_tag, old_next) = replace(entry(&mut self.passages, passage), (tag, next));
        let is_same = if old_tag == tag { old_next == next } else { step == 0 || slot.copies == 1 };
        (is_same, counts)
    }

    /// Adds to the vocabulary, and tells whether the entry was there.
    fn add_to_vocabulary(&mut self, key: u64) -> bool {
        let hash = mix(key);
        let tag = (hash >> 56) as u8;
        replace(entry(&mut self.vocabulary, hash), tag) == tag
    }

    /// A list's numbers go up by one whatever its items say. Among several single digits, one
    /// does that by chance.
    fn follows_recent_number(&mut self, value: u32) -> bool {
        let recent = if value >= 10 { &self.numbers[..] } else { &self.numbers[..1] };
        let follows = recent.contains(&value.wrapping_sub(1));
        self.numbers.copy_within(..7, 1);
        self.numbers[0] = value;
        follows
    }

    /// Keeps the tables sparse until they have their full size. Doubling one by a copy of itself
    /// leaves every entry where the wider index looks for it.
    fn grow(&mut self) {
        self.words += 1;
        if self.phrases.is_empty() {
            self.phrases = vec![Slot::default(); MIN_PHRASES];
            self.vocabulary = vec![0; MIN_PHRASES];
            self.passages = vec![(0, 0); MIN_PHRASES / 2];
        } else if self.words * 16 > self.phrases.len() && self.phrases.len() < MAX_PHRASES {
            self.phrases.extend_from_within(..);
            self.vocabulary.extend_from_within(..);
            self.passages.extend_from_within(..);
        }
    }
}

/// The slot for `hash` in a table whose length is a power of two.
pub fn entry<T>(table: &mut [T], hash: u64) -> &mut T {
    &mut table[hash as usize & (table.len() - 1)]
}
