//! Writes the choices of a rescued chat stream.

use serde_json::{Map, Value, json};

use super::Chat;
use crate::chunks::Choices;
use crate::event::{CallDelta, ReasoningField};
use crate::extras::Extras;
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
        // The seam may have taken some of these out.
        text.retain(|name, value| !Extras::takes(name, value));
        delta.extras.write_into(&mut text);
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
                write_call(call, known_calls.iter().rfind(|known| known.index == call.index))
            });
            text.insert("tool_calls".into(), calls.collect());
        }

        let mut choice = original.as_object().cloned().unwrap_or_default();
        choice.insert("index".into(), json!(delta.choice));
        choice.insert("delta".into(), Value::Object(text));
        choice
    }
}

/// `known` is what the client has of the call.
fn write_call(call: &CallDelta, known: Option<&CallDelta>) -> Value {
    let mut written = Map::from_iter([("index".into(), json!(call.index))]);
    if !call.id.is_empty() && known.is_none_or(|known| known.id.is_empty()) {
        written.insert("id".into(), json!(call.id));
    }
    let is_function = call.is_function() && known.is_none_or(CallDelta::is_function);
    if known.is_none() {
        let usual = if is_function { "function" } else { "custom" };
        written.insert("type".into(), json!(call.kind.as_deref().unwrap_or(usual)));
    }
    if is_function || !(call.name.is_empty() && call.arguments.is_empty()) {
        let mut function = Map::new();
        if !call.name.is_empty() {
            function.insert("name".into(), json!(call.name));
        }
        function.insert("arguments".into(), json!(call.arguments));
        written.insert("function".into(), function.into());
    }
    call.extras.write_into(&mut written);
    written.into()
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
