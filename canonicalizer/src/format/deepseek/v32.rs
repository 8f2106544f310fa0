//! DeepSeek V3.2: a tool's results follow its calls inside the assistant's turn.
//!
//! The servers' copies of the encoder lack the blank lines of its instructions for tools. The
//! original form has them.

use plumbline_jinja::{Buffer, Result, exception};

use super::{ASSISTANT, END, END_THINK, USER, Version, asks_to_think, dsml, opening};
use crate::format::Form;
use crate::format::conversation::{self, Message, Role};
use crate::request::Request;

pub fn write(request: &Request, messages: &[Message], form: Form, out: &mut Buffer) -> Result<()> {
    let tools = conversation::tools(request)?;
    if !tools.is_empty() {
        let [mut before, after] = dsml::instructions(Version::V32);
        if form == Form::Usual {
            before = before.replace("\n\n", "\n");
        }
        dsml::write_tools(out, &tools, [before, after])?;
    }
    let thinks = asks_to_think(request).unwrap_or(false);
    let last_user = messages.iter().rposition(|it| matches!(it.role, Role::User | Role::Developer));
    let drops_thoughts = thinks && messages.last().is_some_and(|it| it.role == Role::User);
    // How many calls the message before a run of results made, and how many have theirs.
    let (mut calls, mut results) = (0, 0);
    for (index, message) in messages.iter().enumerate() {
        let content = Version::V32.content(message)?;
        let is_thought_out = thinks && Some(index) >= last_user;
        if message.role != Role::Tool {
            (calls, results) = (message.calls.len(), 0);
        }
        match message.role {
            Role::System => out.push(&content)?,
            Role::User => out.push_all(&[USER, &content, ASSISTANT, opening(is_thought_out)])?,
            Role::Developer if drops_thoughts => {
                return Err(exception!("it fails on a developer's message in an earlier turn"));
            }
            Role::Developer => {
                out.push_all(&[USER, "\n\n# The user's message is: ", &content])?;
                out.push_all(&[ASSISTANT, opening(is_thought_out)])?;
            }
            Role::Assistant => {
                let thought = message.reasoning.unwrap_or_default();
                if is_thought_out && thought.is_empty() && message.calls.is_empty() {
                    return Err(exception!("an answer in the last turn has no reasoning"));
                } else if is_thought_out {
                    out.push_all(&[thought, END_THINK])?;
                }
                out.push(&content)?;
                dsml::write_calls(out, Version::V32, &message.calls)?;
                out.push(END)?;
            }
            Role::Tool if results == calls => return Err(exception!("a result follows no call")),
            Role::Tool => {
                results += 1;
                if results == 1 {
                    out.push("\n\n<function_results>")?;
                }
                out.push_all(&["\n<result>", &content, "</result>"])?;
                if results == calls {
                    out.push_all(&["\n</function_results>\n\n", opening(is_thought_out)])?;
                }
            }
        }
    }
    Ok(())
}
