//! Writes the choices of a rescued chat stream.

use serde_json::{Map, Value, json};

use super::Chat;
use crate::chunks::Choices;
use crate::event::ReasoningField;
use crate::format::Piece;

impl Choices for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion.chunk";

    fn write(&mut self, piece: &Piece, _: bool) -> Map<String, Value> {
        let &Piece { delta, source, is_first, reasoning_field, known_calls, .. } = piece;
        let original = &source["choices"][delta.slot];
        let mut text = original["delta"].as_object().cloned().unwrap_or_default();
        for ours in ["role", "content", "reasoning", "reasoning_content", "tool_calls"] {
            text.shift_remove(ours);
        }
        if is_first {
            text.insert("role".into(), json!("assistant"));
        }
        if is_first || !delta.content.is_empty() {
            text.insert("content".into(), json!(delta.content));
        }
        if !delta.reasoning.is_empty() {
            text.extend(
                reasoning_field.names().iter().map(|&name| (name.into(), json!(delta.reasoning))),
            );
        }
        if !delta.calls.is_empty() {
            let calls = delta.calls.iter().map(|call| {
                let mut written = json!({"index": call.index, "function": {}});
                if known_calls.iter().all(|known| known.index != call.index) {
                    written["id"] = json!(call.id);
                    written["type"] = json!("function");
                }
                if !call.name.is_empty() {
                    written["function"]["name"] = json!(call.name);
                }
                written["function"]["arguments"] = json!(call.arguments);
                written
            });
            text.insert("tool_calls".into(), calls.collect());
        }

        let mut choice = original.as_object().cloned().unwrap_or_default();
        choice.insert("index".into(), json!(delta.choice));
        choice.insert("delta".into(), Value::Object(text));
        choice
    }
}

impl ReasoningField {
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Self::Reasoning => &["reasoning"],
            Self::ReasoningContent => &["reasoning_content"],
            Self::Both => &["reasoning", "reasoning_content"],
        }
    }
}
