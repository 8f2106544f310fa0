//! A Messages request in chat's words.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::tools::{self, Changes};
use crate::chat_equivalent::{self, ChatEquivalent, Fidelity, Message, Part};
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
    tool_name: Option<String>,
    #[serde(borrow)]
    tool: Option<&'a RawValue>,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Source {
    url: Option<String>,
    media_type: Option<String>,
    data: Option<String>,
}

pub fn read(original: RequestJson) -> Option<ParsedRequest> {
    let mut equivalent = ChatEquivalent::new(&original, CARRIED, KNOWN);
    equivalent.request.rename("stop_sequences", "stop");
    let mut changes = Changes::default();
    if let Some(system) = original.get("system") {
        add_system(&mut equivalent, &mut changes, system);
    }
    for turn in original.get::<Vec<Turn>>("messages")? {
        match turn.role.as_str() {
            "system" => add_system(&mut equivalent, &mut changes, turn.content),
            _ => add_turn(&mut equivalent, &mut changes, turn),
        }
    }
    tools::add(&mut equivalent, &original, changes);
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

fn add_system<'a>(
    equivalent: &mut ChatEquivalent,
    changes: &mut Changes<'a>,
    content: &'a RawValue,
) {
    let mut blocks = blocks(content);
    blocks.retain(|block| !block.note_in(changes));
    if blocks.iter().any(|block| block.kind != "text") {
        equivalent.at_best(Fidelity::Lost);
    }
    let count = blocks.len();
    let mut texts: Vec<String> = blocks.into_iter().filter_map(|block| block.text).collect();
    texts.retain(|text| !text.is_empty() && !text.starts_with(BILLING_HEADER));
    if count != 1 || texts.len() != 1 {
        equivalent.at_best(Fidelity::Close);
    }
    if !texts.is_empty() {
        equivalent.say("system", vec![Part::Text(texts.concat())]);
    }
}

fn add_turn<'a>(equivalent: &mut ChatEquivalent, changes: &mut Changes<'a>, turn: Turn<'a>) {
    let mut message = Message { role: turn.role, ..Message::default() };
    for block in blocks(turn.content) {
        match block.kind.as_str() {
            "thinking" => message.reasoning.extend(block.thinking),
            "redacted_thinking" => equivalent.at_best(Fidelity::Close),
            "tool_use" => {
                let arguments = block.input.map_or("{}", RawValue::get);
                message.calls.push(chat_equivalent::call(block.id, block.name, arguments));
            }
            "tool_result" => add_result(equivalent, changes, block),
            _ if block.note_in(changes) => {}
            _ => message.parts.extend(part(equivalent, block)),
        }
    }
    if !message.parts.is_empty() || message.role == "assistant" {
        equivalent.messages.push(message);
    }
}

impl<'a> Block<'a> {
    /// False if it is no block that changes the tools.
    fn note_in(&self, changes: &mut Changes<'a>) -> bool {
        match (&*self.kind, self.tool, self.tool_name.as_ref().or(self.name.as_ref())) {
            ("tool_addition", Some(tool), _) => changes.add(tool),
            ("tool_removal", Some(tool), _) => changes.remove(tool),
            ("tool_reference", _, Some(name)) => changes.load(name),
            _ => return false,
        }
        true
    }
}

/// A tool's message takes only text, so its images follow in one of the user's.
fn add_result<'a>(equivalent: &mut ChatEquivalent, changes: &mut Changes<'a>, result: Block<'a>) {
    let (mut texts, mut images) = (Vec::new(), Vec::new());
    for block in result.content.map(blocks).unwrap_or_default() {
        if block.note_in(changes) {
            texts.extend(block.tool_name);
            continue;
        }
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
