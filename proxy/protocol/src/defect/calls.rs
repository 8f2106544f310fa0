//! Holds an answer's tool calls to the request.

use serde_json::Value;

use super::DefectKind::{RepeatedCalls, Schema, ToolCall};
use super::expected::{Expected, ToolChoice};
use super::{Context, Defect, schema};
use crate::event::CallDelta;

/// Two may be two throws of a die. More may be too, if the prompt names their number.
const MANY_CALLS: usize = 3;

/// The worst comes first. `is_cut` says that the token limit ended the answer.
pub fn defects(context: Context<'_>, calls: &[CallDelta], is_cut: bool) -> Vec<Defect> {
    let (expected, mut found) = (context.expected, Vec::new());
    let copies = most_copies(calls);
    if copies >= MANY_CALLS && !context.prompt.names_number(copies) {
        found.push(RepeatedCalls.because("the same call comes three times or more"));
    }
    let choice = expected.tool_choice();
    let is_chosen = |call: &CallDelta, name: &str| {
        call.name == name || expected.tool(&call.name).is_some_and(|tool| tool.name == name)
    };
    // The limit may have cut the last call anywhere, its name included.
    let whole = &calls[..calls.len().saturating_sub(is_cut.into())];
    let forbidden = match &choice {
        ToolChoice::None if !calls.is_empty() => Some("`tool_choice` forbids calls"),
        ToolChoice::Required | ToolChoice::Named(_) if calls.is_empty() && !is_cut => {
            Some("`tool_choice` demands a call")
        }
        ToolChoice::Named(name) if !whole.iter().all(|call| is_chosen(call, name)) => {
            Some("`tool_choice` names another tool")
        }
        _ if calls.len() > 1 && !expected.allows_parallel_calls() => {
            Some("parallel calls are forbidden")
        }
        _ => None,
    };
    found.extend(forbidden.map(|detail| ToolCall.because(detail)));
    let mut own: Vec<_> = whole.iter().filter_map(|call| defect_of(expected, call)).collect();
    own.sort_by_key(|defect| defect.kind == Schema);
    found.extend(own.first());
    found
}

fn most_copies(calls: &[CallDelta]) -> usize {
    let mut sorted: Vec<_> = calls.iter().map(|call| (&call.name, &call.arguments)).collect();
    sorted.sort_unstable();
    // One without arguments can only differ by being called again.
    sorted.retain(|(_, arguments)| arguments.contains(char::is_alphanumeric));
    sorted.chunk_by(|one, next| one == next).map(<[_]>::len).max().unwrap_or(0)
}

fn defect_of(expected: &Expected, call: &CallDelta) -> Option<Defect> {
    if !call.is_function() {
        return None;
    }
    let Some(tool) = expected.tool(&call.name) else {
        let tools = expected.tools();
        let is_listed = !tools.is_empty() && !tools.iter().any(|tool| tool.is_open_ended);
        return is_listed.then(|| ToolCall.because("the name is not among the request's tools"));
    };
    let schema = expected.schema_of(tool)?;
    // Servers write no text at all for a call without arguments.
    let text = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
    let arguments = match serde_json::from_str::<Value>(text) {
        Ok(arguments) if arguments.is_object() => arguments,
        // Deep nesting, a huge number and half a surrogate pair are all JSON, but no `Value`.
        Err(_) if serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok() => return None,
        _ => return Some(ToolCall.because("the arguments are not a JSON object")),
    };
    let kind = if tool.is_strict { ToolCall } else { Schema };
    schema::is_broken_by(schema, &arguments)
        .then(|| kind.because("the arguments break the tool's schema"))
}
