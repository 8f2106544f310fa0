//! `/v1/responses`, and the responses that the server stores.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Generation, Rendered, named_event, new_id, pass_on};
use crate::backend::Refusal;

/// Each response by its id, with the messages up to its end.
#[derive(Default)]
pub struct Store(BTreeMap<String, (Value, Vec<Value>)>);

impl Store {
    pub fn keep(&mut self, generation: &Generation, response: &Value) {
        if generation.request["store"] != false {
            let mut messages = generation.call().body["messages"].as_array().unwrap().clone();
            messages.push(json!({"role": "assistant", "content": generation.content(0)}));
            self.0.insert(response["id"].as_str().unwrap().into(), (response.clone(), messages));
        }
    }

    /// The response that `/v1/responses/ID`, or a route below that, names.
    pub fn at(&self, route: &str) -> Result<Value, Refusal> {
        Ok(self.get(route.split('/').nth(3).unwrap_or_default())?.0.clone())
    }

    fn get(&self, id: &str) -> Result<&(Value, Vec<Value>), Refusal> {
        self.0.get(id).ok_or((404, "no such response".into()))
    }
}

pub fn to_chat(store: &Store, request: &Value) -> Result<Value, Refusal> {
    let mut messages = match request["previous_response_id"].as_str() {
        Some(id) => store.get(id)?.1.clone(),
        None => Vec::new(),
    };
    let plain = [json!({"role": "user", "content": request["input"]})];
    for item in request["input"].as_array().map_or(&plain[..], Vec::as_slice) {
        let text = item["content"][0].get("text").unwrap_or(&item["content"]);
        messages.extend(item.get("role").map(|role| json!({"role": role, "content": text})));
    }
    let renamed =
        [("max_output_tokens", "max_tokens"), ("repetition_penalty", "repetition_penalty")];
    Ok(pass_on(request, json!({"messages": messages}), &renamed))
}

pub fn render(generation: &Generation) -> Rendered {
    let mut response = json!({
        "id": new_id("resp"), "object": "response", "model": generation.backend.name,
        "status": "in_progress", "output": [],
    });
    let mut out = Rendered::default();
    let mut emit = |kind: &str, mut event: Value| {
        if kind.ends_with(".delta") {
            out.begin_step();
        }
        event["sequence_number"] = json!(out.events.len());
        out.events.push(named_event(&format!("response.{kind}"), event));
    };
    emit("created", json!({"response": response}));
    emit("in_progress", json!({"response": response}));
    for (index, (kind, pieces)) in generation.blocks().into_iter().enumerate() {
        let (mut item, events_of) = match kind {
            "reasoning" => (json!({"type": "reasoning", "summary": []}), "reasoning_text"),
            "content" => {
                (json!({"type": "message", "role": "assistant", "content": []}), "output_text")
            }
            name => {
                let mut item = json!({"type": "function_call", "call_id": new_id("call"), "name": name, "arguments": ""});
                if let Some((namespace, name)) = name.split_once("__") {
                    (item["namespace"], item["name"]) = (json!(namespace), json!(name));
                }
                (item, "function_call_arguments")
            }
        };
        let (id, is_prose, text) = (new_id("item"), events_of.ends_with("text"), pieces.concat());
        item["id"] = json!(id);
        let about = |field: &str, value: Value| json!({"item_id": id, "output_index": index, "content_index": 0, field: value});
        let part = |text: &str| json!({"type": events_of, "text": text});
        emit("output_item.added", json!({"output_index": index, "item": item}));
        if is_prose {
            emit("content_part.added", about("part", part("")));
        }
        for piece in pieces {
            emit(&format!("{events_of}.delta"), about("delta", json!(piece)));
        }
        emit(
            &format!("{events_of}.done"),
            about(if is_prose { "text" } else { "arguments" }, json!(text)),
        );
        if is_prose {
            emit("content_part.done", about("part", part(&text)));
            item["content"] = json!([part(&text)]);
        } else {
            item["arguments"] = json!(text);
        }
        emit("output_item.done", json!({"output_index": index, "item": item}));
        response["output"].as_array_mut().unwrap().push(item);
    }
    let (input, output) = generation.usage();
    response["status"] = json!(match generation.finish(0) {
        "length" => "incomplete",
        "abort" => "cancelled",
        _ => "completed",
    });
    response["usage"] =
        json!({"input_tokens": input, "output_tokens": output, "total_tokens": input + output});
    let is_named = generation.backend.ends_with_incomplete && response["status"] == "incomplete";
    emit(if is_named { "incomplete" } else { "completed" }, json!({"response": response}));
    Rendered { whole: response, ..out }
}
