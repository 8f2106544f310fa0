//! `tokenizer.json` as shipped, behind one small type.

mod bytes;

use std::collections::HashSet;
use std::str::FromStr;
use std::sync::OnceLock;

use crate::{Error, ModelFiles};
use bytes::ByteTable;

const FILE: &str = "tokenizer.json";

/// Turns text into token ids and back, exactly as the model's `tokenizer.json` says.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special: HashSet<u32>,
    bytes: OnceLock<ByteTable>,
}

impl Tokenizer {
    pub(crate) fn load(files: &ModelFiles) -> Result<Self, Error> {
        let json = files.text(FILE)?.ok_or_else(|| files.missing(FILE))?;
        let bad = |error| files.bad_file(FILE, error);
        let mut inner = tokenizers::Tokenizer::from_str(&json).map_err(bad)?;
        // Leftovers of training: transformers also turns both off unless a call asks for them.
        inner.with_padding(None).with_truncation(None).map_err(bad)?;
        let added = inner.get_added_tokens_decoder();
        let special = added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect();
        Ok(Self { inner, special, bytes: OnceLock::new() })
    }

    /// The ids of a text. Adds no special tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(self.inner.encode_fast(text, false).map_err(failed)?.get_ids().to_vec())
    }

    /// The text of some ids. Bytes that are not UTF-8 become U+FFFD, and unknown ids nothing.
    pub fn decode(&self, ids: &[u32], skip_special: bool) -> Result<String, Error> {
        self.inner.decode(ids, skip_special).map_err(failed)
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

    pub(crate) fn id_of_token(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    fn byte_table(&self) -> &ByteTable {
        self.bytes.get_or_init(|| ByteTable::new(&self.inner))
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}
