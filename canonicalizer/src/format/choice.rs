//! Tells from a checkpoint's files how its prompts are made.

use super::deepseek::Version;
use super::{Format, Mistral, harmony};
use crate::canonicalizer::Configs;
use crate::tokenizer::{self, Tekken};
use crate::{Error, ModelFiles, Tokenizer, chat};

/// The start of each architecture's name, and its `model_type`, whose prompts are code alone.
const UNKNOWN: [(&str, &str); 3] =
    [("KimiK3For", "kimi_k3"), ("MoonshotKimiaFor", "kimi_audio"), ("InklingFor", "inkling")];
const DEEPSEEK: [(&str, &str, Version); 3] = [
    ("DeepseekV32For", "deepseek_v32", Version::V32),
    ("DeepseekV4For", "deepseek_v4", Version::V4),
    ("DeepseekV41For", "deepseek_v41", Version::V41),
];
/// vLLM takes Mistral's own tokenizer if a checkpoint has weights in Mistral's own layout.
const MISTRAL_WEIGHTS: [&str; 2] =
    ["consolidated.safetensors", "consolidated.safetensors.index.json"];
const SENTENCEPIECE_VERSIONS: [&str; 5] = ["v1", "v2", "v3", "v7", "v7m1"];

pub enum Choice {
    Template,
    Format(Format),
    /// With what makes its prompts.
    Unknown(String),
}

/// The model's `tekken.json`, unless a fine-tune with another chat format merely kept the file.
pub fn own_tekken(files: &ModelFiles, configs: &Configs) -> Result<Option<Tekken>, Error> {
    let Some(tekken) = Tekken::read(files)? else { return Ok(None) };
    let has_other_format = chat::own_template(files, configs)?
        .is_some_and(|it| !it.contains("[INST]"))
        && has_any(files, [tokenizer::FILE])?
        && !has_any(files, MISTRAL_WEIGHTS)?;
    Ok((!has_other_format).then_some(tekken))
}

pub fn choose(
    files: &ModelFiles,
    configs: &Configs,
    tekken: Option<&Tekken>,
    tokenizer: &Tokenizer,
) -> Result<Choice, Error> {
    if let Some(tekken) = tekken {
        return Ok(Mistral::of(tekken)
            .map(Format::Mistral)
            .map_or_else(Choice::Unknown, Choice::Format));
    }
    let architecture = configs.model["architectures"][0].as_str().unwrap_or_default();
    let model_type = configs.model["model_type"].as_str().unwrap_or_default();
    let is = |start, name| architecture.starts_with(start) || model_type == name;
    if model_type == "gpt_oss" && harmony::fits(tokenizer) {
        return Ok(Choice::Format(Format::Harmony));
    }
    // A release may keep its predecessor's `model_type`, so the architecture comes first.
    let by_architecture = DEEPSEEK.iter().find(|(start, ..)| architecture.starts_with(start));
    if let Some((.., version)) = by_architecture.or(DEEPSEEK.iter().find(|it| it.1 == model_type)) {
        return Ok(Choice::Format(Format::DeepSeek(*version)));
    }
    let release = model_type.strip_prefix("deepseek_v").unwrap_or_default();
    if release.starts_with(|digit| ('4'..='9').contains(&digit))
        || UNKNOWN.into_iter().any(|(start, name)| is(start, name))
    {
        let name = if architecture.is_empty() { model_type } else { architecture };
        return Ok(Choice::Unknown(format!("{name} has an encoder of its own")));
    }
    if matches!(model_type, "mistral" | "mixtral")
        && has_any(files, MISTRAL_WEIGHTS)?
        && has_any(files, SENTENCEPIECE_VERSIONS.map(|it| format!("tokenizer.model.{it}")))?
    {
        return Ok(Choice::Unknown("it has Mistral's SentencePiece encoder".into()));
    }
    Ok(match chat::python_tokenizer(files, configs)? {
        Some((file, code))
            if code.contains("def apply_chat_template")
                && !tokenizer::is_kimi(&configs.tokenizer) =>
        {
            Choice::Unknown(format!("{file} makes its prompts in Python"))
        }
        _ => Choice::Template,
    })
}

/// Downloads none of them.
fn has_any(files: &ModelFiles, names: impl IntoIterator<Item: AsRef<str>>) -> Result<bool, Error> {
    for name in names {
        if files.size(name.as_ref())?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}
