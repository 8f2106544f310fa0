//! A shorter way through the usual pipeline: split by patterns, spell as bytes, merge.
//!
//! The library spends most of its time copying each word with the offsets of all its bytes, which
//! nobody here reads. This uses the same patterns and the same model on slices of the text.

use plumbline_jinja::is_space;
use serde_json::Value;
use tokenizers::utils::SysRegex;
use tokenizers::{Model, Result};
use unicode_normalization_alignments::{IsNormalized, is_nfc_quick};

use super::bounded;
use super::bytes::char_of_byte;

/// The split that `ByteLevel` makes itself under `use_regex`.
pub const GPT2_PATTERN: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
/// Kimi's tokenizer first cuts a text into so many characters, and then cuts each run of white
/// space, or of anything else, into so many.
const KIMI_TEXT_CHARS: usize = 400_000;
const KIMI_RUN_CHARS: usize = 25_000;

pub struct ByteLevel {
    nfc: bool,
    splits: Vec<Split>,
}

/// Each keeps both what it matches and what lies between.
enum Split {
    Pattern(SysRegex),
    EachDigit,
    KimiLengths,
}

impl ByteLevel {
    /// `None` if the pipeline has a step that is not known here.
    pub fn of(tokenizer: &tokenizers::Tokenizer) -> Option<Self> {
        let normalizer = serde_json::to_value(tokenizer.get_normalizer()).ok()?;
        let normalizers = steps(&normalizer, "normalizers");
        let added = tokenizer.get_added_tokens_decoder();
        let nfc = !normalizers.is_empty();
        if normalizers.iter().any(|step| step["type"] != "NFC")
            || nfc && added.values().any(|token| token.normalized && !is_nfc(&token.content))
        {
            return None;
        }
        let pre_tokenizer = serde_json::to_value(tokenizer.get_pre_tokenizer()).ok()?;
        let (last, earlier) = steps(&pre_tokenizer, "pretokenizers").split_last()?;
        if last["type"] != "ByteLevel" || last["add_prefix_space"] != false {
            return None;
        }
        let mut splits = earlier.iter().map(Split::of).collect::<Option<Vec<_>>>()?;
        if last["use_regex"] == true {
            splits.push(Split::Pattern(SysRegex::new(GPT2_PATTERN).ok()?));
        }
        Some(Self { nfc, splits })
    }

    pub fn cut_as_kimi(&mut self) {
        self.splits.insert(0, Split::KimiLengths);
    }

    /// Whether the normalizer is sure to leave this text as it is.
    pub fn accepts(&self, text: &str) -> bool {
        !self.nfc || is_nfc(text)
    }

    /// Appends the ids of a text that has no added token in it.
    pub fn encode(&self, model: &impl Model, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        let mut spelled = String::new();
        each_word(&self.splits, text, &mut |word| {
            spelled.clear();
            spelled.extend(bounded(word)?.bytes().map(char_of_byte));
            ids.extend(model.tokenize(&spelled)?.iter().map(|token| token.id));
            Ok(())
        })
    }
}

impl Split {
    fn of(step: &Value) -> Option<Self> {
        match step["type"].as_str()? {
            "Digits" if step["individual_digits"] == true => Some(Self::EachDigit),
            "Split" if step["behavior"] == "Isolated" => {
                SysRegex::new(step["pattern"]["Regex"].as_str()?).ok().map(Self::Pattern)
            }
            _ => None,
        }
    }
}

fn each_word(
    splits: &[Split],
    text: &str,
    visit: &mut impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let Some((split, later)) = splits.split_first() else { return visit(text) };
    let mut done = 0;
    let isolate = |(start, end): (usize, usize)| {
        each_word(later, &text[done..start], visit)?;
        done = end;
        each_word(later, &text[start..end], visit)
    };
    match split {
        Split::Pattern(pattern) => pattern.find_iter(text).try_for_each(isolate)?,
        Split::EachDigit => {
            let digits = text.match_indices(char::is_numeric);
            digits.map(|(at, digit)| (at, at + digit.len())).try_for_each(isolate)?;
        }
        Split::KimiLengths if text.len() <= KIMI_RUN_CHARS => {}
        Split::KimiLengths => kimi_cuts(text).map(|at| (at, at)).try_for_each(isolate)?,
    }
    each_word(later, &text[done..], visit)
}

fn kimi_cuts(text: &str) -> impl Iterator<Item = usize> {
    let (mut run, mut in_space) = (0, false);
    text.char_indices().enumerate().filter_map(move |(count, (at, c))| {
        let goes_on = std::mem::replace(&mut in_space, is_space(c)) == in_space;
        let is_cut = count % KIMI_TEXT_CHARS == 0 || goes_on && run == KIMI_RUN_CHARS;
        run = if goes_on && !is_cut { run + 1 } else { 1 };
        is_cut.then_some(at)
    })
}

fn steps<'a>(stage: &'a Value, sequence_key: &str) -> &'a [Value] {
    match stage[sequence_key].as_array() {
        Some(steps) => steps,
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    }
}

fn is_nfc(text: &str) -> bool {
    text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes
}
