//! Harmony, the format of gpt-oss: each message has an author, a channel and maybe a recipient.
//!
//! In the original form a tool's result names its recipient before its channel. The fork of
//! OpenAI's encoder that vLLM 0.32 uses names it after.

mod typescript;

use foldhash::HashMap;
use plumbline_jinja::{Value, exception};

use super::conversation::{self, Message, Part, Role};
use super::{Form, Writer};
use crate::request::Request;
use crate::{Error, LocalTime, Tokenizer};

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
const CALL: &str = "<|call|>";
/// [`END`] is not among them: a thought ends in it, and the answer follows.
pub const STOP_TOKENS: [&str; 2] = ["<|return|>", CALL];

const IDENTITY: &str = "You are ChatGPT, a large language model trained by OpenAI.";
const BEFORE_DATE: &str = "\nKnowledge cutoff: 2024-06\nCurrent date: ";
const CHANNELS: &str =
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.";
const TOOL_CHANNEL: &str = "\nCalls to these tools must go to the commentary channel: 'functions'.";

pub fn fits(tokenizer: &Tokenizer) -> bool {
    [START, CHANNEL, MESSAGE, END, CALL].iter().all(|token| tokenizer.id_of_token(token).is_some())
}

pub fn date_in(prompt: &str) -> Option<LocalTime> {
    prompt.split_once(BEFORE_DATE)?.1.lines().next()?.parse().ok()
}

pub fn write(
    request: &Request,
    messages: &[Message],
    form: Form,
    now: LocalTime,
    out: &mut Writer,
) -> Result<(), Error> {
    conversation::expect_new_turn(request)?;
    let (instructions, messages) = match messages {
        [first, rest @ ..] if matches!(first.role, Role::System | Role::Developer) => {
            (Some(first.texts()?.concat()).filter(|_| !first.parts.is_empty()), rest)
        }
        _ => (None, messages),
    };
    preamble(request, instructions.as_deref(), form, now, out)?;

    let calls = messages.iter().flat_map(|message| &message.calls);
    let names: HashMap<_, _> = calls.map(|call| (call.id, call.name)).collect();
    // A final answer retires all the thoughts before it.
    let last_answer = messages.iter().rposition(is_answer);
    for (index, message) in messages.iter().enumerate() {
        let texts = message.texts()?;
        match message.role {
            Role::System | Role::Developer if texts.is_empty() => {}
            Role::System | Role::Developer => {
                say(out, &["developer"], None, &[&instructing(&texts.concat())])?;
            }
            Role::User => say(out, &["user"], None, &texts)?,
            Role::Tool => {
                let name = format!("functions.{}", names.get(message.call_id).unwrap_or(&""));
                let (recipient, channel) = match form {
                    Form::Original => (" to=assistant", "commentary"),
                    _ => ("", "commentary to=assistant"),
                };
                say(out, &[&name, recipient], Some(channel), &[&texts.concat()])?;
            }
            Role::Assistant => assistant(message, Some(index) > last_answer, out)?,
        }
    }
    out.token(START)?;
    out.text("assistant")
}

fn preamble(
    request: &Request,
    instructions: Option<&str>,
    form: Form,
    now: LocalTime,
    out: &mut Writer,
) -> Result<(), Error> {
    let effort = request.field("reasoning_effort").map_or(Some("medium"), Value::as_str);
    let effort = effort.filter(|effort| ["low", "medium", "high"].contains(effort));
    let effort = effort.ok_or_else(|| exception!("`reasoning_effort` is low, medium or high"))?;
    let tools = conversation::tools(request)?;
    let (mut identity, mut sections) = (IDENTITY.to_owned(), Vec::new());
    match instructions {
        Some(text) if form == Form::SystemInstructions => identity.extend(["\n", text]),
        Some(text) if !text.is_empty() || !tools.is_empty() => sections.push(instructing(text)),
        _ => {}
    }
    let mut system =
        format!("{identity}{BEFORE_DATE}{}\n\nReasoning: {effort}\n\n{CHANNELS}", now.date());
    if !tools.is_empty() {
        system.push_str(TOOL_CHANNEL);
        sections.push(typescript::namespace(&tools)?);
    }
    say(out, &["system"], None, &[&system])?;
    if !sections.is_empty() {
        say(out, &["developer"], None, &[&sections.join("\n\n")])?;
    }
    Ok(())
}

fn instructing(text: &str) -> String {
    format!("# Instructions\n\n{text}")
}

fn is_answer(message: &Message) -> bool {
    let has_text = matches!(message.parts.first(), Some(Part::Text(text)) if !text.is_empty());
    message.role == Role::Assistant && message.calls.is_empty() && has_text
}

fn assistant(message: &Message, keeps_thought: bool, out: &mut Writer) -> Result<(), Error> {
    let texts = message.texts()?;
    if !message.calls.is_empty() && texts.iter().any(|text| !text.is_empty()) {
        say(out, &["assistant"], Some("commentary"), &[&texts.concat()])?;
    }
    if let Some(thought) = message.reasoning.filter(|it| keeps_thought && !it.is_empty()) {
        say(out, &["assistant"], Some("analysis"), &[thought])?;
    }
    if is_answer(message) {
        say(out, &["assistant"], Some("final"), &texts)?;
    }
    for call in &message.calls {
        out.between(START, &format!("assistant to=functions.{}", call.name), CHANNEL)?;
        out.text("commentary json")?;
        out.between(MESSAGE, call.arguments, CALL)?;
    }
    Ok(())
}

fn say(
    out: &mut Writer,
    header: &[&str],
    channel: Option<&str>,
    texts: &[&str],
) -> Result<(), Error> {
    out.token(START)?;
    header.iter().try_for_each(|text| out.text(text))?;
    if let Some(channel) = channel {
        out.token(CHANNEL)?;
        out.text(channel)?;
    }
    out.token(MESSAGE)?;
    texts.iter().try_for_each(|text| out.text(text))?;
    out.token(END)
}
