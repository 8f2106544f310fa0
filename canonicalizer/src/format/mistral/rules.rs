//! The conversations that Mistral's encoder refuses. Forced ids must not get them past a server.

use foldhash::HashSet;
use plumbline_jinja::{Result, exception};

use super::turns::{ID_CHARS, short};
use crate::format::conversation::{Message, Part, Role, Tool};
use crate::request::Request;

const MAX_NAME_BYTES: usize = 64;

pub fn check(version: u32, request: &Request, messages: &[Message], tools: &[Tool]) -> Result<()> {
    let ends_in_answer = messages.last().is_some_and(|last| last.role == Role::Assistant);
    if ends_in_answer != request.continue_final_message {
        return Err(exception!(
            "`continue_final_message` goes with a last message by the assistant"
        ));
    }
    for pair in messages.windows(2) {
        match (pair[0].role, pair[1].role) {
            (Role::System | Role::User, Role::Tool) => {
                return Err(exception!("a result follows no call"));
            }
            (Role::Assistant | Role::Tool, Role::System) => {
                return Err(exception!("a system message follows an answer or a result"));
            }
            _ => {}
        }
    }
    messages.iter().try_for_each(|message| check_parts(version, message))?;

    let calls = || messages.iter().flat_map(|message| &message.calls);
    let is_name = |name: &str| {
        (1..=MAX_NAME_BYTES).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    };
    if !calls().map(|call| call.name).chain(tools.iter().map(|tool| tool.name)).all(is_name) {
        return Err(exception!("a tool's name is up to {MAX_NAME_BYTES} letters, digits, _ and -"));
    }
    let is_id = |id: &str| match version {
        13.. => !["", "null"].contains(&id),
        _ => id.len() == ID_CHARS && id.bytes().all(|byte| byte.is_ascii_alphanumeric()),
    };
    let results = messages.iter().filter(|it| it.role == Role::Tool).map(|it| it.call_id);
    if !calls().map(|call| call.id).chain(results).map(short).all(is_id) {
        return Err(exception!("a call's id must end in {ID_CHARS} letters and digits"));
    }
    check_results(version, messages)
}

fn check_parts(version: u32, message: &Message) -> Result<()> {
    let takes = |part: &Part| match (part, message.role) {
        (Part::Text(_), _) | (Part::Image(_), Role::User) => true,
        (Part::Image(_), role) => role == Role::Tool && version >= 15,
        (Part::Thought { .. }, Role::Assistant) => version >= 13 && message.reasoning.is_none(),
        (Part::Thought { .. }, role) => role == Role::System && version == 13,
    };
    let is_empty = message.is_blank && message.calls.is_empty();
    if version < 7 && message.role == Role::Assistant && is_empty {
        Err(exception!("an assistant's message is empty"))
    } else if message.role == Role::Developer {
        Err(exception!("it has no role `developer`"))
    } else if !message.parts.iter().all(takes) || (message.reasoning.is_some() && version < 13) {
        Err(exception!("version {version} has no place for a message's image or reasoning"))
    } else {
        Ok(())
    }
}

/// Each call has one result before the next answer. From version 11 on it has the call's id.
fn check_results(version: u32, messages: &[Message]) -> Result<()> {
    let (mut calls, mut results, mut open) = (0, 0, HashSet::default());
    for message in messages {
        match message.role {
            Role::Assistant if calls != results => {
                return Err(exception!("calls and results differ in number"));
            }
            Role::Assistant => {
                (calls, results) = (message.calls.len(), 0);
                open = message.calls.iter().map(|call| short(call.id)).collect();
            }
            Role::Tool if version >= 11 && !open.remove(short(message.call_id)) => {
                return Err(exception!("a result has the id of no open call"));
            }
            Role::Tool => results += 1,
            _ => {}
        }
    }
    Ok(())
}
