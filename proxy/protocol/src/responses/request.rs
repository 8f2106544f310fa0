//! A Responses request in chat's words.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::tools;
use crate::aliases::Alias;
use crate::chat_equivalent::{self, ChatEquivalent, Fidelity, Message, Part};
use crate::json::RequestJson;
use crate::request::{ParsedRequest, RequestInfo};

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

/// Kinds of tool that the client runs, or that only list such tools.
const CLIENT_TOOLS: [&str; 8] = [
    "function",
    "custom",
    "namespace",
    "tool_search",
    "local_shell",
    "apply_patch",
    "computer",
    "computer_use_preview",
];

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
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
    input: Option<String>,
    /// Those that a search for tools has found.
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
    encrypted_content: Option<String>,
}

#[derive(Deserialize)]
struct WirePart {
    text: Option<String>,
    image_url: Option<String>,
}

pub fn read(original: RequestJson) -> Option<ParsedRequest> {
    let mut equivalent = ChatEquivalent::new(&original, CARRIED, KNOWN);
    equivalent.request.rename("max_output_tokens", "max_tokens");
    if let Some(text) = original.get::<String>("instructions").filter(|text| !text.is_empty()) {
        equivalent.say("system", vec![Part::Text(text)]);
    }
    let mut found = Vec::new();
    match original.get("input") {
        Some(text) => equivalent.say("user", vec![Part::Text(text)]),
        None => found = add_items(&mut equivalent, original.get("input").unwrap_or_default()),
    }
    let aliases = tools::add(&mut equivalent, &original, &found);
    add_settings(&mut equivalent, &original);
    let is_watched_only = original.uses("background") || original.uses("conversation");
    // A stored prompt may bring tools of its own.
    let has_side_effects = is_watched_only || original.uses("prompt") || runs_tools(&original);
    let is_stored = is_stored(&original);
    let mut parsed = equivalent.finish(original)?;
    parsed.info =
        RequestInfo { aliases, is_watched_only, has_side_effects, is_stored, ..parsed.info };
    Some(parsed)
}

pub fn is_stored(request: &RequestJson) -> bool {
    request.get("store") != Some(false)
}

/// Whether the server may run a tool that changes something. A kind that we don't know may be one.
fn runs_tools(request: &RequestJson) -> bool {
    #[derive(Deserialize)]
    struct Kind {
        #[serde(rename = "type")]
        kind: String,
        environment: Option<Value>,
    }
    let is_harmless = |Kind { kind, environment }: &Kind| match kind.as_str() {
        "shell" => environment.as_ref().is_none_or(|place| place["type"] == "local"),
        kind => CLIENT_TOOLS.contains(&kind) || kind.starts_with("web_search"),
    };
    request.uses("tools")
        && !request.get("tools").is_some_and(|tools: Vec<Kind>| tools.iter().all(is_harmless))
}

/// Gives the lists of tools that searches have found.
fn add_items<'a>(equivalent: &mut ChatEquivalent, items: Vec<&'a RawValue>) -> Vec<&'a RawValue> {
    let (mut is_unfinished, mut found) = (false, Vec::new());
    for item in items {
        let item: Item = serde_json::from_str(item.get()).unwrap_or_default();
        is_unfinished = matches!(item.status.as_deref(), Some("in_progress" | "incomplete"));
        found.extend(item.tools);
        add_item(equivalent, item);
    }
    // vLLM continues such an item, and other servers answer it.
    if is_unfinished || equivalent.messages.iter().all(|message| message.role == "system") {
        equivalent.at_best(Fidelity::Lost);
    }
    found
}

fn add_item(equivalent: &mut ChatEquivalent, item: Item) {
    let is_encrypted = item.encrypted_content.is_some_and(|content| !content.is_empty());
    match (item.kind.as_deref(), item.role.as_deref()) {
        (None | Some("message"), Some("assistant")) => {
            let parts = parts(equivalent, item.content);
            assistant(equivalent, |last| last.parts.is_empty()).parts = parts;
        }
        (None | Some("message"), Some(role)) => {
            let parts = parts(equivalent, item.content);
            equivalent.say(role, parts);
        }
        (Some("reasoning"), _) if !is_encrypted => {
            let first = parts(equivalent, item.content).into_iter().next();
            equivalent.at_best(Fidelity::Close);
            if let Some(Part::Text(text)) = first {
                assistant(equivalent, |last| last.reasoning.is_empty()).reasoning = text;
            }
        }
        (Some(kind @ ("function_call" | "custom_tool_call" | "tool_search_call")), _) => {
            let given = item.arguments.map_or("{}", RawValue::get);
            let arguments = match item.input {
                Some(input) => json!({"input": input}).to_string(),
                None => serde_json::from_str(given).unwrap_or_else(|_| given.to_owned()),
            };
            let name = item.name.unwrap_or_else(|| kind.trim_end_matches("_call").to_owned());
            let name = Alias { namespace: item.namespace, name, is_custom: false }.chat_name();
            let call = chat_equivalent::call(item.call_id, Some(name), &arguments);
            assistant(equivalent, |_| true).calls.push(call);
        }
        (Some("tool_search_output"), _) => {
            let found = item.tools.map_or("[]", RawValue::get).to_owned();
            equivalent.answer_call(item.call_id, vec![Part::Text(found)]);
        }
        (Some("function_call_output" | "custom_tool_call_output"), _) => {
            let parts = parts(equivalent, item.output);
            equivalent.answer_call(item.call_id, parts);
        }
        _ => {
            equivalent.at_best(Fidelity::Lost);
            // The guard should still know its text. A run of items without any needs one message.
            let parts = parts(equivalent, item.output);
            if !parts.is_empty()
                || equivalent.messages.last().is_none_or(|last| last.role != "tool")
            {
                equivalent.answer_call(item.call_id, parts);
            }
        }
    }
}

/// The assistant's turn that an item belongs to: the last message if it `has_room`, or a new one.
fn assistant(equivalent: &mut ChatEquivalent, has_room: impl Fn(&Message) -> bool) -> &mut Message {
    if !equivalent.messages.last().is_some_and(|last| last.role == "assistant" && has_room(last)) {
        equivalent.say("assistant", Vec::new());
    }
    let last = equivalent.messages.len() - 1;
    &mut equivalent.messages[last]
}

fn parts(equivalent: &mut ChatEquivalent, content: Option<&RawValue>) -> Vec<Part> {
    let Some(content) = content.map(RawValue::get) else { return Vec::new() };
    if let Ok(text) = serde_json::from_str(content) {
        return vec![Part::Text(text)];
    }
    let listed: Result<Vec<WirePart>, _> = serde_json::from_str(content);
    let count = listed.as_ref().ok().map(Vec::len);
    let part = |part: WirePart| part.text.map(Part::Text).or(part.image_url.map(Part::Image));
    let parts: Vec<Part> = listed.into_iter().flatten().filter_map(part).collect();
    if count != Some(parts.len()) {
        equivalent.at_best(Fidelity::Lost);
    }
    parts
}

fn add_settings(equivalent: &mut ChatEquivalent, original: &RequestJson) {
    let text: Value = original.get("text").unwrap_or_default();
    match text["format"].as_object().cloned() {
        Some(mut schema) if text["format"]["type"] == "json_schema" => {
            schema.shift_remove("type");
            equivalent
                .request
                .set("response_format", json!({"type": "json_schema", "json_schema": schema}));
        }
        Some(format) if text["format"]["type"] != "text" => {
            equivalent.request.set("response_format", format)
        }
        _ => {}
    }
    let reasoning: Value = original.get("reasoning").unwrap_or_default();
    if let Some(effort) = reasoning["effort"].as_str() {
        equivalent.request.set("reasoning_effort", effort);
        equivalent.at_best(Fidelity::Close);
    }
    let included: Vec<String> = original.get("include").unwrap_or_default();
    if included.iter().any(|extra| extra.ends_with("logprobs"))
        || original.get::<String>("truncation").is_some_and(|how| how != "disabled")
    {
        equivalent.at_best(Fidelity::Lost);
    }
}
