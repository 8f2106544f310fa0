//! What the end of a conversation says of the answer that follows it.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::event::CallDelta;
use crate::json::RequestJson;

/// So many earlier turns with one call and one result make the next such call a repeat.
const SAME_TURNS: usize = 4;
/// Only so many bytes at the end of a conversation are searched before it is parsed.
const TAIL_BYTES: usize = 32 << 10;

/// A message of chat or messages, or an item of responses.
#[derive(Deserialize)]
struct Turn<'a> {
    #[serde(borrow, default)]
    role: Cow<'a, str>,
    #[serde(borrow, default, rename = "type")]
    kind: Cow<'a, str>,
    content: Option<&'a RawValue>,
}

fn turns(request: &RequestJson) -> Option<&[u8]> {
    request.raw("messages").or(request.raw("input")).map(|raw| &raw[..])
}

/// Whether the model may have nothing to add: after a tool's result, or after a prefill.
pub fn may_be_silent(request: &RequestJson) -> bool {
    let turns: Option<Vec<Turn>> = turns(request).and_then(|raw| serde_json::from_slice(raw).ok());
    // Agents add reminders of their own after a tool's result.
    let is_reminder = |turn: &Turn| matches!(&*turn.role, "system" | "developer");
    turns.unwrap_or_default().iter().rfind(|turn| !is_reminder(turn)).is_some_and(|turn| {
        let parts: Option<Vec<Turn>> =
            turn.content.and_then(|it| serde_json::from_str(it.get()).ok());
        matches!(&*turn.role, "tool" | "function" | "assistant")
            || turn.kind.ends_with("_output")
            || parts.unwrap_or_default().iter().any(|part| part.kind == "tool_result")
    })
}

/// Whether the last message is one that the answer goes on with.
pub fn is_prefilled(request: &RequestJson) -> bool {
    let turns: Option<Vec<Turn>> = turns(request).and_then(|raw| serde_json::from_slice(raw).ok());
    turns.unwrap_or_default().last().is_some_and(|turn| turn.role == "assistant")
}

/// Whether the last turns all made this `call`, and all got the same result.
pub fn repeats(request: &RequestJson, call: &CallDelta) -> bool {
    let Some(raw) = turns(request) else { return false };
    let tail = &raw[raw.len().saturating_sub(TAIL_BYTES)..];
    let mut words = call.arguments.split(|char: char| !char.is_ascii_alphanumeric());
    let recurs = |word: &str| memchr::memmem::find_iter(tail, word).nth(SAME_TURNS - 1).is_some();
    if !recurs(&call.name) || !words.by_ref().filter(|word| word.len() > 2).take(16).all(recurs) {
        return false;
    }
    let turns: Vec<&RawValue> = serde_json::from_slice(raw).unwrap_or_default();
    let (mut calls, mut results) = (Vec::new(), Vec::new());
    for turn in turns.iter().rev().take(4 * SAME_TURNS) {
        let turn: Value = serde_json::from_str(turn.get()).unwrap_or_default();
        let lists = [&turn["tool_calls"], &turn["content"]].into_iter().filter_map(Value::as_array);
        for part in lists.flatten().chain([&turn]) {
            let function = part.get("function").unwrap_or(part);
            if let Some(arguments) = function.get("arguments").or(function.get("input")) {
                calls.push((function["name"].clone(), parsed(arguments)));
            } else if part["role"] == "tool" || part["type"] == "tool_result" {
                results.push(part["content"].clone());
            } else if let Some(output) = part.get("output") {
                results.push(output.clone());
            }
        }
    }
    let ours = (Value::from(&*call.name), parsed(&Value::from(&*call.arguments)));
    calls.get(..SAME_TURNS).is_some_and(|last| last.iter().all(|call| *call == ours))
        && results.get(..SAME_TURNS).is_some_and(|last| last.iter().all(|it| *it == last[0]))
}

/// Arguments are JSON in a string, except on messages.
fn parsed(arguments: &Value) -> Value {
    let inner = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
    inner.unwrap_or_else(|| arguments.clone())
}
