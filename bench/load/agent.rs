//! What a coding agent sends and gets: its tools, its conversation so far, and a call.

use serde_json::{Value, json};

use crate::words;

/// Each has about 800 bytes, as those of coding agents do.
pub fn tools(count: u64) -> Vec<Value> {
    let tool = |number: u64| {
        let text = |length| prose(number, length);
        let field = |kind| json!({"type": kind, "description": text(12)});
        let fields =
            json!({"path": field("string"), "text": field("string"), "line": field("integer")});
        let parameters = json!({"type": "object", "properties": fields, "required": ["path"], "additionalProperties": false});
        let function = json!({"name": format!("tool_{number}"), "description": text(60), "parameters": parameters});
        json!({"type": "function", "function": function})
    };
    (0..count).map(tool).collect()
}

/// A task, and then turns in which a tool gives some 4 KB of code, up to about so many bytes.
pub fn conversation(bytes: usize, tools: u64) -> Vec<Value> {
    let mut messages = vec![
        json!({"role": "system", "content": prose(1, 600)}),
        json!({"role": "user", "content": prose(2, 60)}),
    ];
    let size = |messages: &[Value]| messages.iter().map(|it| it.to_string().len()).sum::<usize>();
    let (mut total, mut turn) = (size(&messages), 2);
    while total < bytes {
        turn += 1;
        let (id, (name, arguments)) = (format!("call_{turn}"), call(turn, tools));
        let calls = [
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}),
        ];
        let pair = [
            json!({"role": "assistant", "content": prose(turn, 20), "tool_calls": calls}),
            json!({"role": "tool", "tool_call_id": id, "content": code(turn, 80)}),
        ];
        total += size(&pair);
        messages.extend(pair);
    }
    messages
}

/// The name and the arguments of a call to one of so many tools.
pub fn call(seed: u64, tools: u64) -> (String, String) {
    let arguments = json!({"path": "src/main.rs", "text": code(!seed, 4), "line": seed % 500});
    (format!("tool_{}", seed % tools), arguments.to_string())
}

fn prose(seed: u64, length: usize) -> String {
    words(seed).take(length).collect::<Vec<_>>().join(" ")
}

/// With the indentation, quotes and line breaks that JSON has to escape.
fn code(seed: u64, lines: usize) -> String {
    let (mut random, mut words) = (fastrand::Rng::with_seed(!seed), words(seed));
    let line = |_| {
        let [a, b, c, d, e] = std::array::from_fn(|_| words.next().unwrap_or_default());
        let indent = "    ".repeat(random.usize(..4));
        match random.u8(..4) {
            0 => format!("{indent}let {a}_{b} = {c}.{d}(\"{e}\");\n"),
            1 => format!("{indent}if {a}.{b}() > {} {{ {c}({d}, {e}) }}\n", random.u8(..)),
            2 => format!("{indent}// {a} {b} {c} {d} {e}.\n"),
            _ => format!("{indent}fn {a}({b}: &{c}) -> {d}<{e}> {{\n"),
        }
    };
    (0..lines).map(line).collect()
}
