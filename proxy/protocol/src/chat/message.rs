//! The `message` of a whole chat answer: put together from deltas, or cut where a loop began.

use plumbline_guard::Channel;
use serde_json::{Map, Value, json};

use crate::blocks::MAX_BLOCKS;
use crate::event::ReasoningField;
use crate::extras;
use crate::format::cut_before_loop;

/// Fields that a stream sends whole, or again and again. Any other comes in pieces.
const SENT_WHOLE: [&str; 3] = ["role", "format", "status"];

/// Adds a delta. Its depth is bounded by the JSON parser's own limit.
pub fn merge(whole: &mut Map<String, Value>, part: Map<String, Value>) {
    for (name, value) in part {
        let is_piecemeal = match &*name {
            // Some servers repeat a function's whole name in every chunk.
            "name" => whole.get(&name) != Some(&value),
            "token_ids" => true,
            name => !(SENT_WHOLE.contains(&name) || extras::is_annotation(name)),
        };
        let is_calls = name == "tool_calls";
        let so_far = whole.entry(name).or_insert(Value::Null);
        if value.is_array() && so_far.is_null() {
            *so_far = json!([]);
        }
        match (so_far, value) {
            (so_far, value) if !so_far.is_null() && (value.is_null() || value == "") => {}
            (Value::Array(items), Value::Array(more)) => merge_items(items, more, is_calls),
            (Value::String(text), Value::String(more)) if is_piecemeal => text.push_str(&more),
            (Value::Object(fields), Value::Object(more)) => merge(fields, more),
            (so_far, value) => *so_far = value,
        }
    }
}

/// An item with an `index` goes on with the one that has the same, unless it has another id.
fn merge_items(items: &mut Vec<Value>, more: Vec<Value>, are_calls: bool) {
    for (position, mut part) in more.into_iter().enumerate() {
        if are_calls && part.is_object() && part["index"].is_null() {
            part["index"] = position.into();
        }
        let has_id = |item: &Value| !extras::is_empty(&item["id"]);
        let is_same = |item: &&mut Value| {
            item["index"] == part["index"]
                && (item["id"] == part["id"] || !(has_id(item) && has_id(&part)))
        };
        let reach = if part["index"].is_number() { MAX_BLOCKS } else { 0 };
        match (items.iter_mut().rev().take(reach).find(is_same), part) {
            (Some(Value::Object(item)), Value::Object(part)) => merge(item, part),
            (_, part) => items.push(part),
        }
    }
}

/// Gives it the shape that it has in a whole answer.
pub fn complete(message: &mut Map<String, Value>) {
    message.entry("role").or_insert(json!("assistant"));
    message.entry("content").or_insert(Value::Null);
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
    for call in calls.into_iter().flatten().filter_map(Value::as_object_mut) {
        call.shift_remove("index");
    }
}

/// As [`Whole::end_loop`](crate::format::Whole::end_loop).
pub fn end_loop(
    message: &mut Map<String, Value>,
    channel: Channel,
    length: usize,
) -> (String, usize) {
    let before = text_of(message).len();
    let cut = |text: Option<&mut Value>| {
        if let Some(Value::String(text)) = text {
            cut_before_loop(text, length);
        }
    };
    match channel {
        Channel::Reasoning => {
            ReasoningField::Both.names().iter().for_each(|&name| cut(message.get_mut(name)));
            message.get_mut("content").map(Value::take);
        }
        Channel::Content => cut(message.get_mut("content")),
        Channel::ToolArguments => {
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
            cut(calls.and_then(|calls| calls.last_mut()?.pointer_mut("/function/arguments")));
        }
    }
    if channel != Channel::ToolArguments {
        message.shift_remove("tool_calls");
    }
    (text_of(message), before)
}

fn text_of(message: &Map<String, Value>) -> String {
    let text = |name| message.get(name)?.as_str();
    let calls = message.get("tool_calls").and_then(Value::as_array).into_iter().flatten();
    let arguments = calls.map(|call| call["function"]["arguments"].as_str());
    let prose = [text("reasoning").or(text("reasoning_content")), text("content")];
    prose.into_iter().chain(arguments).flatten().collect()
}
