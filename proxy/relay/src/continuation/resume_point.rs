//! Where a half-written answer is cut for the next backend. A cut inside a token derails a model.

use plumbline_guard::Channel;
use plumbline_protocol::request::RequestInfo;
use plumbline_protocol::think::{Stretch, Tags};

use crate::delivered::Delivered;
use crate::onset;
use crate::seam::{Parser, Seam};

/// A longer run of letters is not a word that a cut could have split to any harm.
const LONGEST_WORD_BYTES: usize = 48;

/// So many code points of held text show how a word that the client has half of goes on.
const WORD_AHEAD: usize = 64;

/// Where an answer stands.
#[derive(Clone, Copy)]
pub struct ResumePoint<'a> {
    pub choice: usize,
    pub delivered: &'a Delivered,
    /// The start of the text that came next in the same passage, and is held.
    pub ahead: &'a str,
    /// Copies of a loop, or the start of gibberish, that the client has and the backend is not to see.
    pub left_out: &'a str,
    pub means: Means,
}

/// How the next backend is to be handed the answer.
#[derive(Clone, Copy, Default)]
pub struct Means {
    /// The first that may be tried.
    pub method: Method,
    /// A last word that may be split is handed over too. Otherwise it has to be written again.
    pub splits_word: bool,
    /// It is JSON, and goes without its grammar. The whole has to be checked afterwards.
    pub lacks_grammar: bool,
}

/// In the order in which they are tried.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Method {
    /// Ids that the model's tokenizer has made.
    #[default]
    Ids,
    Prefill,
    /// Ids that the backend's own has made.
    ShownIds,
    Regenerate,
}

impl Method {
    pub fn next(self) -> Self {
        match self {
            Self::Ids => Self::Prefill,
            Self::Prefill => Self::ShownIds,
            Self::ShownIds | Self::Regenerate => Self::Regenerate,
        }
    }
}

/// The part of an answer that a backend is handed.
pub struct Prefix {
    pub reasoning: String,
    pub content: String,
    pub in_reasoning: bool,
}

impl<'a> ResumePoint<'a> {
    pub fn new(choice: usize, delivered: &'a Delivered, ahead: &'a str) -> Self {
        let ahead = &ahead[..onset::byte_of(ahead, WORD_AHEAD)];
        Self { choice, delivered, ahead, left_out: "", means: Means::default() }
    }

    /// The answer up to a token boundary, and the seam that makes up the difference to what the
    /// client has.
    pub fn take_up(
        self,
        info: &RequestInfo,
        through_template: bool,
        parser: Parser,
    ) -> (Prefix, Seam) {
        let (channel, text) = self.delivered.last_passage();
        let in_reasoning = channel == Channel::Reasoning;
        // With stop strings a server's text lags its tokens, so its chunks end anywhere.
        let may_be_split = !info.stop.is_empty();
        // A template may trim trailing whitespace, and the model would then write it again. And a
        // blind parser shows its state only if some text comes before the closing tag.
        let mut kept = if may_be_split || through_template || (parser.is_blind && in_reasoning) {
            text.trim_end()
        } else {
            // A lone space is the first half of the next word's token.
            let before = text.strip_suffix(' ');
            before.filter(|before| !before.ends_with(char::is_whitespace)).unwrap_or(text)
        };
        let mut lead = "";
        if may_be_split && text.ends_with(is_letter) {
            let before_word = text.trim_end_matches(is_letter);
            if let Some(word_end) = self.ahead.find(|c| !is_letter(c)) {
                lead = &self.ahead[..word_end];
            } else if !self.means.splits_word
                && text.len() - before_word.len() <= LONGEST_WORD_BYTES
            {
                kept = before_word.trim_end();
            }
        }
        let passage = [kept, lead].concat();
        let (reasoning, content) = if in_reasoning {
            (passage, String::new())
        } else {
            (self.delivered.reasoning.clone(), passage)
        };
        let mut seam =
            Seam::within(self.choice, self.delivered, info, (&text[kept.len()..], lead), parser);
        seam.handed = (reasoning.clone(), content.clone());
        (Prefix { reasoning, content, in_reasoning }, seam.before(self.ahead))
    }
}

/// A letter of a script that puts spaces between words. In the others any character is a fair token.
fn is_letter(c: char) -> bool {
    c.is_alphabetic() && c < '\u{0E00}'
}

impl Prefix {
    /// The text as the model wrote it after `prompt`.
    pub fn stretches(&self, tags: Tags, prompt: &str) -> Vec<Stretch> {
        tags.stretches(prompt, &self.reasoning, &self.content, !self.in_reasoning)
    }

    /// All that the model wrote, without our tags.
    pub fn text(&self) -> String {
        [&*self.reasoning, &self.content].join("\n")
    }
}
