//! The tools that an agent offers, and a call of one of them.

use serde_json::{Value, json};

use crate::words;

/// Each has about 800 bytes, as those of coding agents do.
pub fn offered(count: u64) -> Vec<Value> {
    let tool = |number: u64| {
        let text = |length| words(number).take(length).collect::<Vec<_>>().join(" ");
        let field = |kind| json!({"type": kind, "description": text(12)});
        let fields =
            json!({"path": field("string"), "text": field("string"), "line": field("integer")});
        let parameters = json!({"type": "object", "properties": fields, "required": ["path"], "additionalProperties": false});
        let function = json!({"name": format!("tool_{number}"), "description": text(60), "parameters": parameters});
        json!({"type": "function", "function": function})
    };
    (0..count).map(tool).collect()
}

/// The name and the arguments of a call to one of so many tools.
pub fn call(count: usize) -> (String, String) {
    let text = words(fastrand::u64(..)).take(16).collect::<Vec<_>>().join(" ");
    let arguments = json!({"path": "src/main.rs", "text": text, "line": 7});
    (format!("tool_{}", fastrand::usize(..count)), arguments.to_string())
}
