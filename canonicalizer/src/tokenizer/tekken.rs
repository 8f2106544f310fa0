//! `tekken.json`: Mistral's vocabulary, with the settings of its prompt format.

use serde::Deserialize;
use serde_json::Value;
use tokenizers::{AddedToken, Result};

use super::vocabulary;
use crate::{Error, ModelFiles};

pub const FILE: &str = "tekken.json";
/// Files before version 11 may list none, and then have these.
const FIRST_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] \
    [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] \
    [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";

#[derive(Deserialize)]
pub struct Tekken {
    pub config: Config,
    vocab: Vec<Token>,
    special_tokens: Option<Vec<SpecialToken>>,
    #[serde(default)]
    pub image: Value,
    /// The older name of `image`.
    #[serde(default)]
    pub multimodal: Value,
    #[serde(default)]
    pub model_settings_builder: Value,
}

#[derive(Deserialize)]
pub struct Config {
    pub version: String,
    pattern: String,
    default_vocab_size: u32,
    default_num_special_tokens: u16,
}

#[derive(Deserialize)]
struct Token {
    token_bytes: String,
}

#[derive(Deserialize)]
struct SpecialToken {
    token_str: String,
}

impl Tekken {
    pub fn read(files: &ModelFiles) -> std::result::Result<Option<Self>, Error> {
        let parse = |text: String| serde_json::from_str(&text).map_err(|e| files.bad_file(FILE, e));
        files.text(FILE)?.map(parse).transpose()
    }

    /// The special tokens come first, and then as many ranks as the model has room for.
    pub(super) fn tokenizer(&self) -> Result<tokenizers::Tokenizer> {
        let first = u32::from(self.config.default_num_special_tokens);
        let mut names = match &self.special_tokens {
            Some(tokens) => Vec::from_iter(tokens.iter().map(|token| &*token.token_str)),
            None => FIRST_SPECIAL_TOKENS.split(' ').collect(),
        }
        .into_iter();
        let special = (0..first).map(|id| {
            let name = names.next().map_or_else(|| format!("<SPECIAL_{id}>"), str::to_owned);
            (id, AddedToken::from(name, true))
        });
        let ranks = self.vocab.iter().zip(first..self.config.default_vocab_size);
        let vocab = ranks.map(|(token, id)| Ok((vocabulary::spelled(&token.token_bytes)?, id)));
        vocabulary::of_ranks(vocab.collect::<Result<_>>()?, &self.config.pattern, special.collect())
    }
}
