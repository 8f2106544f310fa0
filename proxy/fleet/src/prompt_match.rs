//! Says where a backend's prompt leaves the canonical one.

use plumbline_canonicalizer::{Prompt, Tokenizer};

/// Tokens shown on each side of the first difference.
const CONTEXT_TOKENS: usize = 4;

/// What a backend says of the prompt that it used.
pub enum Reported {
    Ids(Vec<u32>),
    Count(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PromptMatch {
    Same,
    /// The same text in other tokens. Healthy servers do this.
    Split,
    /// An image has another number of tokens.
    Placeholders,
    Text,
    /// The lengths differ, and the backend tells no more.
    Count,
}

impl PromptMatch {
    pub fn agrees(self) -> bool {
        matches!(self, Self::Same | Self::Split)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Same => "same",
            Self::Split => "split",
            Self::Placeholders => "placeholders",
            Self::Text => "text",
            Self::Count => "count",
        }
    }
}

impl Reported {
    pub fn means(&self) -> &'static str {
        match self {
            Self::Ids(_) => "ids",
            Self::Count(_) => "count",
        }
    }

    pub fn compare(&self, prompt: &Prompt, tokenizer: &Tokenizer) -> PromptMatch {
        let mut accepted = [&prompt.token_ids].into_iter().chain(&prompt.exif_alternative);
        let theirs = match self {
            Self::Count(count) if accepted.any(|ids| ids.len() == *count) => {
                return PromptMatch::Same;
            }
            Self::Count(_) => return PromptMatch::Count,
            Self::Ids(theirs) => theirs,
        };
        if accepted.clone().any(|ours| ours == theirs) {
            PromptMatch::Same
        } else if accepted.any(|ours| spelling(ours, tokenizer).eq(spelling(theirs, tokenizer))) {
            PromptMatch::Split
        } else if prompt.media > 0 && runs(&prompt.token_ids).eq(runs(theirs)) {
            PromptMatch::Placeholders
        } else {
            PromptMatch::Text
        }
    }

    /// The difference in a sentence. Without `show_text`, only markup and whitespace are spelt
    /// out: an id gives a word away as surely as its text does.
    pub fn describe(&self, prompt: &Prompt, tokenizer: &Tokenizer, show_text: bool) -> String {
        let ours = &prompt.token_ids;
        let theirs = match self {
            Self::Count(count) => return format!("{count} prompt tokens, expected {}", ours.len()),
            Self::Ids(theirs) => theirs,
        };
        let at = ours.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count();
        let spell = |&id: &u32| {
            let text = String::from_utf8_lossy(tokenizer.token_bytes(id).unwrap_or_default());
            let is_safe = show_text || tokenizer.is_special(id) || text.trim().is_empty();
            if is_safe { format!("{id}:{text:?}") } else { "<text>".to_owned() }
        };
        let window = |ids: &[u32], from: usize, count: usize| {
            ids.iter().skip(from).take(count).map(spell).collect::<Vec<_>>().join(" ")
        };
        format!(
            "token {at} differs after [{}]: expected [{}], backend has [{}] ({} tokens, expected {})",
            window(ours, at.saturating_sub(CONTEXT_TOKENS), at.min(CONTEXT_TOKENS)),
            window(ours, at, CONTEXT_TOKENS),
            window(theirs, at, CONTEXT_TOKENS),
            theirs.len(),
            ours.len(),
        )
    }
}

fn spelling<'a>(ids: &'a [u32], tokenizer: &'a Tokenizer) -> impl Iterator<Item = &'a u8> {
    ids.iter().flat_map(|&id| tokenizer.token_bytes(id).unwrap_or(b"\xFF"))
}

fn runs(ids: &[u32]) -> impl Iterator<Item = Option<&u32>> {
    ids.chunk_by(PartialEq::eq).map(<[u32]>::first)
}
