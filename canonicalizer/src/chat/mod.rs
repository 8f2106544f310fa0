//! `apply_chat_template`: choosing a model's template, fitting messages to it, and rendering.

mod kimi;
mod probe;
mod reshape;
mod sources;

use plumbline_jinja::{self as jinja, Dict, Template, Value, exception, is_space};

use crate::canonicalizer::Configs;
use crate::request::Request;
use crate::tokenizer::is_kimi;
use crate::{Error, LocalTime, ModelFiles, Options, Tokenizer};
pub use kimi::as_vllm_for_kimi;
use kimi::{Kimi, TOOLS_VARIABLE};
use probe::{Capabilities, Probe};
pub use reshape::joined;
pub use sources::{own_template, python_tokenizer};

/// transformers appends this to the text to continue, and cuts the output where it turns up.
const CONTINUE_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
/// A render's allowance grows with the request. So a template that never ends is stopped soon,
/// and one that compares each message with all the others still gets through a long chat.
const BASE_STEPS: usize = 10_000_000;
const STEPS_PER_BYTE: usize = 200;
const MAX_STEPS: usize = 200_000_000;

pub struct Chat {
    model: String,
    /// A template that does not parse fails the requests that need it, with this reason.
    plain: Option<Result<Loaded, String>>,
    /// For requests with tools, if that is another template.
    with_tools: Option<Result<Loaded, String>>,
    kimi: Option<Kimi>,
}

struct Loaded {
    template: Template,
    capabilities: Capabilities,
    /// It prints tools from a variable that only Kimi's Python tokenizer supplies.
    prints_typescript: bool,
}

impl Chat {
    pub fn load(
        files: &ModelFiles,
        configs: &Configs,
        chosen: Option<String>,
        variables: &Dict,
    ) -> Result<Self, Error> {
        let load = |source: String| {
            let template = Template::parse(&source).map_err(|error| error.to_string())?;
            let capabilities = Probe { template: &template, variables }.capabilities(&source);
            Ok(Loaded {
                template,
                capabilities,
                prints_typescript: source.contains(TOOLS_VARIABLE),
            })
        };
        let model = files.name().to_owned();
        let mut kimi = None;
        if is_kimi(&configs.tokenizer) {
            let code = python_tokenizer(files, configs)?.map(|(_, code)| code);
            kimi = Some(Kimi::new(code.as_deref()));
        }
        if let Some(chosen) = chosen {
            let loaded = load(sources::chosen(files, configs, chosen)?).map_err(Error::Template)?;
            return Ok(Self { model, plain: Some(Ok(loaded)), with_tools: None, kimi });
        }
        let (plain, with_tools) = sources::own(files, configs)?;
        let chat = Self { model, plain: plain.map(load), with_tools: with_tools.map(load), kimi };
        if let Some(Err(reason)) = chat.plain.iter().chain(&chat.with_tools).find(|t| t.is_err()) {
            tracing::warn!("a chat template of {} does not parse: {reason}", chat.model);
        }
        Ok(chat)
    }

    /// `image_marker` is the text that stands for an image where a template can't write it.
    pub fn render(
        &self,
        request: &Request,
        options: Options,
        image_marker: Option<&str>,
    ) -> Result<String, Error> {
        let has_tools = request.variable("tools").is_some();
        let loaded = self.with_tools.as_ref().filter(|_| has_tools).or(self.plain.as_ref());
        let loaded = loaded.ok_or_else(|| Error::NoTemplate(self.model.clone()))?;
        let loaded = loaded.as_ref().map_err(|e| Error::Template(e.clone()))?;
        let Loaded { template, capabilities, .. } = loaded;
        let variables =
            self.variables(loaded, request).map_err(|e| Error::Template(e.to_string()))?;
        let render = |messages| render(template, messages, &variables, request, options.now);
        let reshaped = |capabilities: &Capabilities| {
            render(reshape::messages(&request.messages, capabilities, image_marker)?)
        };
        let text = if options.as_is {
            render(request.messages.clone())
        } else {
            reshaped(capabilities).or_else(|error| {
                // A template may take parts in one place of a conversation and not in another.
                let has_parts =
                    |message: &Value| message.field("content").and_then(Value::as_list).is_some();
                if !request.media.is_empty() || !request.messages.iter().any(has_parts) {
                    return Err(error);
                }
                reshaped(&capabilities.without_parts()).map_err(|_| error)
            })
        };
        text.map_err(|error| Error::Template(error.to_string()))
    }

    /// The request's variables, and those that the model's Python code would add.
    fn variables(&self, loaded: &Loaded, request: &Request) -> jinja::Result<Dict> {
        let mut variables = request.variables.filtered(|_, _| true)?;
        if let Some(kimi) = &self.kimi {
            kimi.supply(&mut variables, loaded.prints_typescript)?;
        } else if loaded.prints_typescript
            && request.variable("tools").is_some_and(Value::is_true)
            && request.variable(TOOLS_VARIABLE).is_none()
        {
            return Err(exception!(
                "it needs `{TOOLS_VARIABLE}` from Python, and the model's tokenizer is not Kimi's"
            ));
        }
        Ok(variables)
    }

    pub fn is_kimi(&self) -> bool {
        self.kimi.is_some()
    }

    pub fn has_thinking_switch(&self) -> bool {
        self.plain.iter().flatten().any(|loaded| loaded.capabilities.thinking_switch)
    }

    /// The tokens with which the templates end an assistant's turn.
    pub fn stop_ids(&self, tokenizer: &Tokenizer, variables: &Dict) -> Vec<u32> {
        let templates = self.plain.iter().chain(&self.with_tools).flatten();
        let end_of_turn = |Loaded { template, capabilities, .. }: &Loaded| {
            Probe { template, variables }.end_of_turn(capabilities, tokenizer)
        };
        templates.filter_map(end_of_turn).collect()
    }
}

fn render(
    template: &Template,
    mut messages: Vec<Value>,
    variables: &Dict,
    request: &Request,
    now: Option<LocalTime>,
) -> jinja::Result<String> {
    let last = messages.last_mut().filter(|_| request.continue_final_message);
    let continued = last.map(mark_for_continuing).transpose()?;
    let variables = variables.with("messages", Value::list(messages)?)?;
    let steps = request.bytes.saturating_mul(STEPS_PER_BYTE).saturating_add(BASE_STEPS);
    let mut text = template.render(&variables, now, steps.min(MAX_STEPS))?;
    if let Some(continued) = continued {
        let is_intact = text.contains(continued.trim_matches(is_space));
        let at = text.rfind(CONTINUE_MARK.trim_end()).filter(|_| is_intact);
        let at = at.ok_or_else(|| exception!("it drops or changes the message to continue"))?;
        let was_trimmed = !text[at..].starts_with(CONTINUE_MARK);
        text.truncate(if was_trimmed { text[..at].trim_end_matches(is_space).len() } else { at });
    }
    Ok(text)
}

/// Appends the mark to a message's last text, and gives that text as it was.
fn mark_for_continuing(message: &mut Value) -> jinja::Result<String> {
    let no_text = || exception!("the final message has no text to continue");
    let mark = |holder: &Value, key| {
        let text = holder.field(key).and_then(Value::as_str).ok_or_else(no_text)?;
        let marked = holder.dict()?.with(key, format!("{text}{CONTINUE_MARK}").into())?;
        jinja::Result::Ok((text.to_owned(), Value::from(marked)))
    };
    let text;
    if let Some(Value::Seq(content)) = message.field("content") {
        let mut parts = content.items.clone();
        let part =
            parts.iter_mut().rfind(|part| part.field("text").is_some()).ok_or_else(no_text)?;
        (text, *part) = mark(part, "text")?;
        *message = message.dict()?.with("content", Value::seq(content.kind, parts)?)?.into();
    } else {
        (text, *message) = mark(message, "content")?;
    }
    Ok(text)
}
