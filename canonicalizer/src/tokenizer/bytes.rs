//! The bytes behind each token. Decoding can't give them: it replaces partial characters, and
//! strips the space from a text's first token.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

pub struct ByteTable {
    bytes: HashMap<u32, Arc<[u8]>>,
    ids: HashMap<Arc<[u8]>, u32>,
}

impl ByteTable {
    pub fn new(tokenizer: &tokenizers::Tokenizer) -> Self {
        let spelling = Spelling::of(tokenizer);
        // Where two tokens have the same bytes, the one that encoding would choose comes later.
        let mut tokens: Vec<(u8, u32, Vec<u8>)> = Vec::new();
        for (token, id) in tokenizer.get_vocab(false) {
            tokens.push(match spelling.fallback_byte(&token) {
                Some(byte) => (0, id, vec![byte]),
                None => (1, id, spelling.bytes(&token)),
            });
        }
        for (id, token) in tokenizer.get_added_tokens_decoder() {
            tokens.push((2, id, token.content.into_bytes()));
        }
        tokens.sort_unstable_by_key(|&(rank, id, _)| (rank, std::cmp::Reverse(id)));
        let mut table = Self { bytes: HashMap::new(), ids: HashMap::new() };
        for (_, id, bytes) in tokens {
            let bytes: Arc<[u8]> = bytes.into();
            table.bytes.insert(id, Arc::clone(&bytes));
            table.ids.insert(bytes, id);
        }
        table
    }

    pub fn bytes(&self, id: u32) -> Option<&[u8]> {
        self.bytes.get(&id).map(|bytes| &**bytes)
    }

    pub fn id(&self, bytes: &[u8]) -> Option<u32> {
        self.ids.get(bytes).copied()
    }
}

/// How a vocabulary writes bytes, read from the tokenizer's decoder.
#[derive(Default)]
struct Spelling {
    byte_level: bool,
    byte_fallback: bool,
    replacements: Vec<(String, String)>,
}

impl Spelling {
    fn of(tokenizer: &tokenizers::Tokenizer) -> Self {
        let mut spelling = Self::default();
        spelling.add(&serde_json::to_value(tokenizer.get_decoder()).unwrap_or_default());
        spelling
    }

    fn add(&mut self, decoder: &Value) {
        let mut replace = |from: &Value, to: Option<&str>| {
            self.replacements.extend(from.as_str().map(str::to_owned).zip(to.map(str::to_owned)));
        };
        match decoder["type"].as_str().unwrap_or_default() {
            "Metaspace" => replace(&decoder["replacement"], Some(" ")),
            "BPEDecoder" => replace(&decoder["suffix"], Some(" ")),
            "Replace" => replace(&decoder["pattern"]["String"], decoder["content"].as_str()),
            "ByteLevel" => self.byte_level = true,
            "ByteFallback" => self.byte_fallback = true,
            _ => decoder["decoders"].as_array().into_iter().flatten().for_each(|d| self.add(d)),
        }
    }

    fn fallback_byte(&self, token: &str) -> Option<u8> {
        let hex = token.strip_prefix("<0x")?.strip_suffix('>')?;
        u8::from_str_radix(hex, 16).ok().filter(|_| self.byte_fallback && hex.len() == 2)
    }

    fn bytes(&self, token: &str) -> Vec<u8> {
        if self.byte_level
            && let Some(bytes) = token.chars().map(byte_of_char).collect()
        {
            return bytes;
        }
        let replace = |token: String, (from, to): &(String, String)| token.replace(from, to);
        self.replacements.iter().fold(token.to_owned(), replace).into_bytes()
    }
}

/// GPT-2's alphabet: printable bytes stand for themselves, and the others follow from U+0100 on.
pub fn char_of_byte(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0x00..=0x20 => code + 0x100,
        code @ 0x7F..=0xA0 => code - 0x7F + 0x121,
        0xAD => 0x143,
        code => code,
    };
    char::from_u32(code).unwrap_or_default()
}

fn byte_of_char(c: char) -> Option<u8> {
    let byte = match u32::from(c) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7F,
        0x143 => 0xAD,
        _ => return None,
    };
    u8::try_from(byte).ok()
}
