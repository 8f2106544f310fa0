//! A whole response with `choices`, as chat and completions give.

use plumbline_guard::Channel;
use serde_json::{Map, Value, json};

use crate::blocks::MAX_BLOCKS;
use crate::chunks::mark_loop;
use crate::event::{Event, ReasoningField, Usage};
use crate::format::{Whole, cut_before_loop};

/// Fields that a stream sends in pieces. Any other field is sent whole, or again and again.
const PIECEMEAL: &str = "content reasoning reasoning_content refusal name arguments token_ids \
    text tokens token_logprobs top_logprobs text_offset";

pub struct Completion {
    fields: Map<String, Value>,
    object: &'static str,
    /// Code points at the start of each choice's `text` that repeat the prompt.
    echoes: Vec<usize>,
}

impl Completion {
    pub fn new(object: &'static str, body: Option<&[u8]>, echoes: Vec<usize>) -> Self {
        let fields = body.and_then(|body| serde_json::from_slice(body).ok()).unwrap_or_default();
        Self { fields, object, echoes }
    }

    fn choices(&mut self) -> impl Iterator<Item = &mut Map<String, Value>> {
        let choices = self.fields.get_mut("choices").and_then(Value::as_array_mut);
        choices.into_iter().flatten().filter_map(Value::as_object_mut)
    }
}

impl Whole for Completion {
    fn absorb(&mut self, event: &Event) {
        if let Value::Object(chunk) = event.to_json() {
            merge(&mut self.fields, chunk);
        }
        self.fields.insert("object".into(), json!(self.object));
    }

    fn end_loop(&mut self, index: usize, channel: Channel, length: usize) -> (String, usize) {
        let echo = self.echoes.get(index).copied().unwrap_or(0);
        let Some(choice) = self.choices().find(|choice| index_of(choice) == index as u64) else {
            return Default::default();
        };
        mark_loop(choice);
        // They describe tokens that the client no longer gets.
        for stale in ["logprobs", "token_ids"] {
            choice.get_mut(stale).map(Value::take);
        }
        if let Some(Value::String(text)) = choice.get_mut("text") {
            let start = text.char_indices().nth(echo).map_or(text.len(), |(at, _)| at);
            let mut own = text.split_off(start);
            let before = own.len();
            cut_before_loop(&mut own, length);
            text.push_str(&own);
            return (own, before);
        }
        let Some(message) = choice.get_mut("message") else { return Default::default() };
        let before = text_of(message).len();
        let cut = |text: Option<&mut Value>| {
            if let Some(Value::String(text)) = text {
                cut_before_loop(text, length);
            }
        };
        match channel {
            Channel::Reasoning => {
                ReasoningField::Both.names().iter().for_each(|name| cut(message.get_mut(name)));
                message.get_mut("content").map(Value::take);
            }
            Channel::Content => cut(message.get_mut("content")),
            Channel::ToolArguments => {
                let last_call = message.get_mut("tool_calls").and_then(Value::as_array_mut);
                cut(last_call
                    .and_then(|calls| calls.last_mut()?.pointer_mut("/function/arguments")));
            }
        }
        if channel != Channel::ToolArguments {
            message.as_object_mut().map(|message| message.shift_remove("tool_calls"));
        }
        (text_of(message), before)
    }

    fn id(&self) -> Option<String> {
        self.fields.get("id")?.as_str().map(str::to_owned)
    }

    fn set_usage(&mut self, usage: Usage) {
        self.fields.insert("usage".into(), json!(usage));
    }

    fn into_bytes(mut self: Box<Self>) -> Vec<u8> {
        if let Some(Value::Array(choices)) = self.fields.get_mut("choices") {
            choices.sort_by_key(|choice| choice["index"].as_u64());
        }
        for message in
            self.choices().filter_map(|choice| choice.get_mut("message")?.as_object_mut())
        {
            message.entry("role").or_insert(json!("assistant"));
            message.entry("content").or_insert(Value::Null);
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
            for call in calls.into_iter().flatten().filter_map(Value::as_object_mut) {
                call.shift_remove("index");
            }
        }
        Value::Object(self.fields).to_string().into_bytes()
    }
}

fn index_of(item: &Map<String, Value>) -> u64 {
    item.get("index").and_then(Value::as_u64).unwrap_or(0)
}

fn text_of(message: &Value) -> String {
    let reasoning = message["reasoning"].as_str().or(message["reasoning_content"].as_str());
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    let arguments = calls.map(|call| call["function"]["arguments"].as_str());
    [reasoning, message["content"].as_str()].into_iter().chain(arguments).flatten().collect()
}

/// Its depth is bounded by the JSON parser's own limit.
fn merge(whole: &mut Map<String, Value>, part: Map<String, Value>) {
    for (name, value) in part {
        let name = if name == "delta" { "message".to_owned() } else { name };
        let is_indexed = name == "choices" || name == "tool_calls";
        // Some servers repeat a function's whole name in every chunk.
        let is_repeated = name == "name" && whole.get(&name) == Some(&value);
        let is_piecemeal = PIECEMEAL.split(' ').any(|field| field == name) && !is_repeated;
        let so_far = whole.entry(name).or_insert(Value::Null);
        if is_indexed && value.is_array() && so_far.is_null() {
            *so_far = json!([]);
        }
        match (so_far, value) {
            (_, Value::Null) => {}
            (Value::Array(items), Value::Array(more)) if is_indexed => merge_by_index(items, more),
            (Value::Array(items), Value::Array(more)) if is_piecemeal => items.extend(more),
            (Value::String(text), Value::String(more)) if is_piecemeal => text.push_str(&more),
            (Value::Object(fields), Value::Object(more)) => merge(fields, more),
            (so_far, value) => *so_far = value,
        }
    }
}

fn merge_by_index(items: &mut Vec<Value>, more: Vec<Value>) {
    for part in more {
        let Value::Object(part) = part else { continue };
        let mut known = items.iter_mut().rev().take(MAX_BLOCKS).filter_map(Value::as_object_mut);
        if let Some(item) = known.find(|item| index_of(item) == index_of(&part)) {
            merge(item, part);
        } else {
            let mut item = Map::new();
            merge(&mut item, part);
            items.push(Value::Object(item));
        }
    }
}
