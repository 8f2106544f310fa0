//! A Messages request's tools as chat's functions.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::chat_equivalent::{self, ChatEquivalent, Fidelity, Function};
use crate::json::RequestJson;
use crate::lax;

#[derive(Deserialize)]
struct Tool<'a> {
    #[serde(default, rename = "type")]
    kind: Option<String>,
    name: String,
    description: Option<String>,
    #[serde(borrow)]
    input_schema: Option<&'a RawValue>,
    strict: Option<bool>,
    defer_loading: Option<bool>,
}

/// A tool that a block adds or removes, by its name or with its definition.
#[derive(Default, Deserialize)]
struct Change<'a> {
    name: Option<String>,
    #[serde(borrow)]
    definition: Option<Tool<'a>>,
}

/// What the conversation has done to the request's tools. A template sees only one list.
#[derive(Default)]
pub struct Changes<'a> {
    defined: Vec<Tool<'a>>,
    /// Whether each was last loaded or removed.
    is_loaded: HashMap<String, bool>,
}

impl<'a> Changes<'a> {
    pub fn load(&mut self, name: &str) {
        self.is_loaded.insert(name.to_owned(), true);
    }

    pub fn add(&mut self, change: &'a RawValue) {
        let Change { name, definition } = serde_json::from_str(change.get()).unwrap_or_default();
        let name = name.or_else(|| Some(definition.as_ref()?.name.clone()));
        self.is_loaded.extend(name.map(|name| (name, true)));
        self.defined.extend(definition);
    }

    pub fn remove(&mut self, change: &RawValue) {
        let Change { name, .. } = serde_json::from_str(change.get()).unwrap_or_default();
        self.is_loaded.extend(name.map(|name| (name, false)));
    }
}

pub fn add(equivalent: &mut ChatEquivalent, original: &RequestJson, changes: Changes) {
    let declared: Vec<Tool> = original.get("tools").unwrap_or_default();
    if declared.is_empty() && original.uses("tools") {
        equivalent.at_best(Fidelity::Lost);
    }
    let (mut functions, mut offered) = (Vec::new(), HashSet::new());
    // The last definition of a name holds.
    for tool in declared.into_iter().chain(changes.defined).rev() {
        let Tool { kind, name, description, input_schema, strict, defer_loading } = tool;
        let is_loaded = changes.is_loaded.get(&name).copied();
        let is_search =
            kind.is_some_and(|it| it.starts_with("web_search") || it.starts_with("tool_search"));
        match input_schema.map(Cow::Borrowed) {
            // An inference server runs no search. Any other has its definition at Anthropic.
            None => equivalent.at_best(if is_search { Fidelity::Close } else { Fidelity::Lost }),
            Some(_) if is_loaded == Some(false) || !offered.insert(name.clone()) => {}
            parameters => {
                let defer_loading = defer_loading == Some(true) && is_loaded.is_none();
                functions.push(Function { name, description, parameters, strict, defer_loading });
            }
        }
    }
    functions.reverse();
    equivalent.offer(functions);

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
