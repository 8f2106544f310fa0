//! Which of a model's files its tokenizer comes from.

use std::str::FromStr;
use std::sync::OnceLock;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
};

use super::listed::ListedTokens;
use super::{ByteLevel, Cache, SpecialTokens, Splitter, Tekken, Tokenizer};
use super::{guarded, tekken, vocabulary};
use crate::canonicalizer::Configs;
use crate::{Error, ModelFiles};

pub const FILE: &str = "tokenizer.json";
const KIMI_FILE: &str = "tiktoken.model";
const VOCAB_FILE: &str = "vocab.json";

/// Whether `tokenizer_config.json` names the Python tokenizer that Kimi's models ship.
pub fn is_kimi(config: &Value) -> bool {
    match &config["auto_map"]["AutoTokenizer"] {
        Value::Null => config["tokenizer_class"] == "TikTokenTokenizer",
        classes => classes.to_string().contains("tokenization_kimi"),
    }
}

/// To find a model's type, the library makes three copies of the whole file as JSON values.
fn parse(json: &str) -> tokenizers::Result<tokenizers::Tokenizer> {
    #[derive(Deserialize)]
    struct File {
        model: Model,
    }
    #[derive(Deserialize)]
    struct Model {
        r#type: Option<String>,
    }
    type OfBpe = TokenizerImpl<
        BPE,
        NormalizerWrapper,
        PreTokenizerWrapper,
        PostProcessorWrapper,
        DecoderWrapper,
    >;

    match serde_json::from_str::<File>(json)?.model.r#type.as_deref() {
        Some("BPE") => Ok(OfBpe::from_str(json)?.into()),
        _ => tokenizers::Tokenizer::from_str(json),
    }
}

impl Tokenizer {
    pub(crate) fn load(
        files: &ModelFiles,
        configs: &Configs,
        special: &SpecialTokens,
    ) -> Result<Self, Error> {
        let config = &configs.tokenizer;
        if is_kimi(config)
            && let Some(ranks) = files.text(KIMI_FILE)?
        {
            let mut kimi = Self::build(files, KIMI_FILE, || vocabulary::of_kimi(&ranks, config))?;
            kimi.byte_level.iter_mut().for_each(ByteLevel::cut_as_kimi);
            return Ok(kimi);
        }
        if let Some(json) = files.text(FILE)? {
            let listed = ListedTokens::read(files, config)?;
            return Self::build(files, FILE, || {
                let mut tokenizer = parse(&json)?;
                listed.add_to(&mut tokenizer)?;
                Ok(tokenizer)
            });
        }
        if let Some(tekken) = Tekken::read(files)? {
            return Self::of_tekken(files, &tekken);
        }
        let vocab = files.text(VOCAB_FILE)?.ok_or_else(|| files.missing(FILE))?;
        let merges = files.text("merges.txt")?.ok_or_else(|| files.missing("merges.txt"))?;
        let listed = files.json("added_tokens.json")?.unwrap_or_default();
        Self::build(files, VOCAB_FILE, || {
            vocabulary::of_merges(&vocab, &merges, configs, &listed, special)
        })
    }

    pub(crate) fn of_tekken(files: &ModelFiles, tekken: &Tekken) -> Result<Self, Error> {
        Self::build(files, tekken::FILE, || tekken.tokenizer())
    }

    fn build(
        files: &ModelFiles,
        file: &'static str,
        parse: impl FnOnce() -> tokenizers::Result<tokenizers::Tokenizer>,
    ) -> Result<Self, Error> {
        let bad = |error| files.bad_file(file, error);
        let mut inner = guarded(parse).map_err(bad)?;
        // Leftovers of training: transformers also turns both off unless a call asks for them.
        inner.with_padding(None).with_truncation(None).map_err(bad)?;
        let added = inner.get_added_tokens_decoder();
        let special = added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect();
        let splitter = Splitter::new(&inner).map_err(|error| files.bad_file(file, error))?;
        let (byte_level, bytes, cache) = (ByteLevel::of(&inner), OnceLock::new(), Cache::default());
        Ok(Self { file, inner, special, bytes, splitter, byte_level, cache })
    }
}
