//! Builds a tokenizer for a model that ships a bare vocabulary in place of `tokenizer.json`.
//!
//! Such a file doesn't say how text is split into words. That is a fact of the tokenizer's class,
//! so a class that isn't known here is refused.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Result, Tokenizer};

use super::SpecialTokens;
use super::byte_level::GPT2_PATTERN;
use super::bytes::char_of_byte;
use super::listed::numbered_in;
use crate::canonicalizer::Configs;

const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const KIMI_PATTERN: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// The ids after Kimi's ranks that are tokens, whether or not its config names them.
const KIMI_RESERVED: u32 = 256;
/// Finding a token's merges takes the square of its length. Published ones have up to 256 bytes.
const MAX_TOKEN_BYTES: usize = 1024;

pub type Added = Vec<(u32, AddedToken)>;

/// From `vocab.json` and `merges.txt`. `listed` is `added_tokens.json`.
pub fn of_merges(
    vocab: &str,
    merges: &str,
    configs: &Configs,
    listed: &Value,
    special: &SpecialTokens,
) -> Result<Tokenizer> {
    let config = &configs.tokenizer;
    let by_model = match configs.model["model_type"].as_str() {
        Some("gpt2") => Some("GPT2Tokenizer"),
        Some("qwen2" | "qwen3" | "qwen3_asr") => Some("Qwen2Tokenizer"),
        _ => None,
    };
    let class = config["tokenizer_class"].as_str().or(by_model);
    let class = class.ok_or("tokenizer_config.json names no `tokenizer_class` for it")?;
    let (pattern, is_nfc) = match class.trim_end_matches("Fast") {
        _ if config["add_prefix_space"] == true || config["add_bos_token"] == true => {
            return Err("`add_prefix_space` and `add_bos_token` need a tokenizer.json".into());
        }
        "Qwen2Tokenizer" => (QWEN2_PATTERN, true),
        "GPT2Tokenizer" => (GPT2_PATTERN, false),
        _ => return Err(format!("the tokenizer class {class} needs a tokenizer.json").into()),
    };
    let vocab: Vocab = serde_json::from_str(vocab)?;
    let lines = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let pairs = lines.map(|line| line.split_once(' ').map(|(a, b)| (a.to_owned(), b.to_owned())));
    let merges = pairs.collect::<Option<_>>().ok_or("a line of merges.txt is not two tokens")?;

    let mut added = numbered_in(config)?;
    if added.is_empty() {
        for (token, id) in listed.as_object().into_iter().flatten() {
            let id = serde_json::from_value(id.clone())?;
            added.push((id, AddedToken::from(token, false)));
        }
    }
    let extra = config["additional_special_tokens"].as_array().into_iter().flatten();
    let named = special.iter().map(|(_, token)| token).chain(extra.filter_map(Value::as_str));
    // Both classes have this token unless they are told another.
    for name in named.chain(["<|endoftext|>"]) {
        match added.iter_mut().find(|(_, token)| token.content == name) {
            Some((_, token)) => token.special = true,
            None => added.extend(vocab.get(name).map(|&id| (id, AddedToken::from(name, true)))),
        }
    }
    let mut tokenizer = assemble(vocab, merges, false, pattern, added)?;
    if is_nfc {
        tokenizer.with_normalizer(Some(NFC))?;
    }
    Ok(tokenizer)
}

/// From Kimi's `tiktoken.model`, whose lines are a token in base64 and its rank.
pub fn of_kimi(ranks: &str, config: &Value) -> Result<Tokenizer> {
    let rank = |line: &'_ str| {
        let (token, rank) = line.split_once(' ').ok_or("a line is not a token and its rank")?;
        Ok((spelled(token)?, rank.parse()?))
    };
    let vocab = ranks.lines().filter(|line| !line.is_empty()).map(rank);
    let vocab: Vocab = vocab.collect::<Result<_>>()?;
    let (first, mut added) = (u32::try_from(vocab.len())?, numbered_in(config)?);
    for id in first..first + KIMI_RESERVED {
        if added.iter().all(|(named, _)| *named != id) {
            added.push((id, AddedToken::from(format!("<|reserved_token_{id}|>"), true)));
        }
    }
    of_ranks(vocab, KIMI_PATTERN, added)
}

/// From tokens whose ids are in the order of tiktoken's ranks.
///
/// tiktoken joins the two neighbours that make the token of the lowest rank. So every way to cut
/// a token into two others is a merge, with that token's rank.
pub fn of_ranks(vocab: Vocab, pattern: &str, added: Added) -> Result<Tokenizer> {
    if !(0..=u8::MAX).all(|byte| vocab.contains_key(&char_of_byte(byte).to_string())) {
        return Err("some byte has no token".into());
    }
    let mut tokens = Vec::from_iter(vocab.iter());
    tokens.sort_unstable_by_key(|&(_, id)| id);
    let cuts = tokens
        .into_iter()
        .flat_map(|(token, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges = cuts.filter(|(a, b)| vocab.contains_key(*a) && vocab.contains_key(*b));
    let merges = merges.map(|(a, b)| (a.to_owned(), b.to_owned())).collect();
    assemble(vocab, merges, true, pattern, added)
}

/// A token that is given in base64, in the alphabet of byte-level vocabularies.
pub fn spelled(base64: &str) -> Result<String> {
    let bytes = STANDARD.decode(base64).map_err(|_| "a token is not base64")?;
    if bytes.len() > MAX_TOKEN_BYTES {
        return Err(format!("a token is longer than {MAX_TOKEN_BYTES} bytes").into());
    }
    Ok(bytes.into_iter().map(char_of_byte).collect())
}

fn assemble(
    mut vocab: Vocab,
    merges: Merges,
    takes_whole_words: bool,
    pattern: &str,
    added: Added,
) -> Result<Tokenizer> {
    // The library gives an added token the next free id, unless the vocabulary has one for it.
    for (id, token) in &added {
        if *vocab.entry(token.content.clone()).or_insert(*id) != *id {
            return Err(format!("the token {} has two ids", token.content).into());
        }
    }
    let model = BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(takes_whole_words);
    let mut tokenizer = Tokenizer::new(model.build()?);
    let steps = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
    ]});
    let steps: PreTokenizerWrapper =
        serde_json::from_value(steps).map_err(|_| "its pattern is not a regular expression")?;
    tokenizer.with_pre_tokenizer(Some(steps)).with_decoder(Some(ByteLevel::default()));
    tokenizer.add_tokens(added.into_iter().map(|(_, token)| token))?;
    Ok(tokenizer)
}
