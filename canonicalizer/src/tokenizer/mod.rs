//! A model's tokenizer, whichever files it ships in, behind one small type.

mod byte_level;
mod bytes;
mod cache;
mod listed;
mod load;
mod pieces;
mod special;
mod tekken;
mod vocabulary;

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use tokenizers::{AddedVocabulary, Encoding, Model, OffsetType, PreTokenizer};

use crate::Error;
use byte_level::ByteLevel;
use bytes::ByteTable;
use cache::Cache;
pub(crate) use load::{FILE, is_kimi};
use pieces::{Piece, Splitter};
pub(crate) use special::SpecialTokens;
pub(crate) use tekken::Tekken;

/// The library needs about a hundred times the size of what it is given at once.
const MAX_STRETCH_BYTES: usize = 4 << 20;

/// Turns text into token ids and back, exactly as the model's files say.
pub struct Tokenizer {
    file: &'static str,
    inner: tokenizers::Tokenizer,
    special: HashSet<u32>,
    bytes: OnceLock<ByteTable>,
    splitter: Splitter,
    byte_level: Option<ByteLevel>,
    cache: Cache,
}

impl Tokenizer {
    /// The model's file that holds the vocabulary.
    pub fn file(&self) -> &'static str {
        self.file
    }

    /// The ids of a text. Adds no special tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        let mut ids = Vec::new();
        let encode =
            || self.splitter.pieces(text).try_for_each(|piece| self.append(piece, &mut ids));
        guarded(encode).map_err(failed)?;
        Ok(ids)
    }

    /// Like [`Self::encode`], but the spelling of a special token stays text.
    ///
    /// Fails if the vocabulary has no way to write the text without one.
    pub fn encode_as_text(&self, text: &str) -> Result<Vec<u32>, Error> {
        let encode = || {
            // The library's own switch would need a second copy of the whole vocabulary.
            let mut added = self.inner.get_added_vocabulary().clone();
            added.set_encode_special_tokens(true);
            let ids = self.encode_finding(&added, text)?;
            if ids.iter().any(|&id| self.is_special(id)) {
                return Err("the text can only be written with a special token".into());
            }
            Ok(ids)
        };
        guarded(encode).map_err(failed)
    }

    /// A stretch of a prompt in which no added token is looked for, special or not.
    pub(crate) fn encode_plain(&self, text: &str) -> Result<Vec<u32>, Error> {
        if !self.splitter.finds_token(text) {
            return self.encode_prompt(text, false);
        }
        guarded(|| self.encode_finding(&AddedVocabulary::new(), text)).map_err(failed)
    }

    /// The library's own steps, with other added tokens than the model's.
    fn encode_finding(&self, added: &AddedVocabulary, text: &str) -> tokenizers::Result<Vec<u32>> {
        let mut words = added.extract_and_normalize(self.inner.get_normalizer(), bounded(text)?);
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        words.tokenize(|word| self.inner.get_model().tokenize(word.get()))?;
        Ok(words.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    /// Like [`Self::encode`], for a text whose pieces are likely to come again.
    pub(crate) fn encode_prompt(&self, text: &str, add_special: bool) -> Result<Vec<u32>, Error> {
        let encode = || {
            let mut ids = Vec::new();
            for piece in self.splitter.pieces(text) {
                if let Some(known) = self.cache.get(piece.text) {
                    ids.extend_from_slice(&known);
                    continue;
                }
                let start = ids.len();
                self.append(piece, &mut ids)?;
                self.cache.insert(piece.text, &ids[start..]);
            }
            if add_special { self.add_special(ids) } else { Ok(ids) }
        };
        guarded(encode).map_err(failed)
    }

    fn append(&self, piece: Piece, ids: &mut Vec<u32>) -> tokenizers::Result<()> {
        if let Some(byte_level) = &self.byte_level
            && let Some((token, rest)) = self.splitter.split_leading_token(piece)
            && byte_level.accepts(rest)
        {
            ids.extend(token);
            return byte_level.encode(self.inner.get_model(), rest, ids);
        }
        ids.extend_from_slice(self.inner.encode_fast(bounded(piece.text)?, false)?.get_ids());
        Ok(())
    }

    /// Runs the post-processor on one stand-in token, and puts the ids in its place.
    fn add_special(&self, ids: Vec<u32>) -> tokenizers::Result<Vec<u32>> {
        const STAND_IN: u32 = u32::MAX;
        let token = tokenizers::Token::new(STAND_IN, String::new(), (0, 0));
        let framed = self.inner.post_process(Encoding::from_tokens(vec![token], 0), None, true)?;
        Ok(framed.get_ids().split(|&id| id == STAND_IN).collect::<Vec<_>>().join(&ids[..]))
    }

    /// The text of some ids. Bytes that are not UTF-8 become U+FFFD, and unknown ids nothing.
    pub fn decode(&self, ids: &[u32], skip_special: bool) -> Result<String, Error> {
        guarded(|| self.inner.decode(ids, skip_special)).map_err(failed)
    }

    /// The exact bytes that a token adds in the middle of a text. An added token gives its content.
    pub fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.byte_table().bytes(id)
    }

    /// The inverse of [`Self::token_bytes`]. An ordinary token wins over a fallback byte.
    pub fn id_of_bytes(&self, bytes: &[u8]) -> Option<u32> {
        self.byte_table().id(bytes)
    }

    /// Whether decoding with `skip_special` leaves this token out.
    pub fn is_special(&self, id: u32) -> bool {
        self.special.contains(&id)
    }

    /// Whether `text` is all of a special token.
    pub fn is_special_text(&self, text: &str) -> bool {
        self.inner.token_to_id(text).is_some_and(|id| self.is_special(id))
    }

    pub(crate) fn id_of_token(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    fn byte_table(&self) -> &ByteTable {
        self.bytes.get_or_init(|| ByteTable::new(&self.inner))
    }
}

fn bounded(stretch: &str) -> tokenizers::Result<&str> {
    if stretch.len() > MAX_STRETCH_BYTES {
        return Err(
            format!("more than {} MiB of text without a break", MAX_STRETCH_BYTES >> 20).into()
        );
    }
    Ok(stretch)
}

/// The library panics on some malformed files, and when a pattern backtracks past its limit.
fn guarded<T>(run: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err("the tokenizer gave up".into()))
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}
