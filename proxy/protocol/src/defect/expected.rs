//! What a request allows its answer, in the words of chat, responses or messages.

use std::sync::{Arc, OnceLock};

use serde_json::Value;

use super::tools::{self, Input, Tool};
use crate::json::RequestJson;

/// Each part is read when it is first needed, which for most answers is never.
pub struct Expected {
    /// As the client sent it. A request of another API may have no chat form.
    request: RequestJson,
    has_tools: bool,
    tools: OnceLock<Arc<[Tool]>>,
    format: OnceLock<Option<Format>>,
}

/// JSON that the content has to be.
pub struct Format {
    pub schema: Option<String>,
}

#[derive(PartialEq, Eq)]
pub enum ToolChoice {
    Auto,
    None,
    Required,
    Named(String),
}

impl Expected {
    pub fn new(request: RequestJson) -> Self {
        let has_tools = request.uses("tools");
        Self { request, has_tools, tools: OnceLock::new(), format: OnceLock::new() }
    }

    pub(super) fn request(&self) -> &RequestJson {
        &self.request
    }

    pub fn has_tools(&self) -> bool {
        self.has_tools
    }

    /// Empty if they can't be read.
    pub(super) fn tools(&self) -> &[Tool] {
        self.tools.get_or_init(|| tools::read(self.request.raw("tools").map_or(&[], |raw| raw)))
    }

    pub(super) fn tool(&self, name: &str) -> Option<&Tool> {
        let is_qualified = |tool: &&Tool| {
            let namespace = name.strip_suffix(&*tool.name).filter(|_| tool.is_in_namespace);
            namespace.is_some_and(|it| it.ends_with(['_', '.']))
        };
        let tools = self.tools();
        let mut named = tools.iter().filter(|tool| tool.name == name);
        named.next().or_else(|| tools.iter().find(is_qualified))
    }

    /// `None` if it isn't known, as when namespaces have several tools of this name.
    pub(super) fn schema_of(&self, tool: &Tool) -> Option<&[u8]> {
        let namesakes = self.tools().iter().filter(|other| other.name == tool.name);
        match &tool.input {
            _ if namesakes.count() > 1 => None,
            Input::Schema(range) => self.request.raw("tools")?.get(range.clone()),
            Input::AnyObject => Some(b"{}"),
            Input::Unknown => None,
        }
    }

    pub(super) fn tool_choice(&self) -> ToolChoice {
        let choice = self.request.get::<Value>("tool_choice").unwrap_or_default();
        let names = [&choice["function"]["name"], &choice["custom"]["name"], &choice["name"]];
        let modes = [&choice, &choice["allowed_tools"]["mode"], &choice["mode"], &choice["type"]];
        match (names.into_iter().find_map(Value::as_str), modes.into_iter().find_map(Value::as_str))
        {
            (Some(name), _) => ToolChoice::Named(name.to_owned()),
            (_, Some("none")) => ToolChoice::None,
            (_, Some("required" | "any")) => ToolChoice::Required,
            _ => ToolChoice::Auto,
        }
    }

    pub(super) fn allows_parallel_calls(&self) -> bool {
        let choice = self.request.get::<Value>("tool_choice").unwrap_or_default();
        self.request.get("parallel_tool_calls") != Some(false)
            && choice["disable_parallel_tool_use"] != true
    }

    pub fn format(&self) -> Option<&Format> {
        let read = || {
            let within = |field| Some(self.request.get::<Value>(field)?.get_mut("format")?.take());
            let format: Value = (self.request.get("response_format"))
                .or_else(|| within("text"))
                .or_else(|| within("output_config"))
                .or_else(|| self.request.get("output_format"))?;
            let schema = format.pointer("/json_schema/schema").or(format.get("schema"));
            matches!(format["type"].as_str()?, "json_object" | "json_schema")
                .then(|| Format { schema: schema.map(Value::to_string) })
        };
        self.format.get_or_init(read).as_ref()
    }

    /// Whether the tools' descriptions or the conversation, however long, spell out these words.
    pub(super) fn mentions(&self, words: &str) -> bool {
        let mut parts = ["tools", "messages", "input"].iter().filter_map(|it| self.request.raw(it));
        parts.any(|raw| memchr::memmem::find(raw, words.as_bytes()).is_some())
    }
}
