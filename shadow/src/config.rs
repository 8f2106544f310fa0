//! `config.json`, read a key at a time so that every complaint names its key.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// Far above any real width or vocabulary, and low enough that products of two can't overflow.
const MAX_SIZE: usize = 1 << 24;
/// Far above any real number of layers, experts or heads.
const MAX_COUNT: usize = 4096;

/// Both are one setting, under its names in transformers 4 and 5.
const ROPE_KEYS: [&str; 2] = ["rope_scaling", "rope_parameters"];

#[derive(Clone, Default)]
pub struct Config(Map<String, Value>);

impl Config {
    pub fn new(json: Value) -> Result<Self> {
        match json {
            Value::Object(keys) => Ok(Self(keys)),
            _ => Err(Error::Config("not a JSON object".into())),
        }
    }

    /// Fills in the keys that are absent. As in transformers, a `null` is not absent.
    pub fn with_defaults(&self, defaults: Value) -> Result<Self> {
        let mut config = Self::new(defaults)?;
        config.0.extend(self.0.clone());
        Ok(config)
    }

    /// Sets these keys, whatever they were.
    pub fn with(&self, values: Value) -> Result<Self> {
        let mut config = self.clone();
        config.0.extend(Self::new(values)?.0);
        Ok(config)
    }

    pub fn without(&self, key: &str) -> Self {
        let mut config = self.clone();
        config.0.remove(key);
        config
    }

    /// For keys that transformers fills in when they are `null` too.
    pub fn without_nulls(&self) -> Self {
        Self(self.0.clone().into_iter().filter(|(_, value)| !value.is_null()).collect())
    }

    /// The config of the language model, which is this one unless it has a `text_config`.
    pub fn text(&self) -> Result<Self> {
        let Some(text) = self.section("text_config")? else { return Ok(self.clone()) };
        const TIED: &str = "tie_word_embeddings";
        text.with(serde_json::json!({TIED: self.flag(TIED)? || text.flag(TIED)?}))
    }

    /// Changes it as vLLM's `--hf-overrides` does.
    pub fn apply_overrides(&mut self, overrides: &Map<String, Value>) {
        apply_overrides(&mut self.0, overrides, false);
    }

    /// A value, unless it is absent or `null`.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value)
            .map_err(|error| Error::Config(format!("`{key}`: {error}")))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| missing(key))
    }

    /// A switch that is off unless it is set.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.optional(key)?.map(|size| within(key, size, MAX_SIZE)).transpose()
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| missing(key))
    }

    /// A number of layers, experts or heads, or the width of a head.
    pub fn count(&self, key: &str) -> Result<usize> {
        self.count_up_to(key, MAX_COUNT)
    }

    pub fn count_up_to(&self, key: &str, max: usize) -> Result<usize> {
        within(key, self.required(key)?, max)
    }

    /// The same, from a key that has either one number or a list with one for each layer.
    pub fn count_in_layer(&self, key: &str, layer: usize) -> Result<usize> {
        within(key, self.size_in_layer(key, layer)?, MAX_COUNT)
    }

    pub fn size_in_layer(&self, key: &str, layer: usize) -> Result<usize> {
        if !self.0.get(key).is_some_and(Value::is_array) {
            return self.size(key);
        }
        within(key, self.entry(key, layer)?.ok_or_else(|| missing(key))?, MAX_SIZE)
    }

    /// A layer's entry in a list, unless the list is absent or `null`.
    pub fn entry<T: DeserializeOwned>(&self, key: &str, layer: usize) -> Result<Option<T>> {
        let entry = match self.0.get(key) {
            None | Some(Value::Null) => return Ok(None),
            Some(list) => list.get(layer),
        };
        let short = || Error::Config(format!("`{key}` needs one entry for each layer"));
        let entry = T::deserialize(entry.ok_or_else(short)?);
        entry.map(Some).map_err(|error| Error::Config(format!("`{key}`: {error}")))
    }

    /// The same, where the list may be a string with a letter for each layer.
    pub fn letter_or_entry(&self, key: &str, layer: usize) -> Result<Option<String>> {
        match self.0.get(key).and_then(|letters| letters.as_str()?.chars().nth(layer)) {
            Some(letter) => Ok(Some(letter.into())),
            None => self.entry(key, layer),
        }
    }

    pub fn positive(&self, key: &str) -> Result<f64> {
        match self.required(key)? {
            number if number > 0.0 => Ok(number),
            number => Err(Error::Config(format!("`{key}` is {number}, but must be positive"))),
        }
    }

    /// A nested object, unless it is absent, `null` or empty.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.optional(key)?.filter(|keys: &Map<_, _>| !keys.is_empty()).map(Self))
    }

    /// Refuses a key that is set to anything but one of the `implemented` values.
    pub fn allow_only(&self, key: &str, implemented: &[Value]) -> Result<()> {
        match self.0.get(key) {
            Some(value) if !value.is_null() && !implemented.iter().any(|it| same(it, value)) => {
                Err(unsupported(key, value))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a section that has any but the `implemented` keys.
    pub fn allow_only_keys(&self, section: &str, implemented: &[&str]) -> Result<()> {
        match self.0.iter().find(|(key, _)| !implemented.contains(&key.as_str())) {
            Some((key, value)) => Err(unsupported(&format!("{section}.{key}"), value)),
            None => Ok(()),
        }
    }
}

fn same(a: &Value, b: &Value) -> bool {
    a == b || (a.is_number() && a.as_f64() == b.as_f64())
}

/// The config of a part of the model is changed key by key, at any depth. Any other value at the
/// top is replaced whole.
fn apply_overrides(config: &mut Map<String, Value>, overrides: &Map<String, Value>, nested: bool) {
    for (key, value) in overrides {
        if ROPE_KEYS.contains(&key.as_str()) {
            let old = ROPE_KEYS
                .map(|key| config.remove(key))
                .into_iter()
                .flatten()
                .find(Value::is_object);
            // The base belongs to the model, whichever of its keys it was kept under.
            for kept in ["rope_theta", "partial_rotary_factor"] {
                config.extend(
                    old.as_ref().and_then(|old| Some((kept.into(), old.get(kept)?.clone()))),
                );
            }
            config.extend(old.map(|old| (key.clone(), old)));
        }
        let merges = nested || (key.ends_with("_config") && key != "quantization_config");
        match (config.get_mut(key), value) {
            (Some(Value::Object(part)), Value::Object(overrides)) if merges => {
                apply_overrides(part, overrides, true);
            }
            _ => drop(config.insert(key.clone(), value.clone())),
        }
    }
}

pub fn unsupported(key: &str, value: impl Display) -> Error {
    Error::Config(format!("`{key}` is {value}, which the reference does not implement"))
}

fn missing(key: &str) -> Error {
    Error::Config(format!("`{key}` is missing"))
}

fn within(key: &str, number: usize, max: usize) -> Result<usize> {
    if (1..=max).contains(&number) {
        Ok(number)
    } else {
        Err(Error::Config(format!("`{key}` is {number}, but must be from 1 to {max}")))
    }
}
