//! Tools that chat has no form for, and their calls.
//!
//! Servers show a model a namespace's tool under a longer name, and a custom tool as a function of
//! one string. A chat equivalent does the same, so its calls have to be turned back.

use crate::event::CallDelta;

pub const CUSTOM_CALL: &str = "custom_tool_call";

#[derive(Clone)]
pub struct Alias {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

impl Alias {
    /// As vLLM has it.
    pub fn chat_name(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{namespace}__{}", self.name),
            None => self.name.clone(),
        }
    }

    /// Gives `call` this name and kind.
    pub fn apply(&self, call: &mut CallDelta) {
        call.name.clone_from(&self.name);
        if let Some(namespace) = &self.namespace {
            call.extras.set("namespace", namespace);
        }
        if self.is_custom {
            call.extras.set("type", CUSTOM_CALL);
        }
    }
}
