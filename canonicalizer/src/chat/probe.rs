//! Learns what a template can take, and how it ends a turn, by rendering small conversations.
//!
//! vLLM looks in the source for a loop over `content` instead. That gives one answer for all
//! roles, though many templates take parts from the user and print a tool's as a Python list.

use plumbline_jinja::{Dict, Loader, Template, Value};
use serde_json::json;

use crate::Tokenizer;

const ROLES: [&str; 5] = ["user", "system", "developer", "assistant", "tool"];
const TEXT: &str = "PlumblineProbeText";
/// An extra key's value in a part. It shows only if the whole part is printed.
const LEAK: &str = "PlumblineProbeLeak";
const STEPS: usize = 200_000;
const MAX_END_BYTES: usize = 256;

/// What a template takes as one role's content.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Text,
    Parts,
    Either,
}

#[derive(Clone, Copy)]
pub struct Capabilities {
    forms: [Form; ROLES.len()],
    /// It shows an assistant's tool calls only if the content is null.
    pub needs_null: bool,
    pub developer: bool,
    pub thinking_switch: bool,
}

impl Capabilities {
    /// An unknown role is taken to be like the user.
    pub fn form(&self, role: &str) -> Form {
        self.forms[ROLES.iter().position(|known| *known == role).unwrap_or(0)]
    }

    pub fn without_parts(&self) -> Self {
        let forms = self.forms.map(|form| if form == Form::Either { Form::Text } else { form });
        Self { forms, ..*self }
    }

    fn message(&self, role: &str, text: &str) -> serde_json::Value {
        match self.form(role) {
            Form::Parts => json!({"role": role, "content": [{"type": "text", "text": text}]}),
            _ => json!({"role": role, "content": text}),
        }
    }
}

pub struct Probe<'a> {
    pub template: &'a Template,
    pub variables: &'a Dict,
}

impl Probe<'_> {
    pub fn capabilities(&self, source: &str) -> Capabilities {
        let developer = source.contains("'developer'") || source.contains("\"developer\"");
        let (forms, thinking_switch) =
            ([Form::Either; ROLES.len()], source.contains("enable_thinking"));
        let mut capabilities =
            Capabilities { forms, needs_null: false, developer, thinking_switch };
        for (index, role) in ROLES.into_iter().enumerate() {
            let shows = |content| {
                let message =
                    json!({"role": role, "content": content, "tool_call_id": "a1B2c3D4e"});
                let user = capabilities.message("user", "a");
                let messages = match role {
                    "user" => json!([message]),
                    "assistant" => json!([user, message, user]),
                    "tool" => {
                        json!([user, calling(capabilities.message("assistant", ""), "f"), message])
                    }
                    _ => json!([message, user]),
                };
                self.render(messages)
                    .is_some_and(|text| text.contains(TEXT) && !text.contains(LEAK))
            };
            let parts = json!([{"type": "text", "text": TEXT, "probe": LEAK}]);
            capabilities.forms[index] = match (shows(json!(TEXT)), shows(parts)) {
                (true, true) => Form::Either,
                (true, false) => Form::Text,
                (false, true) => Form::Parts,
                (false, false) => capabilities.forms[0],
            };
        }
        let shows_call = |assistant| {
            let messages = json!([capabilities.message("user", "a"), calling(assistant, TEXT)]);
            self.render(messages).is_some_and(|text| text.contains(TEXT))
        };
        let needs_null = !shows_call(capabilities.message("assistant", ""))
            && shows_call(json!({"role": "assistant", "content": null}));
        Capabilities { needs_null, ..capabilities }
    }

    /// The first special token after an assistant's last answer. Some templates write none, and
    /// then the one that opens the user's next turn ends it.
    pub fn end_of_turn(&self, capabilities: &Capabilities, tokenizer: &Tokenizer) -> Option<u32> {
        let (user, answer) =
            (capabilities.message("user", LEAK), capabilities.message("assistant", TEXT));
        [json!([user, answer]), json!([user, answer, user])].into_iter().find_map(|messages| {
            let text = self.render(messages)?;
            let between = text.rsplit_once(TEXT)?.1.split(LEAK).next()?;
            let between = &between[..between.floor_char_boundary(MAX_END_BYTES)];
            tokenizer.encode(between).ok()?.into_iter().find(|&id| tokenizer.is_special(id))
        })
    }

    /// Tries with a tool too, since some templates need one.
    fn render(&self, messages: serde_json::Value) -> Option<String> {
        let parameters = json!({"type": "object", "properties": {}, "required": []});
        let function = json!({"name": "f", "description": "d", "parameters": parameters});
        [json!(null), json!([{"type": "function", "function": function}])].iter().find_map(
            |tools| {
                let given = json!({
                    "messages": messages, "tools": tools,
                    "documents": null, "add_generation_prompt": false,
                });
                let given: Value = Loader::default().load(&given.to_string()).ok()?;
                let mut variables = self.variables.filtered(|_, _| true).ok()?;
                for (name, value) in given.as_dict()?.iter() {
                    variables.insert(name.clone(), value.clone()).ok()?;
                }
                self.template.render(&variables, None, STEPS).ok()
            },
        )
    }
}

fn calling(mut assistant: serde_json::Value, name: &str) -> serde_json::Value {
    let function = json!({"name": name, "arguments": {}});
    assistant["tool_calls"] =
        json!([{"id": "a1B2c3D4e", "type": "function", "function": function}]);
    assistant
}
