//! DeepSeek V4 and V4.1: a tool's results are part of the user's turn.
//!
//! V4's original form is that of its preview release, which asks for more effort only under `max`.

use foldhash::HashMap;
use plumbline_jinja::{Buffer, Result, Value, exception};

use super::{ASSISTANT, END, END_THINK, USER, Version, asks_to_think, dsml, opening};
use crate::format::Form;
use crate::format::conversation::{self, Call, Message, Role};
use crate::request::Request;

const SYSTEM: &str = "<｜System｜>";
const HIGH_EFFORT: &str = "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n\
    You MUST be very thorough in your thinking and comprehensively decompose the problem to \
    resolve the root cause, rigorously stress-testing your logic against all potential paths, edge \
    cases, and adversarial scenarios.\nExplicitly write out your entire deliberation process, \
    documenting every intermediate step, considered alternative, and rejected hypothesis to ensure \
    absolutely no assumption is left unchecked.\n\n";
const MAX_EFFORT: &str = "Reasoning Effort: Beyond maximum — exhaustive, relentless, and \
    uncompromising.\nYou MUST reason with the utmost depth and rigor, leaving absolutely nothing \
    to chance: exhaustively decompose the problem into its most fundamental components, trace \
    every causal chain to its root, and resolve the underlying cause rather than any surface \
    symptom.\nDo not stop reasoning until you have independently verified the solution from \
    multiple angles and are certain that no assumption remains unchecked and no error remains \
    undiscovered.\n\n";

/// One message, or a run of users' and tools' messages.
struct Turn<'a> {
    role: Role,
    content: String,
    thought: &'a str,
    calls: &'a [Call<'a>],
}

pub fn write(
    version: Version,
    request: &Request,
    messages: &[Message],
    form: Form,
    out: &mut Buffer,
) -> Result<()> {
    let tools = conversation::tools(request)?;
    let effort = request.variable("reasoning_effort");
    let is_off = effort.and_then(Value::as_str) == Some("none");
    let thinks = asks_to_think(request).unwrap_or(true) && !is_off;
    let effort = effort_text(version, effort.filter(|_| !is_off), form)?;
    // With tools, the thoughts of earlier turns stay.
    let keeps_thoughts =
        !tools.is_empty() || request.variable("drop_thinking").is_some_and(|it| !it.is_true());

    let mut turns = turns(version, messages)?;
    if !tools.is_empty() && turns.iter().all(|turn| turn.role != Role::System) {
        turns.insert(
            0,
            Turn { role: Role::System, content: String::new(), thought: "", calls: &[] },
        );
    }
    let asks = |index: usize, turn: &Turn| match turn.role {
        Role::System => version == Version::V41 && index > 0,
        role => role != Role::Assistant,
    };
    let last_asking = |turns: &[Turn]| (0..turns.len()).rfind(|&at| asks(at, &turns[at]));
    if thinks && !keeps_thoughts {
        let mut earlier = 0..last_asking(&turns).unwrap_or(0);
        turns.retain(|turn| earlier.next().is_none() || turn.role != Role::Developer);
    }
    let last_asking = last_asking(&turns);
    let first_system = turns.iter().position(|turn| turn.role == Role::System);

    if version == Version::V41 && (thinks || first_system == Some(0)) {
        out.push(SYSTEM)?;
    }
    out.push(if thinks { &effort } else { "" })?;
    for (index, turn) in turns.iter().enumerate() {
        let is_thought_out = thinks && (keeps_thoughts || Some(index) >= last_asking);
        match turn.role {
            Role::System if asks(index, turn) => out.push(SYSTEM)?,
            Role::Assistant if is_thought_out => out.push_all(&[turn.thought, END_THINK])?,
            Role::System | Role::Assistant => {}
            Role::Developer | Role::User | Role::Tool => out.push(USER)?,
        }
        out.push(&turn.content)?;
        if Some(index) == first_system && !tools.is_empty() {
            dsml::write_tools(out, &tools, dsml::instructions(version))?;
        }
        let is_answered = turns.get(index + 1).is_none_or(|next| next.role == Role::Assistant);
        if turn.role == Role::Assistant {
            dsml::write_calls(out, version, turn.calls)?;
            out.push(END)?;
        } else if is_answered && (version == Version::V4 || asks(index, turn)) {
            out.push_all(&[ASSISTANT, opening(is_thought_out)])?;
        }
    }
    Ok(())
}

fn effort_text(version: Version, effort: Option<&Value>, form: Form) -> Result<String> {
    let name = effort.map_or(Some("high"), Value::as_str);
    if version == Version::V4 {
        return Ok(match (name, form) {
            (Some("max"), Form::Usual) => MAX_EFFORT,
            (Some("max"), Form::Original) => HIGH_EFFORT,
            (Some("minimal" | "low" | "medium"), _) | (_, Form::Original) => "",
            _ => HIGH_EFFORT,
        }
        .into());
    }
    let budget = match (name, effort) {
        (Some("low"), _) => 50,
        (Some("high" | "xhigh"), _) => 75,
        (Some("max"), _) => 100,
        (_, Some(Value::Int(budget @ 1..=100))) => *budget,
        _ => return Err(exception!("`reasoning_effort` is low, high, xhigh, max, or 1 to 100")),
    };
    Ok(format!(
        "Reasoning Effort: {budget} (range 1-100, the higher the value, the more thorough the \
         reasoning)\n\n"
    ))
}

fn turns<'a>(version: Version, messages: &'a [Message]) -> Result<Vec<Turn<'a>>> {
    let is_input = |message: &Message| matches!(message.role, Role::User | Role::Tool);
    let (mut turns, mut places) = (Vec::new(), HashMap::default());
    for run in messages.chunk_by(|one, next| is_input(one) && is_input(next)) {
        let Message { role, reasoning, calls, .. } = &run[0];
        if !calls.is_empty() {
            let named = calls.iter().enumerate().filter(|(_, call)| !call.id.is_empty());
            places = named.map(|(place, call)| (call.id, place)).collect();
        }
        // Results take the order of their calls, and the user's texts keep their places.
        let mut results = Vec::from_iter(run.iter().filter(|it| it.role == Role::Tool));
        results.sort_by_key(|result| places.get(result.call_id).unwrap_or(&0));
        let mut results = results.into_iter();
        let texts = run.iter().map(|message| match message.role {
            Role::Tool => {
                let content = version.content(results.next().unwrap_or(message))?;
                Ok(format!("<tool_result>{content}</tool_result>"))
            }
            _ => version.content(message),
        });
        let content = texts.collect::<Result<Vec<_>>>()?.join("\n\n");
        turns.push(Turn { role: *role, content, thought: reasoning.unwrap_or_default(), calls });
    }
    Ok(turns)
}
