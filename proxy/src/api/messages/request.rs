//! A Messages request in chat's words.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::api::Understood;
use crate::api::twin::{self, Fidelity, Function, Message, Part, Twin};
use crate::chat::ChatRequest;

/// Fields that chat has too.
const CARRIED: &str = "model max_tokens stop_sequences temperature top_p top_k cache_salt \
    chat_template_kwargs kv_transfer_params vllm_xargs watermarking";
/// Fields that are converted here, or that don't reach the model on any server.
const KNOWN: &str = "messages system tools tool_choice thinking output_config stream metadata \
    service_tier cache_control context_management";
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

pub fn read(original: ChatRequest) -> Option<Understood> {
    let mut twin = Twin::new(&original, CARRIED, KNOWN);
    twin.request.rename("stop_sequences", "stop");
    if let Some(system) = original.get("system") {
        add_system(&mut twin, system);
    }
    for turn in original.get::<Vec<Turn>>("messages")? {
        match turn.role.as_str() {
            "system" => add_system(&mut twin, turn.content),
            _ => add_turn(&mut twin, turn),
        }
    }
    add_tools(&mut twin, &original);
    let hides_reasoning = add_settings(&mut twin, &original);
    let mut understood = twin.finish(original)?;
    understood.asked.hides_reasoning = hides_reasoning;
    Some(understood)
}

/// Content is a string or a list of blocks. Anything else reads as one block of no known kind.
fn blocks(content: &RawValue) -> Vec<Block<'_>> {
    match serde_json::from_str(content.get()) {
        Ok(text) => vec![Block { kind: "text".into(), text: Some(text), ..Block::default() }],
        Err(_) => serde_json::from_str(content.get()).unwrap_or_else(|_| vec![Block::default()]),
    }
}

fn add_system(twin: &mut Twin, content: &RawValue) {
    let blocks = blocks(content);
    if blocks.iter().any(|block| block.kind != "text") {
        twin.at_best(Fidelity::Lost);
    }
    let count = blocks.len();
    let mut texts: Vec<String> = blocks.into_iter().filter_map(|block| block.text).collect();
    texts.retain(|text| !text.is_empty() && !text.starts_with(BILLING_HEADER));
    if count != 1 || texts.len() != 1 {
        twin.at_best(Fidelity::Close);
    }
    match twin.messages.first_mut().map(|first| (&*first.role, &mut first.parts[..])) {
        _ if texts.is_empty() => {}
        // Many templates refuse a system message that isn't the first.
        Some(("system", [Part::Text(first)])) => {
            first.extend(texts);
            twin.at_best(Fidelity::Close);
        }
        Some(_) => {
            let parts = vec![Part::Text(texts.concat())];
            twin.messages.insert(0, Message { role: "system".into(), parts, ..Message::default() });
            twin.at_best(Fidelity::Close);
        }
        None => twin.say("system", vec![Part::Text(texts.concat())]),
    }
}

fn add_turn(twin: &mut Twin, turn: Turn) {
    let mut message = Message { role: turn.role, ..Message::default() };
    for block in blocks(turn.content) {
        match block.kind.as_str() {
            "thinking" => message.reasoning.extend(block.thinking),
            "redacted_thinking" => twin.at_best(Fidelity::Close),
            "tool_use" => {
                let arguments = block.input.map_or("{}", RawValue::get);
                message.calls.push(twin::call(block.id, block.name, arguments));
            }
            "tool_result" => add_result(twin, block),
            _ => message.parts.extend(part(twin, block)),
        }
    }
    if !message.parts.is_empty() || message.role == "assistant" {
        twin.messages.push(message);
    }
}

/// A tool's message takes only text, so its images follow in one of the user's.
fn add_result(twin: &mut Twin, result: Block) {
    let (mut texts, mut images) = (Vec::new(), Vec::new());
    for block in result.content.map(blocks).unwrap_or_default() {
        match part(twin, block) {
            Some(Part::Text(text)) => texts.push(text),
            image => images.extend(image),
        }
    }
    twin.answer_call(result.tool_use_id, vec![Part::Text(texts.join("\n"))]);
    if !images.is_empty() {
        twin.say("user", images);
    }
}

fn part(twin: &mut Twin, block: Block) -> Option<Part> {
    let part = match (block.kind.as_str(), block.source) {
        ("text", _) => block.text.map(Part::Text),
        ("image", Some(Source { url: Some(url), .. })) => Some(Part::Image(url)),
        ("image", Some(Source { media_type: Some(kind), data: Some(data), .. })) => {
            Some(Part::Image(format!("data:{kind};base64,{data}")))
        }
        _ => None,
    };
    if part.is_none() {
        twin.at_best(Fidelity::Lost);
    }
    part
}

fn add_tools(twin: &mut Twin, original: &ChatRequest) {
    let tools: Vec<Tool> = original.get("tools").unwrap_or_default();
    // One without a schema is run by the server, or has its definition there.
    let is_plain = |tool: &Tool| tool.input_schema.is_some() && tool.defer_loading != Some(true);
    if !tools.iter().all(is_plain) || (tools.is_empty() && original.uses("tools")) {
        twin.at_best(Fidelity::Lost);
    }
    let function = |Tool { name, description, input_schema, strict, .. }| Function {
        name,
        description,
        parameters: input_schema,
        strict,
    };
    twin.offer(tools.into_iter().map(function).collect());

    let choice: Value = original.get("tool_choice").unwrap_or_default();
    match choice["type"].as_str() {
        Some("any") => twin.choose_tool(json!("required")),
        Some("none") => twin.choose_tool(json!("none")),
        Some("tool") => twin.choose_tool(twin::named_choice(&choice["name"])),
        _ => {}
    }
    if choice["disable_parallel_tool_use"] == true {
        twin.request.set("parallel_tool_calls", false);
    }
}

/// Returns whether the client may not be shown the reasoning.
fn add_settings(twin: &mut Twin, original: &ChatRequest) -> bool {
    let thinking: Value = original.get("thinking").unwrap_or_default();
    let output: Value = original.get("output_config").unwrap_or_default();
    if !(thinking.is_null() && output.is_null()) {
        twin.at_best(Fidelity::Close);
    }
    if thinking["type"] == "disabled" {
        twin.request.set_within("chat_template_kwargs", "enable_thinking", false);
    } else if let Some(effort) = output["effort"].as_str() {
        twin.request.set("reasoning_effort", effort);
    }
    if let Some(budget) = thinking["budget_tokens"].as_u64() {
        twin.request.set("thinking_token_budget", budget);
    }
    if let Some(schema) = output["format"].get("schema") {
        let schema = json!({"name": "json_schema", "schema": schema});
        twin.request.set("response_format", json!({"type": "json_schema", "json_schema": schema}));
    }
    thinking["display"] == "omitted"
}
