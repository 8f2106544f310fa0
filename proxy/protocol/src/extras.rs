//! The fields of a delta or a tool call that have no name here, such as `refusal` or `audio`.
//!
//! They are taken to come in pieces, which add up as OpenAI's clients add them.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

/// Fields that describe a chunk, and are no part of the answer. Servers put them in every one.
const ANNOTATIONS: [&str; 9] =
    ["obfuscation", "padding", "token_ids", "token_id", "index", "id", "type", "name", "channel"];

/// Only the fields that say something. Nearly every delta has none, and then nothing is allocated.
#[derive(Clone, Default)]
pub struct Extras(Option<Box<Map<String, Value>>>);

impl Extras {
    /// Whether a field is one that belongs here.
    pub fn takes(name: &str, value: &Value) -> bool {
        !(is_annotation(name) || is_empty(value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(|fields| fields.is_empty())
    }

    /// Whether any has text or items. A number or a boolean can't be half delivered.
    pub fn has_content(&self) -> bool {
        self.0.as_ref().is_some_and(|fields| fields.values().any(has_content))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.0.iter().flat_map(|fields| fields.iter())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.as_ref().is_some_and(|fields| fields.contains_key(name))
    }

    pub fn fields_mut(&mut self) -> Option<&mut Map<String, Value>> {
        self.0.as_deref_mut()
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        self.0.as_deref().map_or(0, size_of_fields)
    }

    pub fn set(&mut self, name: &str, text: &str) {
        self.0.get_or_insert_default().insert(name.to_owned(), text.into());
    }

    /// Adds `inner` as the field `name`.
    pub fn nest(&mut self, name: &str, inner: Self) {
        if let Some(inner) = inner.0 {
            self.0.get_or_insert_default().insert(name.to_owned(), Value::Object(*inner));
        }
    }

    /// Adds the pieces that came next.
    pub fn append(&mut self, more: &Self) {
        if let Some(more) = &more.0 {
            append(self.0.get_or_insert_default(), more);
        }
    }

    /// Adds its fields to those of a delta or a call that is being written.
    pub fn write_into(&self, fields: &mut Map<String, Value>) {
        if let Some(own) = &self.0 {
            append(fields, own);
        }
    }
}

pub(crate) fn is_annotation(name: &str) -> bool {
    ANNOTATIONS.contains(&name)
}

/// Whether it is one of the ways in which servers say "none".
pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_empty),
        Value::Bool(true) | Value::Number(_) => false,
    }
}

fn has_content(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().any(has_content),
        _ => (value.is_string() || value.is_array()) && !is_empty(value),
    }
}

/// Its depth is bounded by the JSON parser's own limit.
fn append(whole: &mut Map<String, Value>, more: &Map<String, Value>) {
    for (name, value) in more {
        match (whole.entry(name).or_insert(Value::Null), value) {
            (_, Value::Null) => {}
            (Value::String(text), Value::String(more)) => text.push_str(more),
            (Value::Array(items), Value::Array(more)) => items.extend_from_slice(more),
            (Value::Object(fields), Value::Object(more)) => append(fields, more),
            (so_far, value) => *so_far = value.clone(),
        }
    }
}

fn size_of_fields(fields: &Map<String, Value>) -> usize {
    fields.iter().map(|(name, value)| name.len() + size_of_value(value)).sum()
}

fn size_of_value(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(|it| size_of::<Value>() + size_of_value(it)).sum(),
        Value::Object(fields) => size_of_fields(fields),
        Value::Null | Value::Bool(_) | Value::Number(_) => 0,
    }
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Deserialize<'de> for Extras {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Extras {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(Name(name)) = map.next_key()? {
            if is_annotation(&name) {
                map.next_value::<IgnoredAny>()?;
            } else if let Some(value) = Some(map.next_value()?).filter(|value| !is_empty(value)) {
                self.0.get_or_insert_default().insert(name.into_owned(), value);
            }
        }
        Ok(self)
    }
}
