//! A Responses request in chat's words.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::api::Understood;
use crate::api::twin::{self, Fidelity, Function, Message, Part, Twin};
use crate::chat::ChatRequest;

/// Fields that chat has too.
const CARRIED: &str = "model max_output_tokens temperature top_p top_k min_p presence_penalty \
    frequency_penalty repetition_penalty seed stop stop_token_ids ignore_eos logit_bias \
    skip_special_tokens include_stop_str_in_output include_reasoning parallel_tool_calls priority \
    cache_salt structured_outputs chat_template_kwargs mm_processor_kwargs media_io_kwargs \
    kv_transfer_params vllm_xargs watermarking";
/// Fields that are converted here, or that don't reach the model on any server.
const KNOWN: &str = "input instructions tools tool_choice text reasoning include truncation stream \
    stream_options store metadata client_metadata user safety_identifier service_tier request_id \
    session_id prompt_cache_key prompt_cache_retention max_tool_calls";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Item<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    role: Option<String>,
    status: Option<String>,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    #[serde(borrow)]
    output: Option<&'a RawValue>,
    call_id: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    arguments: Option<String>,
    encrypted_content: Option<String>,
}

#[derive(Deserialize)]
struct WirePart {
    text: Option<String>,
    image_url: Option<String>,
}

#[derive(Deserialize)]
struct Tool<'a> {
    #[serde(rename = "type")]
    kind: String,
    name: Option<String>,
    description: Option<String>,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
    strict: Option<bool>,
}

pub fn read(original: ChatRequest) -> Option<Understood> {
    let mut twin = Twin::new(&original, CARRIED, KNOWN);
    twin.request.rename("max_output_tokens", "max_tokens");
    if let Some(text) = original.get::<String>("instructions").filter(|text| !text.is_empty()) {
        twin.say("system", vec![Part::Text(text)]);
    }
    match original.get("input") {
        Some(text) => twin.say("user", vec![Part::Text(text)]),
        None => add_items(&mut twin, original.get("input").unwrap_or_default()),
    }
    add_tools(&mut twin, &original);
    add_settings(&mut twin, &original);
    twin.finish(original)
}

fn add_items(twin: &mut Twin, items: Vec<&RawValue>) {
    let mut is_unfinished = false;
    for item in items {
        let item: Item = serde_json::from_str(item.get()).unwrap_or_default();
        is_unfinished = matches!(item.status.as_deref(), Some("in_progress" | "incomplete"));
        add_item(twin, item);
    }
    // vLLM continues such an item, and other servers answer it.
    if is_unfinished || twin.messages.iter().all(|message| message.role == "system") {
        twin.at_best(Fidelity::Lost);
    }
}

fn add_item(twin: &mut Twin, item: Item) {
    let is_encrypted = item.encrypted_content.is_some_and(|content| !content.is_empty());
    match (item.kind.as_deref(), item.role.as_deref()) {
        (None | Some("message"), Some("assistant")) => {
            let parts = parts(twin, item.content);
            assistant(twin, |last| last.parts.is_empty()).parts = parts;
        }
        (None | Some("message"), Some(role)) => {
            let parts = parts(twin, item.content);
            twin.say(role, parts);
        }
        (Some("reasoning"), _) if !is_encrypted => {
            let first = parts(twin, item.content).into_iter().next();
            twin.at_best(Fidelity::Close);
            if let Some(Part::Text(text)) = first {
                assistant(twin, |last| last.reasoning.is_empty()).reasoning = text;
            }
        }
        (Some("function_call"), _) if item.namespace.is_none() => {
            let call =
                twin::call(item.call_id, item.name, item.arguments.as_deref().unwrap_or("{}"));
            assistant(twin, |_| true).calls.push(call);
        }
        (Some("function_call_output"), _) => {
            let parts = parts(twin, item.output);
            twin.answer_call(item.call_id, parts);
        }
        _ => {
            twin.at_best(Fidelity::Lost);
            // The guard should still know its text. A run of items without any needs one message.
            let parts = parts(twin, item.output);
            if !parts.is_empty() || twin.messages.last().is_none_or(|last| last.role != "tool") {
                twin.answer_call(item.call_id, parts);
            }
        }
    }
}

/// The assistant's turn that an item belongs to: the last message if it `has_room`, or a new one.
fn assistant(twin: &mut Twin, has_room: impl Fn(&Message) -> bool) -> &mut Message {
    if !twin.messages.last().is_some_and(|last| last.role == "assistant" && has_room(last)) {
        twin.say("assistant", Vec::new());
    }
    let last = twin.messages.len() - 1;
    &mut twin.messages[last]
}

fn parts(twin: &mut Twin, content: Option<&RawValue>) -> Vec<Part> {
    let Some(content) = content.map(RawValue::get) else { return Vec::new() };
    if let Ok(text) = serde_json::from_str(content) {
        return vec![Part::Text(text)];
    }
    let listed: Result<Vec<WirePart>, _> = serde_json::from_str(content);
    let count = listed.as_ref().ok().map(Vec::len);
    let part = |part: WirePart| part.text.map(Part::Text).or(part.image_url.map(Part::Image));
    let parts: Vec<Part> = listed.into_iter().flatten().filter_map(part).collect();
    if count != Some(parts.len()) {
        twin.at_best(Fidelity::Lost);
    }
    parts
}

fn add_tools(twin: &mut Twin, original: &ChatRequest) {
    let tools: Vec<Tool> = original.get("tools").unwrap_or_default();
    // Any other kind is run by the server, or given to the model in a way of the server's own.
    let are_functions = tools.iter().all(|tool| tool.kind == "function");
    if !are_functions || (tools.is_empty() && original.uses("tools")) {
        twin.at_best(Fidelity::Lost);
    }
    let function = |Tool { kind, name, description, parameters, strict }| Function {
        name: name.unwrap_or(kind),
        description,
        parameters,
        strict,
    };
    twin.offer(tools.into_iter().map(function).collect());
    match original.get("tool_choice") {
        None => {}
        Some(word @ Value::String(_)) => twin.choose_tool(word),
        Some(choice) => {
            twin.choose_tool(twin::named_choice(&choice["name"]));
            if choice["type"] != "function" {
                twin.at_best(Fidelity::Lost);
            }
        }
    }
}

fn add_settings(twin: &mut Twin, original: &ChatRequest) {
    let text: Value = original.get("text").unwrap_or_default();
    match text["format"].as_object().cloned() {
        Some(mut schema) if text["format"]["type"] == "json_schema" => {
            schema.shift_remove("type");
            twin.request
                .set("response_format", json!({"type": "json_schema", "json_schema": schema}));
        }
        Some(format) if text["format"]["type"] != "text" => {
            twin.request.set("response_format", format)
        }
        _ => {}
    }
    let reasoning: Value = original.get("reasoning").unwrap_or_default();
    if let Some(effort) = reasoning["effort"].as_str() {
        twin.request.set("reasoning_effort", effort);
        twin.at_best(Fidelity::Close);
    }
    let included: Vec<String> = original.get("include").unwrap_or_default();
    if included.iter().any(|extra| extra.ends_with("logprobs"))
        || original.get::<String>("truncation").is_some_and(|how| how != "disabled")
    {
        twin.at_best(Fidelity::Lost);
    }
}
