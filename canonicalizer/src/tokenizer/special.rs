//! Special tokens by name, such as `bos_token`: the variables that transformers gives a template.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{Error, ModelFiles};

const NAMES: [&str; 4] = ["bos_token", "eos_token", "unk_token", "pad_token"];
const END: &str = "<|endoftext|>";
/// What tokenizer classes assume for [`NAMES`] where a config is silent.
const CLASS_DEFAULTS: [(&str, [&str; 4]); 5] = [
    ("LlamaTokenizer", ["<s>", "</s>", "<unk>", ""]),
    ("GemmaTokenizer", ["<bos>", "<eos>", "<unk>", "<pad>"]),
    ("Qwen2Tokenizer", ["", END, END, END]),
    ("GPT2Tokenizer", [END, END, END, ""]),
    ("GPTNeoXTokenizer", [END, END, END, "<|padding|>"]),
];

pub struct SpecialTokens(BTreeMap<String, String>);

impl SpecialTokens {
    /// `config` is `tokenizer_config.json`.
    pub fn load(files: &ModelFiles, config: &Value) -> Result<Self, Error> {
        let class = config["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast");
        let defaults = CLASS_DEFAULTS.iter().filter(|(name, _)| *name == class);
        let defaults = defaults.flat_map(|(_, tokens)| NAMES.iter().zip(tokens));
        let defaults = defaults.filter(|(_, token)| !token.is_empty());
        let mut tokens =
            Self(defaults.map(|(name, token)| (name.to_string(), token.to_string())).collect());
        tokens.add(config);
        // The older file counts only beside a config of its own age.
        if config.get("added_tokens_decoder").is_none() {
            tokens.add(&files.json("special_tokens_map.json")?.unwrap_or_default());
        }
        Ok(tokens)
    }

    fn add(&mut self, config: &Value) {
        let own =
            config.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
        let extra = config["extra_special_tokens"].as_object().into_iter().flatten();
        for (name, token) in own.chain(extra) {
            match token.as_str().or(token["content"].as_str()) {
                Some(token) => self.0.insert(name.clone(), token.to_owned()),
                None => self.0.remove(name),
            };
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, token)| (name.as_str(), token.as_str()))
    }
}
