//! Writes the chunks of a rescued stream, so that they look like the ones before the rescue.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Map, Value, json};

use super::{Delta, Event, LOOP_STOP_REASON, ReasoningField, Usage};
use crate::sse;

/// The fields that every chunk of one stream has in common.
pub struct Envelope(Map<String, Value>);

impl Envelope {
    /// Takes them from the first chunk that the client got, or makes them up if there was none.
    pub fn new(first_chunk: Option<&[u8]>, request_id: &str, model: &str) -> Self {
        let first = first_chunk.map(json_of).unwrap_or_default();
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let fields = [
            ("id", json!(format!("chatcmpl-{request_id}"))),
            ("object", json!("chat.completion.chunk")),
            ("created", json!(now)),
            ("model", json!(model)),
        ];
        let field = |(name, default): (&str, Value)| {
            (name.to_owned(), first.get(name).cloned().unwrap_or(default))
        };
        Self(fields.into_iter().map(field).collect())
    }

    pub fn id(&self) -> Option<&str> {
        self.0.get("id")?.as_str()
    }

    pub fn chunk(&self, choice: Map<String, Value>) -> Map<String, Value> {
        let mut chunk = self.0.clone();
        chunk.insert("choices".into(), json!([choice]));
        chunk
    }

    pub fn usage_chunk(&self, usage: Usage) -> Map<String, Value> {
        let mut chunk = self.0.clone();
        chunk.insert("choices".into(), json!([]));
        chunk.insert("usage".into(), json!(usage));
        chunk
    }
}

impl Event {
    /// This event's JSON, for [`Delta::to_choice`].
    pub fn to_json(&self) -> Value {
        json_of(&self.raw)
    }
}

fn json_of(event: &[u8]) -> Value {
    sse::data(event).and_then(|data| serde_json::from_slice(&data).ok()).unwrap_or_default()
}

impl Delta {
    /// The choice as the client should get it: our text, and the backend's logprobs and the like.
    ///
    /// `source` is the chunk that it came in. The client already has the ids of `known_calls`.
    pub fn to_choice(
        &self,
        source: &Value,
        with_role: bool,
        reasoning_field: ReasoningField,
        known_calls: impl Fn(usize) -> bool,
    ) -> Map<String, Value> {
        let original = &source["choices"][self.slot];
        let mut text = original["delta"].as_object().cloned().unwrap_or_default();
        for ours in ["role", "content", "reasoning", "reasoning_content", "tool_calls"] {
            text.shift_remove(ours);
        }
        if with_role {
            text.insert("role".into(), json!("assistant"));
        }
        if with_role || !self.content.is_empty() {
            text.insert("content".into(), json!(self.content));
        }
        if !self.reasoning.is_empty() {
            text.extend(
                reasoning_field.names().iter().map(|&name| (name.into(), json!(self.reasoning))),
            );
        }
        if !self.calls.is_empty() {
            let calls = self.calls.iter().map(|call| {
                let mut written = json!({"index": call.index, "function": {}});
                if !known_calls(call.index) {
                    let mut sent = original["delta"]["tool_calls"].as_array().into_iter().flatten();
                    let id = sent.find(|sent| {
                        sent["index"].as_u64().is_none_or(|index| index == call.index as u64)
                    });
                    written["id"] = id.map(|sent| sent["id"].clone()).unwrap_or_default();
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
        choice.insert("index".into(), json!(self.choice));
        choice.insert("delta".into(), Value::Object(text));
        let reason = choice.entry("finish_reason").or_insert(Value::Null);
        if self.finish.is_some() && reason.is_null() {
            *reason = json!("stop");
        }
        choice
    }

    /// Makes a written choice say that the guard ended it. Clients know no better word than "length".
    pub fn mark_loop(choice: &mut Map<String, Value>) {
        choice.insert("finish_reason".into(), json!("length"));
        choice.insert("stop_reason".into(), json!(LOOP_STOP_REASON));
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
