//! Puts a request of another API into chat's words, as servers do before they render it.
//!
//! The client's own request is what a healthy backend gets. Its chat equivalent gives the facts for the rules,
//! and is what a rescue continues: no server resumes an answer or takes a penalty on every route.

use std::borrow::Cow;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::json::RequestJson;
use crate::request::{Content, ParsedRequest, RequestInfo, Resume};

/// How well an equivalent stands for its original, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fidelity {
    /// Every server makes the same prompt of both.
    Exact,
    /// It means the same, but servers differ in how they join parts or print tools.
    Close,
    /// Something that binds the answer has no chat form.
    Lost,
}

pub struct ChatEquivalent {
    pub request: RequestJson,
    pub messages: Vec<Message>,
    fidelity: Fidelity,
}

#[derive(Default)]
pub struct Message {
    pub role: String,
    pub parts: Vec<Part>,
    pub reasoning: String,
    pub calls: Vec<Value>,
    /// The call that it answers, if it is a tool's.
    pub call_id: Option<String>,
}

pub enum Part {
    Text(String),
    Image(String),
}

#[derive(Serialize)]
pub struct Function<'a> {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parameters: Option<Cow<'a, RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strict: Option<bool>,
    /// Some templates show such a tool only once it has been searched for.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub defer_loading: bool,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Tool<'a> {
    function: Function<'a>,
}

impl ChatEquivalent {
    /// Begins with the `carried` fields. Any that is neither those nor `known` may bind the answer.
    pub fn new(original: &RequestJson, carried: &str, known: &str) -> Self {
        let is_in = |list: &str, field: &str| list.split(' ').any(|listed| listed == field);
        let mut request = original.clone();
        request.retain(|field| is_in(carried, field));
        let is_unknown =
            |field| !is_in(carried, field) && !is_in(known, field) && original.uses(field);
        let fidelity =
            if original.names().any(is_unknown) { Fidelity::Lost } else { Fidelity::Exact };
        Self { request, messages: Vec::new(), fidelity }
    }

    pub fn at_best(&mut self, fidelity: Fidelity) {
        self.fidelity = self.fidelity.max(fidelity);
    }

    pub fn say(&mut self, role: &str, parts: Vec<Part>) {
        self.messages.push(Message { role: role.to_owned(), parts, ..Message::default() });
    }

    pub fn answer_call(&mut self, call_id: Option<String>, parts: Vec<Part>) {
        self.messages.push(Message { role: "tool".into(), parts, call_id, ..Message::default() });
    }

    pub fn offer(&mut self, functions: Vec<Function>) {
        if !functions.is_empty() {
            let tools: Vec<Tool> =
                functions.into_iter().map(|function| Tool { function }).collect();
            self.request.set("tools", tools);
            self.at_best(Fidelity::Close);
        }
    }

    /// Servers refuse a `tool_choice` without tools.
    pub fn choose_tool(&mut self, choice: Value) {
        if self.request.uses("tools") {
            self.request.set("tool_choice", choice);
        }
    }

    pub fn finish(mut self, original: RequestJson) -> Option<ParsedRequest> {
        if !self.messages.iter().enumerate().all(Message::is_plain) {
            self.at_best(Fidelity::Close);
        }
        // What follows a stored turn may have no message of its own.
        if self.messages.is_empty() {
            self.say("user", Vec::new());
            self.at_best(Fidelity::Lost);
        }
        let messages: Vec<Value> = self.messages.into_iter().map(Message::into_json).collect();
        self.request.set("messages", messages);
        let (mut info, text) = RequestInfo::from_chat(&self.request)?;
        info.stream = original.uses("stream");
        info.renders_as_chat = self.fidelity == Fidelity::Exact && !info.ends_with_assistant;
        if self.fidelity == Fidelity::Lost {
            info.resume = Resume::Never;
        }
        let (chat, original) = (self.request, Some(Content::Json(original)));
        Some(ParsedRequest { info, text, chat, original })
    }
}

pub fn call(id: Option<String>, name: Option<String>, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

pub fn named_choice(name: &Value) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

impl Message {
    /// Whether there is only one way to hand it to a template.
    fn is_plain((position, message): (usize, &Self)) -> bool {
        let role = message.role.as_str();
        matches!(message.parts[..], [Part::Text(_)])
            && message.reasoning.is_empty()
            && message.calls.is_empty()
            && (matches!(role, "user" | "assistant") || (role == "system" && position == 0))
    }

    fn into_json(mut self) -> Value {
        let content = match &mut self.parts[..] {
            [] => json!(""),
            [Part::Text(text)] => Value::String(std::mem::take(text)),
            _ => self.parts.into_iter().map(Part::into_json).collect(),
        };
        let mut message = json!({"role": self.role});
        message["content"] = content;
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.into();
        }
        if let Some(id) = self.call_id {
            message["tool_call_id"] = id.into();
        }
        message
    }
}

impl Part {
    fn into_json(self) -> Value {
        match self {
            Self::Text(text) => json!({"type": "text", "text": text}),
            Self::Image(url) => json!({"type": "image_url", "image_url": {"url": url}}),
        }
    }
}
