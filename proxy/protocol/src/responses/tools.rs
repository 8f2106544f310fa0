//! A Responses request's tools as chat's functions, in the way that vLLM shows them to a model.

use std::borrow::Cow;
use std::collections::HashSet;

use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::aliases::Alias;
use crate::chat_equivalent::{self, ChatEquivalent, Fidelity, Function};
use crate::json::RequestJson;

#[derive(Deserialize)]
struct Tool<'a> {
    #[serde(rename = "type")]
    kind: String,
    name: Option<String>,
    description: Option<String>,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
    strict: Option<bool>,
    defer_loading: Option<bool>,
    /// The grammar of a custom tool's input.
    format: Option<Value>,
    /// Those of a namespace.
    #[serde(default)]
    tools: Vec<Tool<'a>>,
}

/// `found` are the lists that searches for tools have given, whose tools are deferred no longer.
pub fn add(
    equivalent: &mut ChatEquivalent,
    original: &RequestJson,
    found: &[&RawValue],
) -> Vec<Alias> {
    let declared: Vec<Tool> = original.get("tools").unwrap_or_default();
    if declared.is_empty() && original.uses("tools") {
        equivalent.at_best(Fidelity::Lost);
    }
    let found = found.iter().filter_map(|list| serde_json::from_str::<Vec<Tool>>(list.get()).ok());
    let found: Vec<_> = flattened(found.flatten()).collect();
    let found_names: HashSet<_> = found.iter().map(|(alias, _)| alias.chat_name()).collect();
    let (mut functions, mut aliases, mut offered) = (Vec::new(), Vec::new(), HashSet::new());
    for (alias, tool) in flattened(declared.into_iter()).chain(found) {
        match &*tool.kind {
            "function" | "custom" if offered.insert(alias.chat_name()) => {
                let is_found = found_names.contains(&alias.chat_name());
                functions.push(tool.into_function(&alias, is_found));
                aliases.extend((alias.is_custom || alias.namespace.is_some()).then_some(alias));
            }
            // An inference server has no web to search. An answer can do without a search for tools.
            kind if ["function", "custom", "tool_search"].contains(&kind)
                || kind.starts_with("web_search") =>
            {
                equivalent.at_best(Fidelity::Close)
            }
            _ => equivalent.at_best(Fidelity::Lost),
        }
    }
    equivalent.offer(functions);
    add_choice(equivalent, original);
    aliases
}

fn flattened<'a>(tools: impl Iterator<Item = Tool<'a>>) -> impl Iterator<Item = (Alias, Tool<'a>)> {
    tools.flat_map(|tool| {
        let (namespace, members) = match &*tool.kind {
            "namespace" => (tool.name, tool.tools),
            _ => (None, vec![tool]),
        };
        members.into_iter().map(move |tool| {
            let (namespace, name) = (namespace.clone(), tool.name.clone().unwrap_or_default());
            (Alias { namespace, name, is_custom: tool.kind == "custom" }, tool)
        })
    })
}

impl<'a> Tool<'a> {
    fn into_function(self, alias: &Alias, is_found: bool) -> Function<'a> {
        let (mut description, mut parameters) =
            (self.description, self.parameters.map(Cow::Borrowed));
        if alias.is_custom {
            let schema = json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]});
            parameters = to_raw_value(&schema).ok().map(Cow::Owned);
            let format = self.format.unwrap_or_default();
            if let Some(grammar) = format["definition"].as_str() {
                let note = format!("\n\nIts `input` has to fit this grammar:\n{grammar}");
                description.get_or_insert_default().push_str(&note);
            }
        }
        let defer_loading = self.defer_loading == Some(true) && !is_found;
        Function {
            name: alias.chat_name(),
            description,
            parameters,
            strict: self.strict,
            defer_loading,
        }
    }
}

fn add_choice(equivalent: &mut ChatEquivalent, original: &RequestJson) {
    match original.get("tool_choice") {
        None => {}
        Some(word @ Value::String(_)) => equivalent.choose_tool(word),
        Some(choice) => {
            let text = |field: &str| choice[field].as_str().map(str::to_owned);
            let (namespace, name) = (text("namespace"), text("name").unwrap_or_default());
            let name = Alias { namespace, name, is_custom: false }.chat_name();
            equivalent.choose_tool(chat_equivalent::named_choice(&name.into()));
            if choice["type"] != "function" && choice["type"] != "custom" {
                equivalent.at_best(Fidelity::Lost);
            }
        }
    }
}
