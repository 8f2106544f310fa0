//! What must hold for any JSON that this crate reads. `fuzz/` searches for an input where it doesn't.
#![allow(clippy::unwrap_used, clippy::expect_used)]

use serde::de::IgnoredAny;
use serde_json::Value as Json;

use crate::python::Value;
use crate::python::loads::Loader;

/// The reader of Python's JSON agrees with serde_json, but for the numbers that only Python has.
pub fn json(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    let ours = Loader::default().load(text);
    if let Ok(theirs) = serde_json::from_str(text) {
        assert!(is_same(ours.as_ref().unwrap_or_else(|_| panic!("JSON was refused")), &theirs));
    } else if ours.is_ok() && !text.contains("NaN") && !text.contains("Infinity") {
        serde_json::from_str::<IgnoredAny>(text).expect("this is not JSON");
    }
}

fn is_same(ours: &Value, theirs: &Json) -> bool {
    match (ours, theirs) {
        (Value::None, Json::Null) | (Value::BigInt(_), Json::Number(_)) => true,
        (Value::Bool(ours), _) => theirs == ours,
        (Value::Int(ours), _) => theirs.as_f64() == Some(*ours as f64),
        (Value::Float(ours), _) => theirs.as_f64() == Some(*ours),
        (_, Json::String(text)) => ours.as_str() == Some(text),
        (_, Json::Array(items)) => ours.as_list().is_some_and(|ours| {
            ours.len() == items.len() && ours.iter().zip(items).all(|(a, b)| is_same(a, b))
        }),
        (_, Json::Object(fields)) => (fields.iter()).all(|(name, theirs)| {
            ours.field(name).map_or(theirs.is_null(), |it| is_same(it, theirs))
        }),
        _ => false,
    }
}

#[test]
fn the_property_holds_for_the_seeds() {
    for seed in std::fs::read_dir("../fuzz/seeds/json").unwrap() {
        json(&std::fs::read(seed.unwrap().path()).unwrap());
    }
}
