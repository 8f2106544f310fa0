//! Writes an answer that a server has parsed back in the model's own form, by its template.
//!
//! The reasoning, the content and the arguments' strings are surely the model's words. The markup
//! between them is only what it most likely wrote.

use std::ops::Range;

use plumbline_fleet::model::Model;
use plumbline_protocol::json::RequestJson;
use plumbline_request::observer::Generated;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::grammar::FreeKeys;

/// A value lies within so many bytes of what came before it, or it is not looked for.
const MAX_GAP: usize = 1024;

/// What follows the prompt, up to the last of the model's words.
#[derive(Default)]
pub struct Turn {
    pub text: String,
    /// The reasoning and the content.
    pub prose: Vec<Range<usize>>,
    /// The arguments' free strings.
    pub strings: Vec<Range<usize>>,
    /// How far it has been searched.
    cursor: usize,
}

impl Turn {
    /// `None` if the template leaves some of it out, or changes the prompt.
    pub async fn of(
        model: &Model,
        prompt: &str,
        request: &RequestJson,
        answer: &Generated,
    ) -> Option<Self> {
        let calls = answer
            .calls
            .iter()
            .map_while(|call| Some((call, serde_json::from_str::<Value>(&call.arguments).ok()?)));
        let calls: Vec<_> = calls.filter(|(call, _)| call.is_function()).collect();
        let mut message = json!({"role": "assistant", "content": answer.content});
        if !answer.reasoning.is_empty() {
            message["reasoning_content"] = json!(answer.reasoning);
        }
        if !calls.is_empty() {
            let written = calls.iter().map(|(call, _)| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}));
            message["tool_calls"] = written.collect();
        }
        let rendered = model.render(&with_last(request, &message)?).await.ok()?.text;
        let mut turn = Self { text: rendered.strip_prefix(prompt)?.to_owned(), ..Self::default() };

        for text in [answer.reasoning.trim(), answer.content.trim()] {
            let span = turn.next(text)?;
            turn.prose.push(span);
        }
        let free = FreeKeys::of(request);
        for (call, arguments) in &calls {
            turn.next(&call.name)?;
            // Templates write such characters as they are.
            if call.arguments.contains("\\u") {
                break;
            }
            turn.find_strings("", arguments, &free);
        }
        let end = turn.prose.iter().chain(&turn.strings).map(|span| span.end).max();
        turn.text.truncate(end?);
        Some(turn)
    }

    fn find_strings(&mut self, key: &str, value: &Value, free: &FreeKeys) {
        match value {
            Value::Object(members) => {
                for (key, value) in members {
                    if self.next(key).is_some() {
                        self.find_strings(key, value, free);
                    }
                }
            }
            Value::Array(items) => items.iter().for_each(|item| self.find_strings(key, item, free)),
            Value::String(text) => {
                let quoted = value.to_string();
                let span = self.next(&quoted[1..quoted.len() - 1]).or_else(|| self.next(text));
                self.strings.extend(span.filter(|_| free.contains(key)));
            }
            _ => {}
        }
    }

    fn next(&mut self, part: &str) -> Option<Range<usize>> {
        let end = self.text.floor_char_boundary(self.cursor + MAX_GAP + part.len());
        let start = self.cursor + self.text[self.cursor..end].find(part)?;
        self.cursor = start + part.len();
        Some(start..self.cursor)
    }
}

fn with_last(request: &RequestJson, message: &Value) -> Option<RequestJson> {
    let message = to_raw_value(message).ok().filter(|_| !request.uses("continue_final_message"))?;
    let mut messages: Vec<&RawValue> = request.get("messages")?;
    messages.push(&message);
    let mut finished = request.clone();
    finished.set("messages", messages);
    finished.set("add_generation_prompt", false);
    Some(finished)
}
