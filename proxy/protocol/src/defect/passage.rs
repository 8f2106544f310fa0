//! The reasoning or the content of an answer, and what looks broken in it so far.

use plumbline_guard::Gibberish;

use super::Context;
use super::markup::Scanner;

/// A chunk that resends so many bytes is no coincidence.
const RESENT: usize = 16;
/// At most so many markers are looked for in the prompt. Any more are taken to be in it.
const MAX_EXCUSED: usize = 64;

/// Positions are in bytes.
#[derive(Default)]
pub struct Passage {
    pub text: String,
    /// Where the markup of a call first stands, and where any other marker does.
    pub call_markup: Option<usize>,
    pub markup: Option<usize>,
    scanner: Scanner,
    excused: usize,
    gibberish: Gibberish,
    /// Where it began to read.
    gibberish_start: usize,
    /// The length of the last delta, and how many in a row began with the one before.
    growth: (usize, usize),
    resent_from: Option<usize>,
}

/// Text that is no language.
pub struct Garbled {
    pub detail: &'static str,
    pub onset: usize,
    /// So many bytes of it looked sound when they came.
    pub unnoticed: usize,
}

impl Passage {
    pub fn push(&mut self, text: &str) {
        self.note_resending(text);
        self.text.push_str(text);
        self.gibberish.push(text);
    }

    /// Looks for markers in what is new. `is_parsed` says that the server takes thoughts out of it.
    pub fn scan(&mut self, context: Context<'_>, is_parsed: bool) {
        while let Some(marker) = self.scanner.next(&self.text, is_parsed, context.is_special) {
            let slot = if marker.is_call { &mut self.call_markup } else { &mut self.markup };
            if slot.is_none() && self.excused < MAX_EXCUSED {
                let word = &self.text[marker.start..marker.end];
                let is_excused = context.prompt.contains(word)
                    || context.expected.mentions(word)
                    || context.expected.request().shows_control_tokens();
                self.excused += usize::from(is_excused);
                *slot = (!is_excused).then_some(marker.start);
            }
        }
    }

    /// Takes the text so far to be sound.
    pub fn accept(&mut self) {
        (self.call_markup, self.markup, self.resent_from) = Default::default();
        (self.gibberish, self.gibberish_start) = (Gibberish::default(), self.text.len());
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim_start().is_empty()
    }

    /// Where the text may be in the middle of a marker.
    pub fn pending_marker(&self) -> Option<usize> {
        self.scanner.pending(&self.text)
    }

    pub fn may_be_garbled_from(&self) -> Option<usize> {
        self.gibberish.doubts_from().map(|from| self.gibberish_start + from)
    }

    pub fn garbled(&self, context: Context<'_>) -> Option<Garbled> {
        if let Some(onset) = self.resent_from {
            return Some(Garbled { detail: "chunks resend the whole answer", onset, unnoticed: 0 });
        }
        let found = self.gibberish.finding(context.prompt)?;
        let detail = match found.is_damage {
            true => "characters could not be decoded",
            false => "the text is random tokens",
        };
        let onset = self.gibberish_start + found.onset;
        Some(Garbled { detail, onset, unnoticed: found.doubted_at - found.onset })
    }

    /// Some servers have sent all the text so far in place of a delta, now and then or every time.
    fn note_resending(&mut self, new: &str) {
        let (last, times) = self.growth;
        let extends = |old: &str| new.len() > old.len() && new.starts_with(old);
        let previous = &self.text[self.text.len() - last..];
        let times =
            if extends(previous) && previous.contains(char::is_alphabetic) { times + 1 } else { 0 };
        self.growth = (new.len(), times);
        let is_mid_sentence =
            self.text.len() >= RESENT && self.text.ends_with(char::is_alphanumeric);
        if (is_mid_sentence && extends(&self.text)) || (times >= 3 && new.len() >= RESENT) {
            self.resent_from.get_or_insert(self.text.len());
        } else if self.text.is_empty() && resends_within(new) {
            self.resent_from = Some(0);
        }
    }
}

/// Whether a whole answer starts over in the middle of a sentence, and then does so again.
fn resends_within(text: &str) -> bool {
    if text.len() < 3 * RESENT {
        return false;
    }
    let opening = &text[..text.ceil_char_boundary(RESENT)];
    let mut starts = memchr::memmem::find_iter(text.as_bytes(), opening).skip(1);
    let (Some(second), Some(third)) = (starts.next(), starts.next()) else { return false };
    let is_glued = |at: usize| text[..at].ends_with(char::is_alphanumeric);
    let (first, again) = (&text[..second], &text[second..third]);
    is_glued(second) && is_glued(third) && again.len() > first.len() && again.starts_with(first)
}
