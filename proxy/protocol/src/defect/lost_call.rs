//! Finds a tool call that the server's parser has left as text.

use serde_json::Value;

use super::Place;
use super::expected::{Expected, ToolChoice};
use super::passage::Passage;

/// So many bytes show whether content begins as a call without markup does.
const OPENING: usize = 64;

/// Where it begins, in an answer that has no call.
pub fn find(expected: &Expected, reasoning: &Passage, content: &Passage) -> Option<Place> {
    if !expected.has_tools() {
        return None;
    }
    let names_tool = |text: &str| expected.tools().iter().any(|tool| text.contains(&tool.name));
    let text = &content.text;
    let from = match (content.call_markup, content.markup) {
        _ if is_bare(expected, text) => Place::Content(0),
        (Some(at), other) if names_tool(text) => Place::Content(other.map_or(at, |it| it.min(at))),
        // Harmony has no marker of its own for a call.
        (_, Some(at)) if text.contains("to=functions.") => Place::Content(at),
        _ if content.is_blank() && names_tool(&reasoning.text) => {
            Place::Reasoning(reasoning.call_markup?)
        }
        _ => return None,
    };
    (expected.tool_choice() != ToolChoice::None).then_some(from)
}

/// Llama and Granite write a call as bare JSON or Python, once their marker is dropped.
pub fn may_be_bare(expected: &Expected, content: &str) -> bool {
    let text = content.trim_start();
    if !text.starts_with(['{', '[']) || !expected.has_tools() {
        return false;
    }
    let opening = &text[..text.floor_char_boundary(OPENING)];
    let named = || expected.tools().iter().any(|tool| opening.contains(&tool.name));
    expected.format().is_none()
        && (text.len() < OPENING || named() || opening.contains("\"arguments\""))
}

fn is_bare(expected: &Expected, content: &str) -> bool {
    if !may_be_bare(expected, content) {
        return false;
    }
    let text = content.trim();
    let is_tool = |name: &str| expected.tool(name).is_some();
    let Ok(json) = serde_json::from_str::<Value>(text) else {
        let python = text.strip_prefix('[').filter(|_| text.ends_with(")]"));
        return python.and_then(|it| it.split_once('(')).is_some_and(|(name, _)| is_tool(name));
    };
    let call = json.get(0).unwrap_or(&json);
    call["name"].as_str().is_some_and(is_tool)
        && (call.get("arguments").is_some() || call.get("parameters").is_some())
}
