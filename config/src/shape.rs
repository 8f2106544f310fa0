//! The JSON schema, generated from the types. The reader walks it too, to know which keys belong
//! where and which hold secrets.

use std::sync::LazyLock;
use std::time::Duration;

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Config, values};

static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    // Editors' TOML plugins know draft 7 best.
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let generator = settings.with_transform(RecursiveTransform(fit_to_toml)).into_generator();
    generator.into_root_schema_for::<Config>().to_value()
});

impl Config {
    /// The file's JSON schema.
    pub fn json_schema() -> &'static Value {
        &SCHEMA
    }
}

/// TOML has no null, and a default is shown as it would be written.
fn fit_to_toml(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else { return };
    if let Some([Value::Object(some), none]) = schema.get("anyOf").and_then(as_slice)
        && none["type"] == "null"
    {
        let some = some.clone();
        schema.shift_remove("anyOf");
        for (keyword, value) in some {
            schema.entry(keyword).or_insert(value);
        }
    }
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
        if let [only] = &types[..] {
            let only = only.clone();
            schema.insert("type".into(), only);
        }
    }
    if let Some(Value::Array(choices)) = schema.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if let Some(Value::String(text)) = schema.get_mut("description") {
        *text = Vec::from_iter(text.split("\n\n").map(|part| part.replace('\n', " "))).join("\n\n");
    }
    // These name Rust's number types.
    schema.shift_remove("format");
    let is_text = schema.get("type").is_some_and(|name| name == "string");
    if let Some(default) = schema.shift_remove("default").and_then(|it| as_written(it, is_text)) {
        schema.insert("default".into(), default);
    }
}

fn as_written(default: Value, is_text: bool) -> Option<Value> {
    match default {
        Value::Number(bytes) if is_text => Some(values::size_text(bytes.as_u64()?).into()),
        Value::Object(_) => Some(values::time_text(Duration::deserialize(default).ok()?).into()),
        Value::Array(items) if items.is_empty() => None,
        other => Some(other).filter(|other| !other.is_null()),
    }
}

fn as_slice(array: &Value) -> Option<&[Value]> {
    array.as_array().map(Vec::as_slice)
}

/// What may stand at one place in the file.
#[derive(Clone, Copy)]
pub(crate) struct Shape(&'static Value);

impl Shape {
    pub fn root() -> Self {
        Self(&SCHEMA)
    }

    /// Whether it is a table of known keys.
    pub fn is_section(self) -> bool {
        self.0["type"] == "object" && self.0["additionalProperties"] == false
    }

    pub fn keys(self) -> impl Iterator<Item = (&'static str, Self)> {
        let keys = self.0["properties"].as_object().into_iter().flat_map(Map::iter);
        keys.map(|(name, shape)| (name.as_str(), Self(shape)))
    }

    pub fn key(self, name: &str) -> Option<Self> {
        self.0["properties"].get(name).map(Self)
    }

    pub fn required_keys(self) -> impl Iterator<Item = &'static str> {
        as_slice(&self.0["required"]).into_iter().flatten().filter_map(Value::as_str)
    }

    /// The shape of its items, if it is a list.
    pub fn item(self) -> Option<Self> {
        self.0.get("items").map(Self)
    }

    /// Its own shape, or its items'.
    pub fn one(self) -> Self {
        self.item().unwrap_or(self)
    }

    /// The name of one of [`values`]' types.
    pub fn title(self) -> Option<&'static str> {
        self.0["title"].as_str()
    }

    pub fn is_secret(self) -> bool {
        self.one().title() == Some(values::SECRET)
    }

    /// Whether it is a secret that may have a name.
    pub fn takes_name(self) -> bool {
        let forms = as_slice(&self.0["anyOf"]).unwrap_or_default();
        forms.iter().any(|form| form["properties"].get("name").is_some())
    }

    pub fn json_type(self) -> Option<&'static str> {
        self.0["type"].as_str()
    }

    /// The words that it can be, if it is one of a few.
    pub fn choices(self) -> Vec<&'static str> {
        let variants = as_slice(&self.0["oneOf"]).unwrap_or(std::slice::from_ref(self.0));
        let words = variants.iter().flat_map(|variant| {
            variant.get("const").into_iter().chain(as_slice(&variant["enum"]).unwrap_or_default())
        });
        words.filter_map(Value::as_str).collect()
    }

    pub fn example(self) -> Option<&'static Value> {
        self.0.get("default").or_else(|| self.0["examples"].get(0))
    }

    pub fn range(self) -> (Option<i64>, Option<i64>) {
        (self.0["minimum"].as_i64(), self.0["maximum"].as_i64())
    }

    /// Every key at or below it, with the sections that lead there. Nearer ones come first.
    pub fn descendants(self) -> Vec<(Vec<&'static str>, Self)> {
        let mut found = Vec::from_iter(self.keys().map(|(name, shape)| (vec![name], shape)));
        let mut next = 0;
        while let Some((path, shape)) = found.get(next).cloned() {
            let keys = shape.one().keys();
            found.extend(keys.map(|(name, shape)| ([&path[..], &[name]].concat(), shape)));
            next += 1;
        }
        found
    }
}
