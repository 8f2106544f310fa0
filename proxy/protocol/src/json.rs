//! A request body that can be edited field by field.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use plumbline_common::json::Scanner;
use serde::Serialize;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::lax;

/// Real requests have a few dozen fields. The cap keeps a look-up by name cheap.
const MAX_FIELDS: usize = 1024;

const USUAL_FIELDS: usize = 16;

/// A JSON object whose values stay the bytes that the client sent.
///
/// Key order and the spelling of numbers reach the prompt through tool schemas, so a field that
/// isn't edited is never parsed and printed again.
#[derive(Clone, Default)]
pub struct RequestJson {
    /// Shared until one of the copies is edited. A request is copied for each backend, and most never are.
    fields: Arc<Vec<(String, Bytes)>>,
    /// The whole body, until the first edit.
    unedited: Option<Bytes>,
}

impl RequestJson {
    pub fn parse(body: Bytes) -> Option<Self> {
        let (mut scanner, mut fields) = (Scanner::new(&body)?, Vec::with_capacity(USUAL_FIELDS));
        scanner.object(|name, scanner| {
            fields.push((name.to_owned(), body.slice_ref(scanner.value()?.as_bytes())));
            (fields.len() <= MAX_FIELDS).then_some(())
        })?;
        scanner.is_at_end().then_some(())?;
        Some(Self { fields: Arc::new(fields), unedited: Some(body) })
    }

    pub fn from_value(object: &Value) -> Self {
        Self::parse(object.to_string().into()).unwrap_or_default()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|(name, _)| name.as_str())
    }

    /// A field's JSON text, unless it is absent or null.
    pub fn raw(&self, name: &str) -> Option<&Bytes> {
        let (_, value) = self.fields.iter().rfind(|(key, _)| key == name)?;
        (value != "null").then_some(value)
    }

    /// A field's value, if it has the type asked for or [stands for](lax) a value of it.
    pub fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        lax::read(self.raw(name)?)
    }

    /// A field's value, only if it is written as the type asked for, which every server reads alike.
    pub fn get_exact<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        serde_json::from_slice(self.raw(name)?).ok()
    }

    /// Whether a field says anything: clients often send `false`, `0` or `[]` for "unused".
    pub fn uses(&self, name: &str) -> bool {
        self.raw(name).is_some_and(|value| {
            !(matches!(&value[..], b"false" | b"0" | b"[]" | b"{}" | b"\"\"")
                || lax::is_off(name, value))
        })
    }

    /// Writes its numbers and booleans in the one way that every server reads alike.
    pub fn respell(&mut self) {
        for (name, value) in Arc::make_mut(&mut self.fields) {
            if let Some(plain) = lax::respelt(name, value) {
                (*value, self.unedited) = (plain.to_string().into(), None);
            }
        }
    }

    pub fn set(&mut self, name: &str, value: impl Serialize) {
        self.remove(name);
        if let Ok(json) = serde_json::to_vec(&value) {
            Arc::make_mut(&mut self.fields).push((name.to_owned(), json.into()));
            self.unedited = None;
        }
    }

    /// Sets one key of an object-valued field, keeping its others.
    pub fn set_within(&mut self, name: &str, key: &str, value: impl Serialize) {
        let mut object = self.raw(name).cloned().and_then(Self::parse).unwrap_or_default();
        object.set(key, value);
        self.remove(name);
        Arc::make_mut(&mut self.fields).push((name.to_owned(), object.to_bytes()));
        self.unedited = None;
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        if let Some(value) = self.raw(from).cloned() {
            self.retain(|name| name != from && name != to);
            Arc::make_mut(&mut self.fields).push((to.to_owned(), value));
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.retain(|key| key != name);
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        if !self.names().all(&keep) {
            Arc::make_mut(&mut self.fields).retain(|(name, _)| keep(name));
            self.unedited = None;
        }
    }

    /// Whether the answer shows control tokens, so that one in its text may be real or spelt.
    pub fn shows_control_tokens(&self) -> bool {
        self.get("skip_special_tokens") == Some(false)
    }

    pub fn max_tokens(&self) -> Option<u64> {
        self.get("max_completion_tokens").or_else(|| self.get("max_tokens"))
    }

    /// Uses the one spelling that every server takes.
    pub fn set_max_tokens(&mut self, tokens: u64) {
        self.remove("max_completion_tokens");
        self.set("max_tokens", tokens);
    }

    /// Turns this into a request for the first token alone, not streamed.
    pub fn ask_one_token(&mut self) {
        self.retain(|name| {
            !["stream", "stream_options", "n", "best_of", "min_tokens", "stop", "prompt_logprobs"]
                .contains(&name)
        });
        self.set_max_tokens(1);
    }

    /// About how many bytes it has.
    pub fn size(&self) -> usize {
        self.fields.iter().map(|(_, value)| value.len()).sum()
    }

    pub fn to_bytes(&self) -> Bytes {
        if let Some(body) = &self.unedited {
            return body.clone();
        }
        let names: usize = self.names().map(|name| name.len() + r#","":"#.len()).sum();
        let mut body = Vec::with_capacity(self.size() + names + 2);
        body.push(b'{');
        for (position, (name, value)) in self.fields.iter().enumerate() {
            if position > 0 {
                body.push(b',');
            }
            body.extend(Value::from(name.as_str()).to_string().bytes());
            body.push(b':');
            body.extend_from_slice(value);
        }
        body.push(b'}');
        body.into()
    }
}

/// Whether a body that begins as a JSON object stops before that has ended.
pub fn is_truncated(body: &[u8]) -> bool {
    let body = body.trim_ascii();
    // Python writes NaN, at which a parser stops before it could tell.
    let runs_out = || serde_json::from_slice::<IgnoredAny>(body).is_err_and(|error| error.is_eof());
    body.starts_with(b"{") && (!body.ends_with(b"}") || runs_out())
}

/// The fields of an object in an answer, each as JSON that can be written out again.
pub(crate) fn fields(object: &[u8]) -> Option<Vec<(String, &RawValue)>> {
    serde_json::from_slice(object).ok().map(|Fields(fields)| fields)
}

struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Fields(Vec::with_capacity(USUAL_FIELDS)))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            if self.0.len() == MAX_FIELDS {
                return Err(serde::de::Error::custom("too many fields"));
            }
            self.0.push(field);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_leaves_other_fields_as_they_were_spelt() {
        let body = r#"{ "tools": [{"z": 1.0, "a": 1e400}], "kv": {"b": 2}, "n": 2, "n": 3 }"#;
        let mut request = RequestJson::parse(body.into()).unwrap();
        request.remove("absent");
        assert_eq!(request.to_bytes(), body);
        assert_eq!(request.get("n"), Some(3));

        request.remove("n");
        request.set_within("kv", "ids", [1]);
        assert_eq!(
            request.to_bytes(),
            r#"{"tools":[{"z": 1.0, "a": 1e400}],"kv":{"b":2,"ids":[1]}}"#
        );
    }
}
