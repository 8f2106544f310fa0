//! Which parts of JSON a grammar leaves to the model: strings on which the schema sets no condition.

use std::collections::HashSet;
use std::ops::Range;

use plumbline_protocol::json::RequestJson;
use serde_json::Value;

/// Keywords that say nothing of what a value may be.
const ANNOTATIONS: [&str; 4] = ["description", "title", "default", "examples"];

/// The keys whose strings are free. A name counts only if it is so in every schema that has it.
#[derive(Default)]
pub struct FreeKeys {
    plain: HashSet<String>,
    bound: HashSet<String>,
    is_any_object: bool,
}

impl FreeKeys {
    pub fn of(request: &RequestJson) -> Self {
        let [format, tools] =
            ["response_format", "tools"].map(|it| request.get::<Value>(it).unwrap_or_default());
        let mut keys = Self {
            is_any_object: format["type"] == "json_object" && format.get("schema").is_none(),
            ..Self::default()
        };
        keys.collect(&format);
        keys.collect(&tools);
        keys
    }

    fn collect(&mut self, schema: &Value) {
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            let names = if is_plain(property) { &mut self.plain } else { &mut self.bound };
            names.insert(name.clone());
        }
        match schema {
            Value::Object(parts) => parts.values().for_each(|part| self.collect(part)),
            Value::Array(parts) => parts.iter().for_each(|part| self.collect(part)),
            _ => {}
        }
    }

    pub fn contains(&self, key: &str) -> bool {
        (self.is_any_object || self.plain.contains(key)) && !self.bound.contains(key)
    }

    /// The insides of the free strings in `text`, from `start` on. It may stop anywhere.
    pub fn spans(&self, text: &[u8], start: usize) -> Vec<Range<usize>> {
        let (mut spans, mut at) = (Vec::new(), start);
        // For each open bracket: whether it is an array's, and whether its latest key is free.
        let mut open: Vec<(bool, bool)> = Vec::new();
        let mut follows_colon = false;
        while let Some(&byte) = text.get(at) {
            at += 1;
            match (byte, open.last_mut()) {
                (b'{' | b'[', outer) => {
                    let is_free = outer.is_some_and(|outer| outer.1);
                    open.push((byte == b'[', is_free));
                }
                (b'}' | b']', _) => drop(open.pop()),
                (b'"', Some((is_array, is_free))) => {
                    let inside = at..string_end(text, at);
                    at = inside.end + 1;
                    match *is_array || follows_colon {
                        true => spans.extend(is_free.then_some(inside)),
                        false => {
                            *is_free =
                                str::from_utf8(&text[inside]).is_ok_and(|key| self.contains(key))
                        }
                    }
                }
                _ => {}
            }
            follows_colon = byte == b':' || (follows_colon && byte.is_ascii_whitespace());
        }
        spans
    }
}

fn string_end(text: &[u8], mut at: usize) -> usize {
    while let Some(&byte) = text.get(at).filter(|&&byte| byte != b'"') {
        at += if byte == b'\\' { 2 } else { 1 };
    }
    at.min(text.len())
}

fn is_plain(schema: &Value) -> bool {
    let has_only = |other: &str| {
        let mut keys = schema.as_object().into_iter().flat_map(|schema| schema.keys());
        keys.all(|key| key == "type" || key == other || ANNOTATIONS.contains(&key.as_str()))
    };
    match schema["type"].as_str() {
        Some("string") => has_only("type"),
        Some("array") => has_only("items") && is_plain(&schema["items"]),
        _ => false,
    }
}

/// Whether every grammar lets a free string go on with this token. Where it would end the string or
/// begin an escape, that depends on the schema.
pub fn is_always_allowed(spelling: &[u8]) -> bool {
    !spelling.iter().any(|&byte| byte == b'"' || byte == b'\\' || byte.is_ascii_control())
}

/// Whether a server may hold calls to their schemas, though the request doesn't force one.
pub fn has_strict_tools(request: &RequestJson) -> bool {
    let tools: Vec<Value> = request.get("tools").unwrap_or_default();
    tools.iter().any(|tool| tool["function"]["strict"] == true)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_strings_without_conditions_are_free() {
        let string = json!({"type": "string", "description": "Any."});
        let schema = json!({"properties": {
            "note": string,
            "tags": {"type": "array", "items": string},
            "unit": {"type": "string", "enum": ["C"]},
            "id": string,
            "inner": {"properties": {"id": {"type": "string", "maxLength": 3}, "note": string}},
        }});
        let keys = FreeKeys::of(&RequestJson::from_value(
            &json!({"response_format": {"json_schema": {"schema": schema}}}),
        ));
        let text = r#"{"unit": "C", "note" : "a \"b\": {", "tags": ["x", "y"], "id": "7", "inner": {"note": "cut\"#;
        let free: Vec<_> =
            keys.spans(text.as_bytes(), 0).into_iter().map(|span| &text[span]).collect();
        assert_eq!(free, [r#"a \"b\": {"#, "x", "y", "cut\\"]);
    }
}
