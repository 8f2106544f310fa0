//! A response's output items, as blocks and back.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::outline::Outline;
use crate::aliases::CUSTOM_CALL;
use crate::blocks::{self, Block, Blocks, Kind, Stage, set};
use crate::event::CallDelta;

pub fn kind_of(item: &Value, before: &Blocks) -> Kind {
    match item["type"].as_str() {
        Some("message") if item["content"][0]["type"] == "refusal" => Kind::Other,
        Some("message") => Kind::Text,
        Some("reasoning") => Kind::Reasoning,
        Some("function_call" | "custom_tool_call") => before.next_call(),
        _ => Kind::Other,
    }
}

/// The items of a whole response, without their logprobs.
pub fn blocks_of(output: Option<&RawValue>) -> Blocks {
    let mut blocks = Blocks::default();
    let items = output.and_then(|output| serde_json::from_str::<Vec<_>>(output.get()).ok());
    for Outline(item) in items.unwrap_or_default() {
        let kind = kind_of(&item, &blocks);
        let parts = item["content"].as_array().into_iter().flatten();
        let text = match kind {
            Kind::Text | Kind::Reasoning => {
                parts.filter_map(|part| part["text"].as_str()).collect()
            }
            Kind::Call(_) => {
                item[Names::of(kind, &item).field].as_str().unwrap_or_default().to_owned()
            }
            Kind::Other => String::new(),
        };
        blocks.push_whole(kind, item, text);
    }
    blocks
}

/// An item that has no text yet.
pub fn empty(kind: Kind, call: Option<&CallDelta>) -> Value {
    let mut item = match call {
        Some(call) if call.extras.iter().any(|(_, value)| value == CUSTOM_CALL) => json!({
            "id": blocks::new_id("ctc"),
            "type": CUSTOM_CALL,
            "call_id": blocks::call_id(call),
            "name": call.name,
            "input": "",
        }),
        Some(call) => json!({
            "id": blocks::new_id("fc"),
            "type": "function_call",
            "call_id": blocks::call_id(call),
            "name": call.name,
            "arguments": "",
        }),
        None if kind == Kind::Reasoning => {
            json!({"id": blocks::new_id("rs"), "type": "reasoning", "summary": [], "content": []})
        }
        None => {
            json!({"id": blocks::new_id("msg"), "type": "message", "role": "assistant", "content": []})
        }
    };
    item["status"] = json!("in_progress");
    blocks::add_extras(&mut item, call);
    item
}

/// The item with its text. One that a backend has closed stays as it came.
pub fn filled(block: &Block, status: &str) -> Value {
    let as_it_came = block.raw.as_ref().and_then(|raw| serde_json::from_str(raw.get()).ok());
    let mut item = as_it_came.unwrap_or_else(|| block.json.clone());
    match block.kind {
        _ if block.stage == Stage::Ended => return item,
        Kind::Text | Kind::Reasoning => {
            set(&mut item, "content", json!([part(block.kind, &block.text)]))
        }
        Kind::Call(_) => set(&mut item, Names::of(block.kind, &block.json).field, &*block.text),
        Kind::Other => {}
    }
    set(&mut item, "status", status);
    item
}

pub fn part(kind: Kind, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

/// What an item's events call its text.
pub struct Names {
    /// Between `response.` and `.delta` or `.done`.
    pub event: &'static str,
    pub field: &'static str,
}

impl Names {
    pub fn of(kind: Kind, item: &Value) -> Self {
        let (event, field) = match kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Call(_) if item["type"] == "custom_tool_call" => {
                ("custom_tool_call_input", "input")
            }
            Kind::Call(_) => ("function_call_arguments", "arguments"),
            Kind::Text | Kind::Other => ("output_text", "text"),
        };
        Self { event, field }
    }
}
