//! Rewrites a request's messages and tools for a server that reads them otherwise.

use plumbline_config::Dialect::{self, Edgellm, Llamacpp, Trtllm, Vllm};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::DialectTable;
use crate::json::RequestJson;
use crate::request::RequestInfo;

/// What the servers that refuse unknown fields accept of a function.
const FUNCTION_KEYS: [&str; 4] = ["name", "description", "parameters", "strict"];

/// For a request that was written for another server, or for another API.
pub fn adapt(request: &mut RequestJson, info: &RequestInfo, target: Dialect) {
    if info.has_developer && target.passes_developer_role() {
        hoist_system(request, "\n\n");
    }
    match target {
        // It reads earlier turns' reasoning under one name only.
        Llamacpp => edit_each(request, "messages", "\"reasoning\"", |message| {
            message.rename("reasoning", "reasoning_content");
        }),
        Vllm => name_reasoning_twice(request),
        Trtllm | Edgellm => edit_each(request, "tools", "\"function\"", |tool| {
            tool.retain(|key| key == "type" || key == "function");
            if let Some(mut function) = tool.raw("function").cloned().and_then(RequestJson::parse) {
                function.retain(|key| FUNCTION_KEYS.contains(&key));
                tool.set("function", raw(&function));
            }
        }),
        _ => {}
    }
}

/// vLLM's releases and routes differ in which of the two names of a message's reasoning they read.
pub fn name_reasoning_twice(request: &mut RequestJson) {
    edit_each(request, "messages", "\"reasoning_content\"", |message| {
        if message.get::<String>("reasoning").is_none()
            && let Some(thought) = message.get::<String>("reasoning_content")
        {
            message.set("reasoning", thought);
        }
    });
}

/// Makes one system message, at the front, of all that are the system's or the developer's.
pub fn hoist_system(request: &mut RequestJson, between: &str) {
    #[derive(serde::Deserialize)]
    struct Role {
        role: String,
    }
    let Some(all) = request.raw("messages").cloned() else { return };
    let mut messages: Vec<&RawValue> = serde_json::from_slice(&all).unwrap_or_default();
    let is_system = |message: &mut &RawValue| {
        let role = serde_json::from_str(message.get());
        role.is_ok_and(|Role { role }| role == "system" || role == "developer")
    };
    let text_of = |message: &RawValue| {
        let message: Value = serde_json::from_str(message.get()).unwrap_or_default();
        let parts = message["content"].as_array().into_iter().flatten().map(|it| &it["text"]);
        Vec::from_iter(parts.chain([&message["content"]]).filter_map(Value::as_str)).join("\n")
    };
    let texts: Vec<String> = messages.extract_if(.., is_system).map(text_of).collect();
    let first = json!({"role": "system", "content": texts.join(between)});
    if let (false, Ok(first)) = (texts.is_empty(), serde_json::value::to_raw_value(&first)) {
        messages.insert(0, &first);
        request.set("messages", messages);
    }
}

/// Edits each object of a list, if that `mentions` something. What isn't edited keeps its bytes.
fn edit_each(
    request: &mut RequestJson,
    list: &str,
    mentions: &str,
    edit: impl Fn(&mut RequestJson),
) {
    let Some(all) = request.raw(list).cloned() else { return };
    if memchr::memmem::find(&all, mentions.as_bytes()).is_none() {
        return;
    }
    let Ok(items) = serde_json::from_slice::<Vec<&RawValue>>(&all) else { return };
    let edited = items.iter().map(|item| {
        let mut item = RequestJson::parse(all.slice_ref(item.get().as_bytes()))?;
        edit(&mut item);
        raw(&item)
    });
    if let Some(items) = edited.collect::<Option<Vec<_>>>() {
        request.set(list, items);
    }
}

fn raw(object: &RequestJson) -> Option<Box<RawValue>> {
    serde_json::from_slice(&object.to_bytes()).ok()
}
