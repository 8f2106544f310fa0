//! A processor's settings: its files, then a request's `mm_processor_kwargs`.

use serde_json::{Map, Value};

use crate::Error;

/// Far above any real setting, and far below where floats stop counting exactly.
const MAX_SETTING: f64 = (1u64 << 32) as f64;

/// Values by name, with those of nested objects under names such as `size.longest_edge`.
#[derive(Clone, Default)]
pub struct Config(Map<String, Value>);

impl Config {
    /// Adds settings, which win over earlier ones. A null says nothing.
    pub fn with(mut self, settings: &Value) -> Self {
        let given =
            settings.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        for (name, value) in given {
            if name == "size" && value.is_object() {
                // Qwen's two older names for the same bounds win only over a `size` beside them.
                for older in ["min_pixels", "max_pixels"] {
                    self.0.extend([(older.to_owned(), settings[older].clone())]);
                }
            }
            let nested = value.as_object().into_iter().flatten();
            self.0.extend(nested.map(|(key, value)| (format!("{name}.{key}"), value.clone())));
            self.0.insert(name.clone(), value.clone());
        }
        self
    }

    pub fn without(mut self, names: &[&str]) -> Self {
        self.0.retain(|name, _| !names.contains(&name.as_str()));
        self
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool, Error> {
        self.get(name).map_or(Some(default), Value::as_bool).ok_or_else(|| invalid(name))
    }

    /// A positive whole number. Processors compute in floats, so it is given as one.
    pub fn number(&self, name: &str, default: f64) -> Result<f64, Error> {
        self.get(name).map_or(Some(default), positive).ok_or_else(|| invalid(name))
    }
}

pub fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|number| (1.0..=MAX_SETTING).contains(number) && number.fract() == 0.0)
}

pub fn invalid(name: &str) -> Error {
    Error::Image(format!("the processor's setting `{name}` is invalid or unsupported"))
}
