//! What Kimi's Python tokenizer does to a template's variables before it renders.

mod schema;
mod typescript;

use plumbline_jinja::{Dict, Result, Value};

use super::joined;
use crate::request::Request;

/// From K2.5 on, the template prints the tools from this variable.
pub const TOOLS_VARIABLE: &str = "tools_ts_str";
/// The tokenizer's own arguments, which it passes on.
const SWITCHES: [&str; 2] = ["thinking", "preserve_thinking"];

pub struct Kimi {
    sorts_tools: bool,
    defaults: Vec<(&'static str, bool)>,
}

impl Kimi {
    /// `code` is the tokenizer's source, if the model has it. The first releases changed nothing.
    pub fn new(code: Option<&str>) -> Self {
        let default = |name| {
            let (_, rest) = code?.split_once(&format!(" {name}: bool = "))?;
            Some((name, rest.starts_with("True")))
        };
        Self {
            sorts_tools: code.is_none_or(|code| code.contains("deep_sort_dict(tools)")),
            defaults: SWITCHES.into_iter().filter_map(default).collect(),
        }
    }

    pub fn supply(&self, variables: &mut Dict, prints_typescript: bool) -> Result<()> {
        for &(name, default) in &self.defaults {
            if variables.get(name).is_none_or(Value::is_none) {
                variables.insert(name.into(), default.into())?;
            }
        }
        let Some(tools) = variables.get("tools").filter(|it| it.is_true()) else { return Ok(()) };
        let tools = if self.sorts_tools { sorted(tools)? } else { tools.clone() };
        if prints_typescript
            && let Some(text) = typescript::namespace(tools.as_list().unwrap_or_default())?
        {
            variables.insert(TOOLS_VARIABLE.into(), text.into())?;
        }
        variables.insert("tools".into(), tools)
    }
}

/// The request as vLLM hands it to Kimi's template. It doesn't see that the template takes parts,
/// so it joins them, and it gives each function the keys of its own type.
pub fn as_vllm_for_kimi(mut request: Request, image_marker: Option<&str>) -> Result<Request> {
    for message in &mut request.messages {
        if let Some(content) = message.field("content") {
            *message =
                message.dict()?.with("content", joined(content, image_marker)?.into())?.into();
        }
    }
    let retyped = |tool: &Value| {
        let field = |key| tool.field("function")?.field(key).cloned();
        let always = ["name", "description", "parameters"]
            .map(|key| (key, field(key).unwrap_or(Value::None)));
        let function =
            Dict::of(always.into_iter().chain(field("strict").map(|it| ("strict", it))))?;
        Dict::of([("type", "function".into()), ("function", function.into())]).map(Value::from)
    };
    if let Some(tools) = request.variable("tools").and_then(Value::as_list) {
        let tools = Value::list(tools.iter().map(retyped).collect::<Result<_>>()?)?;
        request.variables.insert("tools".into(), tools)?;
    }
    Ok(request)
}

/// With the keys of every object in order.
fn sorted(value: &Value) -> Result<Value> {
    if let Some(items) = value.as_list() {
        return Value::list(items.iter().map(sorted).collect::<Result<_>>()?);
    }
    let Some(dict) = value.as_dict() else { return Ok(value.clone()) };
    let entries = dict.iter().map(|(key, value)| Ok((key.str()?, sorted(value)?)));
    let mut entries = entries.collect::<Result<Vec<_>>>()?;
    entries.sort_unstable_by_key(|&(key, _)| key);
    Dict::of(entries).map(Value::from)
}
