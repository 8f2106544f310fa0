//! How much repetition the prompt explains, because it asks for it or contains it.

use std::sync::{Arc, LazyLock, OnceLock};

use crate::novelty::{PhraseTable, entry};
use crate::period::{Periods, Unit};
use crate::requested::RequestedCounts;
use crate::symbol::Unescaper;
use crate::words::{Word, Words};

/// Of a longer prompt, this much of the start and of the end is kept.
const HEAD_BYTES: usize = 32 << 10;
const TAIL_BYTES: usize = 224 << 10;
/// A run is what the prompt is about if it fills half of it, or is this long.
const MAIN_RUN: usize = 2000;

/// What the model was asked. Clones share the text, which is read only once an answer repeats.
#[derive(Clone)]
pub struct Prompt(Arc<Shared>);

struct Shared {
    text: LazyLock<String, Box<dyn FnOnce() -> String + Send>>,
    size: usize,
    digest: OnceLock<Digest>,
    has_undecoded: OnceLock<bool>,
}

impl Default for Prompt {
    fn default() -> Self {
        Self::new(String::new())
    }
}

impl Prompt {
    /// Takes the text of all messages, oldest first. At most 256 KiB of it is kept.
    pub fn new(text: String) -> Self {
        let text = ends_of(text);
        Self::deferred(text.len(), move || text)
    }

    /// The same for a text of about `size` bytes, which is made only if it is needed.
    pub fn deferred(size: usize, text: impl FnOnce() -> String + Send + 'static) -> Self {
        Self(Arc::new(Shared {
            text: LazyLock::new(Box::new(|| ends_of(text()))),
            size,
            digest: OnceLock::new(),
            has_undecoded: OnceLock::new(),
        }))
    }

    /// About how many bytes a guard would have to read, if it needed the prompt now.
    pub fn unread(&self) -> usize {
        if self.0.digest.get().is_some() { 0 } else { self.0.size }
    }

    /// Reads it now, so that no guard has to.
    pub fn read(&self) {
        self.digest();
    }

    /// Whether what is kept of it has these words.
    pub fn contains(&self, words: &str) -> bool {
        self.0.text.contains(words)
    }

    /// Whether it has a U+FFFD.
    pub(crate) fn has_undecoded(&self) -> bool {
        *self.0.has_undecoded.get_or_init(|| self.contains("\u{fffd}"))
    }

    /// Whether its start or its end has this number, in digits or in words.
    pub fn names_number(&self, number: usize) -> bool {
        self.digest().requested.names_number(number)
    }

    pub(crate) fn digest(&self) -> &Digest {
        self.0.digest.get_or_init(|| Digest::new(&self.0.text))
    }
}

fn ends_of(text: String) -> String {
    if text.len() <= HEAD_BYTES + TAIL_BYTES {
        return text;
    }
    let tail = text.ceil_char_boundary(text.len() - TAIL_BYTES);
    [&text[..text.floor_char_boundary(HEAD_BYTES)], &text[tail..]].concat()
}

/// All that the guard needs of a prompt, in 1 to 40 KiB.
pub struct Digest {
    requested: RequestedCounts,
    /// How often the prompt has each phrase, and how many times in a row each unit.
    copies: Counts,
    /// How often any words may come: as refrains, or in a translation of a prompt that is mostly
    /// one verbatim run.
    any_words: usize,
    is_damaged: bool,
}

impl Digest {
    fn new(text: &str) -> Self {
        let (mut unescaper, mut periods) = (Unescaper::default(), Periods::default());
        let (mut words, mut phrases) = (Words::default(), PhraseTable::default());
        let (mut copies, mut main_run) = (Counts::for_text(text), 0);
        let half = text.chars().take(2 * MAIN_RUN).count() / 2;
        let mut next_note = [0; 2];
        for (position, char) in text.chars().chain([' ']).enumerate() {
            let symbol = unescaper.read(char);
            if let Some(word) = words.read(symbol, position) {
                let occurrence = phrases.observe(word);
                copies.note(occurrence.phrase, usize::from(occurrence.copies) + 1);
            }
            periods.read(symbol);
            for (run, next_note) in periods.runs().into_iter().zip(&mut next_note) {
                if !run.is_cycle() {
                    *next_note = 0;
                } else if run.length >= *next_note {
                    // Noting the run only as it grows by an eighth keeps the cost linear.
                    *next_note = run.length + run.distance.max(run.length / 8);
                    let unit = periods.unit(run);
                    let count = *next_note / unit.period;
                    copies.note(unit.signature(), count);
                    if run.length >= half && unit.has_words() {
                        main_run = count;
                    }
                }
            }
        }
        let requested = RequestedCounts::new(text);
        let any_words = main_run.max(requested.refrains);
        let is_damaged = text.matches(char::REPLACEMENT_CHARACTER).nth(3).is_some();
        Self { requested, copies, any_words, is_damaged }
    }

    /// How many copies of `unit` in a row the prompt explains.
    pub fn copies_of(&self, unit: &Unit) -> usize {
        let any_words = if unit.has_words() { self.any_words } else { 0 };
        with_slack(
            self.copies.get(unit.signature()).max(self.requested.copies_of(unit)).max(any_words),
        )
    }

    /// How many copies the prompt explains of the phrase that ends in `word`.
    pub fn copies_of_phrase(&self, phrase: u64, word: Word) -> usize {
        let asked = self.requested.copies_of_word(word);
        with_slack(self.copies.get(phrase).max(asked).max(self.any_words))
    }

    /// How many numbered items the prompt may be asking for.
    pub fn items(&self) -> usize {
        with_slack(self.requested.items)
    }

    /// Whether the prompt may be asking for a long list of bare words.
    pub fn asks_for_many(&self) -> bool {
        self.requested.largest >= 100
    }

    /// Whether the prompt has U+FFFD of its own, which an answer may quote.
    pub fn is_damaged(&self) -> bool {
        self.is_damaged
    }
}

/// Models count badly.
fn with_slack(copies: usize) -> usize {
    copies + copies / 4
}

/// The highest count noted for each key. Of two keys that share a slot, the higher count stays.
struct Counts(Box<[(u16, u16)]>);

impl Counts {
    fn for_text(text: &str) -> Self {
        Self(vec![(0, 0); (text.len() / 16).next_power_of_two().clamp(256, 8192)].into())
    }

    fn note(&mut self, key: u64, count: usize) {
        let (slot, count) = (entry(&mut self.0, key), u16::try_from(count).unwrap_or(u16::MAX));
        if count > slot.1 {
            *slot = ((key >> 48) as u16, count);
        }
    }

    fn get(&self, key: u64) -> usize {
        let (tag, count) = self.0[key as usize % self.0.len()];
        if tag == (key >> 48) as u16 { count.into() } else { 0 }
    }
}
