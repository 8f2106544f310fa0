//! The tokens that a model's other files add to its `tokenizer.json`, as transformers reads them.

use std::collections::BTreeMap;

use serde_json::Value;
use tokenizers::{AddedToken, Result, Tokenizer};

use crate::{Error, ModelFiles};

/// In the order in which they get ids.
const NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const LISTS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];

pub struct ListedTokens {
    /// `tokenizer_config.json`, with `special_tokens_map.json` over it.
    config: Value,
    /// `added_tokens.json`.
    ids: Value,
}

impl ListedTokens {
    /// The two older files count only beside a `config` of their own age.
    pub fn read(files: &ModelFiles, config: &Value) -> std::result::Result<Self, Error> {
        let (mut fields, mut ids) = (config.as_object().cloned().unwrap_or_default(), Value::Null);
        if !fields.contains_key("added_tokens_decoder") {
            if let Some(Value::Object(names)) = files.json("special_tokens_map.json")? {
                fields.extend(names);
            }
            ids = files.json("added_tokens.json")?.unwrap_or_default();
        }
        Ok(Self { config: fields.into(), ids })
    }

    /// A new token takes the next free id, whichever id its file gives it.
    pub fn add_to(&self, tokenizer: &mut Tokenizer) -> Result<()> {
        let shipped = tokenizer.get_added_tokens_decoder();
        let (named, extra) = (self.named(), self.extra());
        let is_in = |tokens: &[AddedToken], text: &str| tokens.iter().any(|it| it.content == text);

        let mut numbered = BTreeMap::from_iter(numbered_in(&self.config)?);
        for (text, id) in self.ids.as_object().into_iter().flatten() {
            let id = serde_json::from_value(id.clone())?;
            if !shipped.contains_key(&id) {
                let is_special = is_in(&named, text) || is_in(&extra, text);
                numbered.insert(id, AddedToken::from(text, is_special));
            }
        }
        let shipped = Vec::from_iter(shipped.into_values());
        let by_text: BTreeMap<_, _> = shipped.iter().map(|it| (&it.content, it)).collect();
        let is_new = |token: &AddedToken| by_text.get(&token.content) != Some(&token);
        let mut added = Vec::from_iter(numbered.into_values().filter(is_new));
        added.iter_mut().for_each(|token| token.special |= is_in(&named, &token.content));
        for token in named.into_iter().chain(extra) {
            if !by_text.contains_key(&token.content) && !is_in(&added, &token.content) {
                added.push(token);
            }
        }
        if !added.is_empty() {
            tokenizer.add_tokens(added)?;
        }
        Ok(())
    }

    fn named(&self) -> Vec<AddedToken> {
        let fields = self.config.as_object().into_iter().flatten();
        let own = fields.filter(|(name, _)| name.ends_with("_token") && !NAMES.contains(&&***name));
        let own = own.chain(self.config[LISTS[0]].as_object().into_iter().flatten());
        let tokens = NAMES.iter().map(|name| &self.config[name]).chain(own.map(|(_, it)| it));
        tokens.filter_map(special).collect()
    }

    fn extra(&self) -> Vec<AddedToken> {
        let list = LISTS.iter().find_map(|name| self.config.get(name));
        list.and_then(Value::as_array).into_iter().flatten().filter_map(special).collect()
    }
}

/// Those of a config's `added_tokens_decoder`, with their ids.
pub fn numbered_in(config: &Value) -> Result<Vec<(u32, AddedToken)>> {
    let token = |(id, token): (&String, &Value)| {
        let token = described(token, token["special"] == true);
        Ok((id.parse()?, token.ok_or("an added token has no `content`")?))
    };
    config["added_tokens_decoder"].as_object().into_iter().flatten().map(token).collect()
}

fn special(token: &Value) -> Option<AddedToken> {
    token.as_str().map(|text| AddedToken::from(text, true)).or_else(|| described(token, true))
}

fn described(token: &Value, is_special: bool) -> Option<AddedToken> {
    let added = AddedToken::from(token["content"].as_str()?, is_special)
        .normalized(token["normalized"].as_bool().unwrap_or(!is_special))
        .lstrip(token["lstrip"] == true)
        .rstrip(token["rstrip"] == true)
        .single_word(token["single_word"] == true);
    Some(added)
}
