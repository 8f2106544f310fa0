//! DeepSeek's encoders from V3.2 on. They write one text, with tool calls in the markup DSML.

mod dsml;
mod v32;
mod v4;

use plumbline_jinja::{Buffer, Result, Value, exception};

use super::Form;
use super::conversation::{self, Message, Role};
use crate::request::Request;

const BEGIN: &str = "<｜begin▁of▁sentence｜>";
pub const END: &str = "<｜end▁of▁sentence｜>";
const USER: &str = "<｜User｜>";
const ASSISTANT: &str = "<｜Assistant｜>";
const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
/// Claude Code begins its system prompt with this line, and vLLM leaves it out.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    V32,
    V4,
    V41,
}

impl Version {
    pub fn text(self, request: &Request, messages: &[Message], form: Form) -> Result<String> {
        conversation::expect_new_turn(request)?;
        if messages.last().is_some_and(|message| message.role == Role::Assistant) {
            return Err(exception!("servers disagree on a last message by the assistant"));
        }
        let mut out = Buffer::default();
        out.push(BEGIN)?;
        match self {
            Self::V32 => v32::write(request, messages, form, &mut out),
            Self::V4 | Self::V41 => v4::write(self, request, messages, form, &mut out),
        }?;
        Ok(out.into_string())
    }

    /// A message's parts as one text.
    fn content(self, message: &Message) -> Result<String> {
        let mut texts = message.texts()?;
        if message.role == Role::System && self != Self::V41 {
            texts.retain_mut(|text| {
                let has_header = text.starts_with(BILLING_HEADER);
                if has_header {
                    *text = text.split_once('\n').unwrap_or_default().1;
                }
                !has_header || !text.is_empty()
            });
        }
        if self == Self::V32 {
            texts.retain(|text| !text.is_empty());
        }
        let is_by_lines = self == Self::V32 || (self == Self::V4 && message.role == Role::Tool);
        let content = texts.join(if is_by_lines { "\n" } else { "\n\n" });
        if message.role == Role::Developer && content.is_empty() {
            return Err(exception!("a developer's message is empty"));
        }
        Ok(content)
    }
}

/// `None` if the request doesn't say. Either of two variables turns thinking on.
fn asks_to_think(request: &Request) -> Option<bool> {
    let given = ["thinking", "enable_thinking"].into_iter().filter_map(|it| request.variable(it));
    given.map(Value::is_true).reduce(|one, other| one || other)
}

fn opening(thinks: bool) -> &'static str {
    if thinks { THINK } else { END_THINK }
}
