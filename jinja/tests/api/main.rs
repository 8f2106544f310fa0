//! Templates, rendered through the public API.
#![cfg(test)]

mod limits;
mod semantics;

use plumbline_jinja::{Loader, Result, Template};
use serde_json::{Value, json};

/// What the canonicalizer gives a short request.
const STEPS: usize = 10_000_000;

/// Each has a `template`, and the `text` that transformers makes of it unless it fails.
fn cases() -> impl Iterator<Item = Value> {
    include_str!("../semantics.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

/// Renders with the variables that the cases were recorded with.
fn render(source: &str) -> Result<String> {
    let variables = json!({
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}],
        "tools": null,
        "documents": null,
        "add_generation_prompt": true,
        "d": {"b": 1, "a": [1, 2.5, null], "items": "own", "É": {"x": "it's <b>"}},
        "rows": [{"k": "b", "n": 2}, {"k": "A", "n": 1}, {"k": "a", "n": 2, "z": null}],
        "s": " Ünï cödé\u{3000}a,b\n\nß 'q' \x1f",
    });
    let variables = Loader::default().load(&variables.to_string()).unwrap();
    let now = "2026-01-05T15:04:09+09:00".parse().unwrap();
    Template::parse(source)?.render(variables.dict()?, Some(now), STEPS)
}
