//! `config.json`, read a key at a time so that every complaint names its key.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// Far above any real width or vocabulary, and low enough that products of two can't overflow.
const MAX_SIZE: usize = 1 << 24;
/// Far above any real number of layers or experts.
const MAX_COUNT: usize = 4096;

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

    /// A number of layers or experts.
    pub fn count(&self, key: &str) -> Result<usize> {
        within(key, self.required(key)?, MAX_COUNT)
    }

    /// The same, from a key that has either one number or a list with one for each layer.
    pub fn count_in_layer(&self, key: &str, layer: usize) -> Result<usize> {
        if !self.0.get(key).is_some_and(Value::is_array) {
            return self.count(key);
        }
        let count = self.required::<Vec<usize>>(key)?.get(layer).copied();
        within(key, count.ok_or_else(|| missing(&format!("{key}[{layer}]")))?, MAX_COUNT)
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
            Some(value) if !value.is_null() && !implemented.contains(value) => {
                Err(unsupported(key, value))
            }
            _ => Ok(()),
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
