//! Splits a text into pieces whose ids, each encoded alone, add up to the ids of the whole.
//!
//! The tokenizer's first step is to find added tokens in the raw text, leftmost and longest first.
//! Every later step sees only what lies between two of them. So a cut just before an added token
//! changes nothing, provided that:
//!
//! 1. the tokenizer finds that token too. The same search is made here, over the same tokens, and
//!    no match spans a cut, so searching each piece finds the same matches;
//! 2. the token does not look left (`lstrip`, `single_word`);
//! 3. the token before it does not look right into it. `rstrip` takes only white space and
//!    `single_word` minds only word characters, so the token has to begin with punctuation.
//!
//! A piece keeps its token at the front, so what follows is still not the start of a text, which
//! matters to vocabularies that put a space there.

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use tokenizers::AddedToken;

pub struct Splitter {
    /// The added tokens that are looked for in raw text, by pattern.
    raw: Vec<(u32, AddedToken)>,
    raw_search: AhoCorasick,
    normalized_search: AhoCorasick,
}

#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub text: &'a str,
    /// If the piece is a plain added token, or none, and then text without any: that id and text.
    simple: Option<(Option<u32>, &'a str)>,
}

impl Splitter {
    pub fn new(tokenizer: &tokenizers::Tokenizer) -> Result<Self, BuildError> {
        let added = tokenizer.get_added_tokens_decoder().into_iter();
        let (normalized, raw): (Vec<_>, Vec<_>) = added
            .filter(|(_, token)| !token.content.is_empty())
            .partition(|(_, token)| token.normalized);
        let search = |tokens: &[(u32, AddedToken)]| {
            let contents = tokens.iter().map(|(_, token)| &token.content);
            AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(contents)
        };
        Ok(Self { raw_search: search(&raw)?, normalized_search: search(&normalized)?, raw })
    }

    pub fn pieces<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Piece<'a>> {
        let mut matches = self.raw_search.find_iter(text);
        // The start of the next piece, its token if that is plain, and the end of its token.
        let mut next = Some((0, Some(None), 0));
        std::iter::from_fn(move || {
            let (start, mut token, after) = next.take()?;
            for found in matches.by_ref() {
                let (id, added) = &self.raw[found.pattern().as_usize()];
                if may_split_before(added) {
                    next = Some((found.start(), (!added.rstrip).then_some(Some(*id)), found.end()));
                    break;
                }
                token = None;
            }
            let end = next.map_or(text.len(), |(start, ..)| start);
            Some(Piece { text: &text[start..end], simple: token.map(|id| (id, &text[after..end])) })
        })
    }

    pub fn finds_token(&self, text: &str) -> bool {
        self.raw_search.is_match(text) || self.normalized_search.is_match(text)
    }

    /// A piece's leading token and the text after it, if no other added token takes part.
    /// That holds only as long as normalizing leaves the text and the tokens as they are.
    pub fn split_leading_token<'a>(&self, piece: Piece<'a>) -> Option<(Option<u32>, &'a str)> {
        piece.simple.filter(|(_, rest)| !self.normalized_search.is_match(rest))
    }
}

fn may_split_before(token: &AddedToken) -> bool {
    let is_punctuation = |c: char| c.is_ascii_punctuation() && c != '_';
    !token.lstrip && !token.single_word && token.content.starts_with(is_punctuation)
}
