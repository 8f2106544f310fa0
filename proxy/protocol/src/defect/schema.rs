//! Holds JSON to a schema that a client wrote, at a bounded cost and with nothing fetched.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use foldhash::HashMap;
use jsonschema::{PatternOptions, Validator};
use serde_json::Value;

/// A schema past any of these is not checked. Its nodes are counted with its references followed,
/// so a recursive one is past them too.
const MAX_BYTES: usize = 64 << 10;
const MAX_NODES: usize = 20_000;
const MAX_DEPTH: usize = 64;
const MAX_PATTERNS: usize = 32;
const MAX_PATTERN_BYTES: usize = 256 << 10;
/// The most of a schema's nodes times a value's.
const MAX_WORK: usize = 20_000_000;
/// Agents send the same tools with every request, so what they compile to is kept, up to this weight.
const MAX_CACHED_BYTES: usize = 16 << 20;
/// About how much larger than its text a compiled schema is.
const COMPILED_SIZE: usize = 16;

#[derive(Default)]
struct Cache {
    schemas: HashMap<Box<[u8]>, Option<Arc<Compiled>>>,
    bytes: usize,
}

struct Compiled {
    validator: Validator,
    size: Size,
}

#[derive(Default)]
struct Size {
    nodes: usize,
    patterns: usize,
}

/// False too if the schema can't be checked.
pub fn is_broken_by(schema: &[u8], value: &Value) -> bool {
    compiled(schema).is_some_and(|it| {
        it.size.nodes.saturating_mul(nodes_in(value)) <= MAX_WORK && !it.validator.is_valid(value)
    })
}

fn compiled(schema: &[u8]) -> Option<Arc<Compiled>> {
    static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
    let cache = || CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    if schema.len() > MAX_BYTES {
        return None;
    }
    if let Some(known) = cache().schemas.get(schema) {
        return known.clone();
    }
    let made = compile(schema).map(Arc::new);
    let patterns = made.as_ref().map_or(0, |it| it.size.patterns);
    let weight = schema.len() * COMPILED_SIZE + patterns * MAX_PATTERN_BYTES;
    let mut cache = cache();
    if cache.bytes + weight > MAX_CACHED_BYTES {
        *cache = Cache::default();
    }
    cache.bytes += weight;
    cache.schemas.insert(schema.into(), made.clone());
    made
}

fn compile(schema: &[u8]) -> Option<Compiled> {
    let (schema, mut size): (Value, _) = (serde_json::from_slice(schema).ok()?, Size::default());
    size.add(&schema, &schema, 0)?;
    let linear = PatternOptions::regex().size_limit(MAX_PATTERN_BYTES);
    let options = jsonschema::options().should_validate_formats(false).with_pattern_options(linear);
    Some(Compiled { validator: options.build(&schema).ok()?, size })
}

impl Size {
    /// `None` if it is too large, refers to anything but itself, or has a keyword whose cost it hides.
    fn add(&mut self, root: &Value, node: &Value, depth: usize) -> Option<()> {
        self.nodes += 1;
        if self.nodes > MAX_NODES || self.patterns > MAX_PATTERNS || depth > MAX_DEPTH {
            return None;
        }
        match node {
            Value::Array(items) => items.iter().try_for_each(|it| self.add(root, it, depth + 1)),
            Value::Object(fields) => fields.iter().try_for_each(|(key, value)| {
                self.patterns += match (&**key, value) {
                    ("pattern", Value::String(_)) => 1,
                    ("patternProperties", Value::Object(patterns)) => patterns.len(),
                    _ => 0,
                };
                let value = match (&**key, value) {
                    ("$ref", Value::String(target)) => root.pointer(target.strip_prefix('#')?)?,
                    ("$id" | "id", Value::String(_)) if depth > 0 => return None,
                    ("$dynamicRef" | "$recursiveRef", _) => return None,
                    ("unevaluatedProperties" | "unevaluatedItems", _) => return None,
                    _ => value,
                };
                self.add(root, value, depth + 1)
            }),
            _ => Some(()),
        }
    }
}

fn nodes_in(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(nodes_in).sum(),
        Value::Object(fields) => fields.values().map(nodes_in).sum(),
        // A pattern reads all of it.
        Value::String(text) => text.len() / 64,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn breaks(schema: Value, value: Value) -> bool {
        is_broken_by(schema.to_string().as_bytes(), &value)
    }

    #[test]
    fn local_references_and_patterns_are_followed() {
        let schema = json!({"$defs": {"id": {"type": "string", "pattern": "^a+$"}}, "items": {"$ref": "#/$defs/id"}});
        assert!(!breaks(schema.clone(), json!(["aa"])));
        assert!(breaks(schema, json!(["ab"])));
    }

    #[test]
    fn the_deepest_schema_fits_a_threads_stack() {
        let nested = |inner, wrap: fn(Value) -> Value| (1..MAX_DEPTH).fold(inner, |it, _| wrap(it));
        let schema = nested(json!({"type": "string"}), |it| json!({"items": it}));
        assert!(breaks(schema, nested(json!(1), |it| json!([it]))));
    }

    #[test]
    fn a_schema_whose_cost_has_no_bound_is_not_checked() {
        let level = |n: usize| {
            let next = json!({"$ref": format!("#/$defs/d{}", n + 1)});
            (format!("d{n}"), json!({"anyOf": [next, next]}))
        };
        let mut doubling: serde_json::Map<_, _> = (0..18).map(level).collect();
        doubling.insert("d18".into(), json!({"type": "string"}));
        for schema in [
            json!({"$defs": doubling, "$ref": "#/$defs/d0"}),
            json!({"type": "array", "items": {"$ref": "#"}}),
            json!({"type": "string", "$ref": "http://127.0.0.1:9/schema.json"}),
            json!({"type": "string", "pattern": "(a)\\1"}),
            json!({"type": "no such type"}),
        ] {
            assert!(!breaks(schema, json!(1)));
        }
    }
}
