//! Mistral's format, as `mistral_common` writes it for each version of `tekken.json`.

mod images;
mod rules;
mod turns;

use plumbline_jinja::{Loader, Value, exception, to_json};

use super::Writer;
use super::conversation::{self, Call, Message, Role, Tool, object};
use crate::request::Request;
use crate::tokenizer::Tekken;
use crate::{Error, Prompt, Tokenizer};
use images::{IMAGE, Images};
use turns::{Chunk, Turn};

pub const END: &str = "</s>";
const VERSIONS: [u32; 5] = [3, 7, 11, 13, 15];

pub struct Mistral {
    version: u32,
    images: Option<Images>,
    /// From version 15 on: the `default` of `reasoning_effort`, and its `values`.
    efforts: serde_json::Value,
}

impl Mistral {
    /// The error says what in the file is not known here.
    pub fn of(tekken: &Tekken) -> Result<Self, String> {
        let name = &tekken.config.version;
        let version = VERSIONS.into_iter().find(|version| format!("v{version}") == *name);
        let version = version.ok_or_else(|| format!("its tekken.json has version {name}"))?;
        let settings = &tekken.model_settings_builder;
        // vLLM hands the encoder no response format, so `json_schema` has no effect.
        let mut names = settings.as_object().into_iter().flat_map(|all| all.keys());
        if let Some(name) = names.find(|it| !["reasoning_effort", "json_schema"].contains(&&***it))
        {
            return Err(format!("its tekken.json has the setting {name}"));
        }
        let images = [&tekken.multimodal, &tekken.image].into_iter().find_map(Images::of);
        Ok(Self { version, images, efforts: settings["reasoning_effort"].clone() })
    }

    pub fn prompt(
        &self,
        request: &Request,
        messages: &[Message],
        tokenizer: &Tokenizer,
    ) -> Result<Prompt, Error> {
        let tools = conversation::tools(request)?;
        rules::check(self.version, request, messages, &tools)?;
        let (turns, system) = turns::of(self.version, messages);
        let mut users = (0..turns.len()).filter(|&at| turns[at].role == Role::User);
        let (first_user, last_user) = (users.clone().next(), users.next_back());
        let mut out = Writer::new(tokenizer);
        out.token("<s>")?;
        for (index, turn) in turns.iter().enumerate() {
            if Some(index) == if self.version < 13 { last_user } else { first_user } {
                write_tools(&tools, &mut out)?;
                self.write_settings(request, &mut out)?;
            }
            match turn.role {
                Role::System | Role::Developer => {
                    out.token("[SYSTEM_PROMPT]")?;
                    write_chunks(&turn.chunks, &mut out)?;
                    out.token("[/SYSTEM_PROMPT]")?;
                }
                Role::User => {
                    write_user(
                        turn,
                        if Some(index) == last_user { &system } else { "" },
                        &mut out,
                    )?;
                }
                Role::Tool => self.write_result(turn, &mut out)?,
                Role::Assistant => {
                    self.write_answer(turn, &mut out)?;
                    if !(request.continue_final_message && index + 1 == turns.len()) {
                        out.token(END)?;
                    }
                }
            }
        }
        let (text, ids) = out.finish();
        let prompt = request.unexpanded(text, ids, tokenizer.id_of_token(IMAGE));
        let order = turns.iter().flat_map(|turn| &turn.chunks).filter_map(Chunk::image);
        match &self.images {
            _ if prompt.media == 0 => Ok(prompt),
            Some(images) => images.expand(prompt, request, order, tokenizer),
            None => Err(exception!("this model takes no images").into()),
        }
    }

    fn write_settings(&self, request: &Request, out: &mut Writer) -> Result<(), Error> {
        let Some(default) = self.efforts["default"].as_str() else { return Ok(()) };
        let effort = request.variable("reasoning_effort").map_or(Ok(default), Value::str)?;
        let values = &self.efforts["values"];
        if !values.as_array().is_some_and(|all| all.iter().any(|value| value == effort)) {
            return Err(exception!("`reasoning_effort` must be one of {values}").into());
        }
        let settings = to_json(&object([("reasoning_effort", effort.into())])?)?;
        out.between("[MODEL_SETTINGS]", &settings, "[/MODEL_SETTINGS]")
    }

    fn write_answer(&self, turn: &Turn, out: &mut Writer) -> Result<(), Error> {
        match (&turn.chunks[..], &turn.calls[..]) {
            ([], []) => return Err(exception!("an assistant's message is empty").into()),
            ([_, ..], [_, ..]) if self.version < 7 => {
                return Err(exception!("an answer has both text and calls").into());
            }
            ([Chunk::Text(text)], _) => out.text(text.trim_end_matches(' '))?,
            (chunks, _) => write_chunks(chunks, out)?,
        }
        if self.version < 11 && !turn.calls.is_empty() {
            let entry = |call: &Call| {
                let arguments = call.parsed_arguments()?;
                object([
                    ("name", call.name.into()),
                    ("arguments", arguments),
                    ("id", call.id.into()),
                ])
            };
            let entries = turn.calls.iter().map(entry).collect::<Result<_, _>>()?;
            out.token("[TOOL_CALLS]")?;
            return out.text(&to_json(&Value::list(entries)?)?);
        }
        for call in &turn.calls {
            out.token("[TOOL_CALLS]")?;
            out.text(call.name)?;
            if self.version == 11 {
                out.token("[CALL_ID]")?;
                out.text(call.id)?;
            }
            out.token("[ARGS]")?;
            out.text(&to_json(&call.parsed_arguments()?)?)?;
        }
        Ok(())
    }

    fn write_result(&self, turn: &Turn, out: &mut Writer) -> Result<(), Error> {
        out.token("[TOOL_RESULTS]")?;
        if self.version < 7 {
            let content = parsed(turn.only_text().unwrap_or_default())?;
            out.text(&to_json(&object([
                ("content", content),
                ("call_id", turn.call_id.into()),
            ])?)?)?;
        } else {
            if self.version < 13 {
                out.text(turn.call_id)?;
                out.token("[TOOL_CONTENT]")?;
            }
            write_chunks(&turn.chunks, out)?;
        }
        out.token("[/TOOL_RESULTS]")
    }
}

fn write_tools(tools: &[Tool], out: &mut Writer) -> Result<(), Error> {
    if tools.is_empty() {
        return Ok(());
    }
    let entry = |tool: &Tool| {
        let function = object([
            ("name", tool.name.into()),
            ("description", tool.description.unwrap_or_default().into()),
            ("parameters", tool.parameters.cloned().map_or_else(|| object([]), Ok)?),
        ])?;
        object([("type", "function".into()), ("function", function)])
    };
    let entries = Value::list(tools.iter().map(entry).collect::<Result<_, _>>()?)?;
    out.between("[AVAILABLE_TOOLS]", &to_json(&entries)?, "[/AVAILABLE_TOOLS]")
}

/// `system` is the instructions of a version that has no place of its own for them.
fn write_user(turn: &Turn, system: &str, out: &mut Writer) -> Result<(), Error> {
    let lead = if system.is_empty() { String::new() } else { format!("{system}\n\n") };
    out.token("[INST]")?;
    match turn.only_text() {
        Some(text) => out.text(&(lead + text))?,
        None => out.text(&lead).and_then(|()| write_chunks(&turn.chunks, out))?,
    }
    out.token("[/INST]")
}

fn write_chunks(chunks: &[Chunk], out: &mut Writer) -> Result<(), Error> {
    chunks.iter().try_for_each(|chunk| match chunk {
        Chunk::Text(text) => out.text(text),
        Chunk::Image(_) => out.token(IMAGE),
        Chunk::Thought { text, is_closed: true } => out.between("[THINK]", text, "[/THINK]"),
        Chunk::Thought { text, .. } => out.token("[THINK]").and_then(|()| out.text(text)),
    })
}

/// The value that a result holds if it is JSON, and else the text.
fn parsed(text: &str) -> plumbline_jinja::Result<Value> {
    let mut loader = Loader::default();
    match loader.load(if text.is_empty() { "{}" } else { text }) {
        Err(error) if loader.is_exhausted() => Err(error),
        value => Ok(value.unwrap_or_else(|_| text.into())),
    }
}
