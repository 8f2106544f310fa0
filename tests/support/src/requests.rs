//! A request for each text API.

use serde_json::{Value, json};

use crate::{ANSWER_LABEL, QUESTION};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const TEXT_APIS: [&str; 4] = [CHAT, COMPLETIONS, RESPONSES, MESSAGES];
/// The APIs whose answers come in blocks.
pub const BLOCK_APIS: [&str; 2] = [RESPONSES, MESSAGES];
/// The name that the mock backends serve.
pub const MODEL: &str = "teller";

/// One object with the fields of another put over its own.
pub fn merged(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

/// A request to `route` that asks [`QUESTION`], with `changes`.
pub fn request(route: &str, changes: Value) -> Value {
    let messages = json!([{"role": "user", "content": QUESTION}]);
    let request = match route {
        CHAT => json!({"model": MODEL, "messages": messages}),
        RESPONSES => json!({"model": MODEL, "input": QUESTION}),
        MESSAGES => json!({"model": MODEL, "messages": messages, "max_tokens": 9000}),
        COMPLETIONS => {
            json!({"model": MODEL, "prompt": format!("{QUESTION}{ANSWER_LABEL}"), "max_tokens": 9000})
        }
        _ => panic!("{route} is no text API"),
    };
    merged(request, changes)
}

/// A chat request that isn't streamed.
pub fn whole(changes: Value) -> Value {
    request(CHAT, changes)
}

/// A chat request that is streamed.
pub fn streamed(changes: Value) -> Value {
    merged(whole(changes), json!({"stream": true}))
}

/// One function, `log`, as `route` declares it.
pub fn tools(route: &str) -> Value {
    let schema = json!({"type": "object"});
    match route {
        RESPONSES => json!([{"type": "function", "name": "log", "parameters": schema}]),
        MESSAGES => json!([{"name": "log", "input_schema": schema}]),
        _ => json!([{"type": "function", "function": {"name": "log", "parameters": schema}}]),
    }
}
