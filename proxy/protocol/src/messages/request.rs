//! A Messages request in chat's words.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::chat_equivalent::{self, ChatEquivalent, Fidelity, Function, Message, Part};
use crate::json::RequestJson;
use crate::lax;
use crate::request::{ParsedRequest, RequestInfo};

/// Fields that chat has too.
const CARRIED: &str = "model max_tokens stop_sequences temperature top_p top_k cache_salt \
    chat_template_kwargs kv_transfer_params vllm_xargs watermarking";
/// Fields that are converted here, or that don't reach the model on any server.
const KNOWN: &str = "messages system tools tool_choice thinking output_config stream metadata \
    service_tier cache_control context_management";
/// Kinds of tool that the client runs, or that only search. A date follows most.
const HARMLESS_TOOLS: [&str; 8] = [
    "custom",
    "function",
    "bash_2",
    "text_editor_2",
    "computer_",
    "memory_",
    "web_search",
    "tool_search",
];
/// A line that a coding agent adds for Anthropic's billing. Servers leave it out of the prompt.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

#[derive(Deserialize)]
struct Turn<'a> {
    role: String,
    #[serde(borrow)]
    content: &'a RawValue,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Block<'a> {
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
    thinking: Option<String>,
    source: Option<Source>,
    id: Option<String>,
    name: Option<String>,
    #[serde(borrow)]
    input: Option<&'a RawValue>,
    tool_use_id: Option<String>,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Source {
    url: Option<String>,
    media_type: Option<String>,
    data: Option<String>,
}

#[derive(Deserialize)]
struct Tool<'a> {
    name: String,
    description: Option<String>,
    #[serde(borrow)]
    input_schema: Option<&'a RawValue>,
    strict: Option<bool>,
    defer_loading: Option<bool>,
}

pub fn read(original: RequestJson) -> Option<ParsedRequest> {
    let mut equivalent = ChatEquivalent::new(&original, CARRIED, KNOWN);
    equivalent.request.rename("stop_sequences", "stop");
    if let Some(system) = original.get("system") {
        add_system(&mut equivalent, system);
    }
    for turn in original.get::<Vec<Turn>>("messages")? {
        match turn.role.as_str() {
            "system" => add_system(&mut equivalent, turn.content),
            _ => add_turn(&mut equivalent, turn),
        }
    }
    add_tools(&mut equivalent, &original);
    let hides_reasoning = add_settings(&mut equivalent, &original);
    let has_side_effects = runs_tools(&original);
    let mut parsed = equivalent.finish(original)?;
    parsed.info = RequestInfo { hides_reasoning, has_side_effects, ..parsed.info };
    Some(parsed)
}

/// Whether the server may run a tool that changes something. A kind that we don't know may be one.
fn runs_tools(request: &RequestJson) -> bool {
    #[derive(Deserialize)]
    struct Kind {
        #[serde(rename = "type")]
        kind: Option<String>,
    }
    let is_harmless = |Kind { kind }: &Kind| {
        kind.as_ref().is_none_or(|kind| HARMLESS_TOOLS.iter().any(|it| kind.starts_with(it)))
    };
    let are_harmless =
        || request.get("tools").is_some_and(|tools: Vec<Kind>| tools.iter().all(is_harmless));
    request.uses("mcp_servers")
        || request.uses("container")
        || (request.uses("tools") && !are_harmless())
}

/// Content is a string or a list of blocks. Anything else reads as one block of no known kind.
fn blocks(content: &RawValue) -> Vec<Block<'_>> {
    match serde_json::from_str(content.get()) {
        Ok(text) => vec![Block { kind: "text".into(), text: Some(text), ..Block::default() }],
        Err(_) => serde_json::from_str(content.get()).unwrap_or_else(|_| vec![Block::default()]),
    }
}

fn add_system(equivalent: &mut ChatEquivalent, content: &RawValue) {
    let blocks = blocks(content);
    if blocks.iter().any(|block| block.kind != "text") {
        equivalent.at_best(Fidelity::Lost);
    }
    let count = blocks.len();
    let mut texts: Vec<String> = blocks.into_iter().filter_map(|block| block.text).collect();
    texts.retain(|text| !text.is_empty() && !text.starts_with(BILLING_HEADER));
    if count != 1 || texts.len() != 1 {
        equivalent.at_best(Fidelity::Close);
    }
    match equivalent.messages.first_mut().map(|first| (&*first.role, &mut first.parts[..])) {
        _ if texts.is_empty() => {}
        // Many templates refuse a system message that isn't the first.
        Some(("system", [Part::Text(first)])) => {
            first.extend(texts);
            equivalent.at_best(Fidelity::Close);
        }
        Some(_) => {
            let parts = vec![Part::Text(texts.concat())];
            equivalent
                .messages
                .insert(0, Message { role: "system".into(), parts, ..Message::default() });
            equivalent.at_best(Fidelity::Close);
        }
        None => equivalent.say("system", vec![Part::Text(texts.concat())]),
    }
}

fn add_turn(equivalent: &mut ChatEquivalent, turn: Turn) {
    let mut message = Message { role: turn.role, ..Message::default() };
    for block in blocks(turn.content) {
        match block.kind.as_str() {
            "thinking" => message.reasoning.extend(block.thinking),
            "redacted_thinking" => equivalent.at_best(Fidelity::Close),
            "tool_use" => {
                let arguments = block.input.map_or("{}", RawValue::get);
                message.calls.push(chat_equivalent::call(block.id, block.name, arguments));
            }
            "tool_result" => add_result(equivalent, block),
            _ => message.parts.extend(part(equivalent, block)),
        }
    }
    if !message.parts.is_empty() || message.role == "assistant" {
        equivalent.messages.push(message);
    }
}

/// A tool's message takes only text, so its images follow in one of the user's.
fn add_result(equivalent: &mut ChatEquivalent, result: Block) {
    let (mut texts, mut images) = (Vec::new(), Vec::new());
    for block in result.content.map(blocks).unwrap_or_default() {
        match part(equivalent, block) {
            Some(Part::Text(text)) => texts.push(text),
            image => images.extend(image),
        }
    }
    equivalent.answer_call(result.tool_use_id, vec![Part::Text(texts.join("\n"))]);
    if !images.is_empty() {
        equivalent.say("user", images);
    }
}

fn part(equivalent: &mut ChatEquivalent, block: Block) -> Option<Part> {
    let part = match (block.kind.as_str(), block.source) {
        ("text", _) => block.text.map(Part::Text),
        ("image", Some(Source { url: Some(url), .. })) => Some(Part::Image(url)),
        ("image", Some(Source { media_type: Some(kind), data: Some(data), .. })) => {
            Some(Part::Image(format!("data:{kind};base64,{data}")))
        }
        _ => None,
    };
    if part.is_none() {
        equivalent.at_best(Fidelity::Lost);
    }
    part
}

fn add_tools(equivalent: &mut ChatEquivalent, original: &RequestJson) {
    let tools: Vec<Tool> = original.get("tools").unwrap_or_default();
    // One without a schema is run by the server, or has its definition there.
    let is_plain = |tool: &Tool| tool.input_schema.is_some() && tool.defer_loading != Some(true);
    if !tools.iter().all(is_plain) || (tools.is_empty() && original.uses("tools")) {
        equivalent.at_best(Fidelity::Lost);
    }
    let function = |Tool { name, description, input_schema, strict, .. }| Function {
        name,
        description,
        parameters: input_schema,
        strict,
    };
    equivalent.offer(tools.into_iter().map(function).collect());

    let choice: Value = original.get("tool_choice").unwrap_or_default();
    match choice["type"].as_str() {
        Some("any") => equivalent.choose_tool(json!("required")),
        Some("none") => equivalent.choose_tool(json!("none")),
        Some("tool") => equivalent.choose_tool(chat_equivalent::named_choice(&choice["name"])),
        _ => {}
    }
    if lax::convert(&choice["disable_parallel_tool_use"]) == Some(true) {
        equivalent.request.set("parallel_tool_calls", false);
    }
}

/// Returns whether the client may not be shown the reasoning.
fn add_settings(equivalent: &mut ChatEquivalent, original: &RequestJson) -> bool {
    let thinking: Value = original.get("thinking").unwrap_or_default();
    let output: Value = original.get("output_config").unwrap_or_default();
    if !(thinking.is_null() && output.is_null()) {
        equivalent.at_best(Fidelity::Close);
    }
    if thinking["type"] == "disabled" {
        equivalent.request.set_within("chat_template_kwargs", "enable_thinking", false);
    } else if let Some(effort) = output["effort"].as_str() {
        equivalent.request.set("reasoning_effort", effort);
    }
    if let Some(budget) = lax::convert::<u64>(&thinking["budget_tokens"]) {
        equivalent.request.set("thinking_token_budget", budget);
    }
    if let Some(schema) = output["format"].get("schema") {
        let schema = json!({"name": "json_schema", "schema": schema});
        equivalent
            .request
            .set("response_format", json!({"type": "json_schema", "json_schema": schema}));
    }
    thinking["display"] == "omitted"
}
