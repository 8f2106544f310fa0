//! What a rescue has to write again, because the client has it.

use std::collections::{HashMap, VecDeque};

use plumbline_protocol::extras::{self, Extras};
use serde_json::{Map, Value};

use super::Diverged;

/// Text that is expected again.
pub struct Owed {
    pub text: String,
    matched: usize,
    /// From here on it is trailing whitespace, which the new text needn't repeat exactly.
    required: usize,
}

impl Owed {
    pub fn new(text: &str) -> Self {
        let text = if text.trim().is_empty() { text } else { text.trim_start() };
        Self { text: text.to_owned(), matched: 0, required: text.trim_end().len() }
    }

    pub fn exactly(text: &str) -> Self {
        Self { text: text.to_owned(), matched: 0, required: text.len() }
    }

    pub fn is_settled(&self) -> bool {
        self.matched >= self.required
    }

    pub fn remove(&mut self, new: &mut String) -> Result<(), Diverged> {
        // One parser strips the whitespace that a passage begins with, and the next keeps it.
        if self.matched == 0 && self.text.starts_with(|c: char| !c.is_whitespace()) {
            new.drain(..new.len() - new.trim_start().len());
        }
        let rest = &self.text[self.matched..];
        let same = rest.chars().zip(new.chars()).take_while(|(old, new)| old == new);
        let length: usize = same.map(|(c, _)| c.len_utf8()).sum();
        new.drain(..length);
        self.matched += length;
        if !new.is_empty() && self.matched < self.text.len() {
            if !self.is_settled() {
                return Err(Diverged);
            }
            // The client has other whitespace here already, and needs no space on top of it.
            new.drain(..new.len() - new.trim_start_matches(' ').len());
            self.matched = self.text.len();
        }
        Ok(())
    }
}

/// The same for fields that we don't know. Each is dropped once all of it has come again.
pub struct OwedFields(HashMap<String, OwedField>);

enum OwedField {
    Text(Owed),
    Items(VecDeque<Value>),
    Fields(OwedFields),
}

impl OwedFields {
    pub fn new(extras: &Extras) -> Self {
        Self::of(extras.iter())
    }

    fn of<'a>(fields: impl Iterator<Item = (&'a String, &'a Value)>) -> Self {
        let field = |(name, value): (&String, &Value)| {
            let owed = match value {
                Value::String(text) => OwedField::Text(Owed::exactly(text)),
                Value::Array(items) => OwedField::Items(items.clone().into()),
                Value::Object(fields) => OwedField::Fields(Self::of(fields.iter())),
                Value::Null | Value::Bool(_) | Value::Number(_) => return None,
            };
            (!owed.is_settled()).then(|| (name.clone(), owed))
        };
        Self(fields.filter_map(field).collect())
    }

    pub fn is_settled(&self) -> bool {
        self.0.is_empty()
    }

    pub fn remove(&mut self, new: &mut Extras) -> Result<(), Diverged> {
        new.fields_mut().map_or(Ok(()), |fields| self.remove_from(fields))
    }

    fn remove_from(&mut self, new: &mut Map<String, Value>) -> Result<(), Diverged> {
        let mut result = Ok(());
        new.retain(|name, value| {
            let Some(owed) = self.0.get_mut(name) else { return true };
            if owed.remove(value).is_err() {
                result = Err(Diverged);
            } else if owed.is_settled() {
                self.0.remove(name);
            }
            !extras::is_empty(value)
        });
        result
    }
}

impl OwedField {
    fn is_settled(&self) -> bool {
        match self {
            Self::Text(text) => text.is_settled(),
            Self::Items(items) => items.is_empty(),
            Self::Fields(fields) => fields.is_settled(),
        }
    }

    fn remove(&mut self, new: &mut Value) -> Result<(), Diverged> {
        match (self, new) {
            (_, Value::Null) => Ok(()),
            (Self::Text(owed), Value::String(new)) => owed.remove(new),
            (Self::Fields(owed), Value::Object(new)) => owed.remove_from(new),
            (Self::Items(owed), Value::Array(new)) => {
                let count = owed.len().min(new.len());
                if owed.drain(..count).eq(new.drain(..count)) { Ok(()) } else { Err(Diverged) }
            }
            _ => Err(Diverged),
        }
    }
}
