//! DSML: how DeepSeek's models are told of tools, and how they call them.

use plumbline_jinja::{Buffer, Result, Value, exception, to_json};

use super::Version;
use crate::format::conversation::{Call, Tool, object};

/// Each version's names for the tags of a block of calls, a call, and an argument.
fn tags(version: Version) -> [&'static str; 3] {
    match version {
        Version::V32 => ["｜DSML｜function_calls", "｜DSML｜invoke", "｜DSML｜parameter"],
        Version::V4 => ["｜DSML｜tool_calls", "｜DSML｜invoke", "｜DSML｜parameter"],
        Version::V41 => ["｜DSML｜ calls", "｜DSML｜ invoke", "｜DSML｜ parameter"],
    }
}

/// The texts before and after the tools' schemas.
pub fn instructions(version: Version) -> [String; 2] {
    let [calls, invoke, parameter] = tags(version);
    let noun = if version == Version::V32 { "FUNCTION" } else { "TOOL" };
    let example = format!(
        "<{calls}>\n<{invoke} name=\"${noun}_NAME\">\n\
         <{parameter} name=\"$PARAMETER_NAME\" string=\"true|false\">$PARAMETER_VALUE</{parameter}>\n\
         ...\n</{invoke}>\n<{invoke} name=\"${noun}_NAME2\">\n...\n</{invoke}>\n</{calls}>"
    );
    if version == Version::V32 {
        let before = format!(
            "## Tools\n\nYou have access to a set of tools you can use to answer the user's \
             question.\nYou can invoke functions by writing a \"<{calls}>\" block like the \
             following as part of your reply to the user:\n{example}\n\nString and scalar \
             parameters should be specified as is without any escaping or quotes, while lists and \
             objects should use JSON format. The \"string\" attribute should be set to \"true\" \
             for string type parameters and \"false\" for other types (numbers, booleans, arrays, \
             objects).\n\nIf the thinking_mode is enabled, then after function results you should \
             strongly consider outputting a thinking block. Here is an example:\n\n\
             <{calls}>\n...\n</{calls}>\n\n<function_results>\n...\n</function_results>\n\n\
             <think>...thinking about results</think>\n\n\
             Here are the functions available in JSONSchema format:\n<functions>\n"
        );
        return [before, "</functions>\n".into()];
    }
    let before = format!(
        "## Tools\n\nYou have access to a set of tools to help answer the user's question. You can \
         invoke tools by writing a \"<{calls}>\" block like the following:\n\n{example}\n\nString \
         parameters should be specified as is and set `string=\"true\"`. For all other types \
         (numbers, booleans, arrays, objects), pass the value in JSON format and set \
         `string=\"false\"`.\n\nIf thinking_mode is enabled (triggered by <think>), you MUST output \
         your complete reasoning inside <think>...</think> BEFORE any tool calls or final \
         response.\n\nOtherwise, output directly after </think> with tool calls or final \
         response.\n\n### Available Tool Schemas\n\n"
    );
    let after = "\nYou MUST strictly follow the above defined tool name and parameter schemas to \
                 invoke tool calls.\n";
    [before, after.into()]
}

/// Each schema has the keys that vLLM gives it, in vLLM's order.
pub fn write_tools(out: &mut Buffer, tools: &[Tool], [before, after]: [String; 2]) -> Result<()> {
    out.push_all(&["\n\n", &before])?;
    for Tool { name, description, parameters, entry } in tools {
        let own = |key| entry.field("function")?.field(key);
        let flags = [
            ("strict", own("strict")),
            ("defer_loading", own("defer_loading").or(entry.field("defer_loading"))),
        ];
        let mut fields = vec![
            ("name", (*name).into()),
            ("description", description.map_or(Value::None, Value::from)),
            ("parameters", parameters.cloned().unwrap_or(Value::None)),
        ];
        for (key, flag) in flags {
            match flag {
                Some(flag @ Value::Bool(_)) => fields.push((key, flag.clone())),
                Some(_) => return Err(exception!("a tool's `{key}` must be true or false")),
                None => {}
            }
        }
        out.push_all(&[&to_json(&object(fields)?)?, "\n"])?;
    }
    out.push(&after)
}

pub fn write_calls(out: &mut Buffer, version: Version, calls: &[Call]) -> Result<()> {
    if calls.is_empty() {
        return Ok(());
    }
    let [block, invoke, parameter] = tags(version);
    out.push_all(&["\n\n<", block, ">\n"])?;
    for call in calls {
        out.push_all(&["<", invoke, " name=\"", call.name, "\">\n"])?;
        for (index, (name, value)) in call.parsed_arguments()?.dict()?.iter().enumerate() {
            let (is_string, value) = match value.as_str() {
                Some(text) => ("true", text.to_owned()),
                None => ("false", to_json(value)?),
            };
            out.push_all(&[
                if index > 0 { "\n<" } else { "<" },
                parameter,
                " name=\"",
                name.str()?,
            ])?;
            out.push_all(&["\" string=\"", is_string, "\">", &value, "</", parameter, ">"])?;
        }
        out.push_all(&["\n</", invoke, ">\n"])?;
    }
    out.push_all(&["</", block, ">"])
}
