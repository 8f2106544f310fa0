//! Harmony shows a tool's JSON Schema as a TypeScript type, with its notes as comments.

use foldhash::HashSet;
use plumbline_jinja::{Buffer, Result, Value, exception, to_json};

use crate::format::conversation::Tool;

pub fn namespace(tools: &[Tool]) -> Result<String> {
    let mut out = Buffer::default();
    out.push("# Tools\n\n## functions\n\nnamespace functions {\n\n")?;
    for tool in tools {
        for line in tool.description.unwrap_or_default().lines() {
            comment(&mut out, "", line)?;
        }
        out.push_all(&["type ", tool.name, " = ("])?;
        if let Some(parameters) = tool.parameters {
            out.push("_: ")?;
            write_type(&mut out, parameters, "")?;
        }
        out.push(") => any;\n\n")?;
    }
    out.push("} // namespace functions")?;
    Ok(out.into_string())
}

fn write_type(out: &mut Buffer, schema: &Value, indent: &str) -> Result<()> {
    if let Some(choices) = list(schema, "oneOf") {
        return choices.iter().try_for_each(|choice| {
            let default = default_of(choice, Quoting::Json)?;
            write_choice(out, choice, indent, text(choice, "description"), default)
        });
    }
    let names = strings(schema, "type").map(|name| if name == "integer" { "number" } else { name });
    let names = Vec::from_iter(names);
    if !names.is_empty() {
        return out.push(&names.join(" | "));
    }
    match text(schema, "type") {
        Some("object") => write_object(out, schema, indent),
        Some("array") => match entry(schema, "items") {
            Some(items) => write_type(out, items, indent).and_then(|()| out.push("[]")),
            None => out.push("Array<any>"),
        },
        Some("string") if strings(schema, "enum").next().is_some() => {
            out.push_all(&["\"", &Vec::from_iter(strings(schema, "enum")).join("\" | \""), "\""])
        }
        Some("integer") => out.push("number"),
        Some(name @ ("string" | "number" | "boolean")) => out.push(name),
        _ => out.push("any"),
    }
}

fn write_object(out: &mut Buffer, schema: &Value, indent: &str) -> Result<()> {
    text(schema, "description").map(|it| comment(out, indent, it)).transpose()?;
    out.push("{\n")?;
    let required = HashSet::from_iter(strings(schema, "required"));
    let properties = schema.field("properties").and_then(Value::as_dict);
    for (name, property) in properties.into_iter().flat_map(|all| all.iter()) {
        let name = name.str()?;
        let label = [indent, name, if required.contains(name) { ":" } else { "?:" }].concat();
        write_property(out, &label, property, indent)?;
    }
    out.push_all(&[indent, "}"])
}

fn write_property(out: &mut Buffer, label: &str, schema: &Value, indent: &str) -> Result<()> {
    if let Some(title) = text(schema, "title") {
        comment(out, indent, title)?;
        out.push_all(&[indent, "//\n"])?;
    }
    let (description, choices) = (text(schema, "description"), list(schema, "oneOf"));
    if choices.is_none() && entry(schema, "oneOf").is_some() {
        return Err(exception!("a schema's `oneOf` must be a list"));
    }
    description.filter(|_| choices.is_none()).map(|it| comment(out, indent, it)).transpose()?;
    if list(schema, "examples").is_some_and(|examples| !examples.is_empty()) {
        comment(out, indent, "Examples:")?;
        for example in strings(schema, "examples") {
            comment(out, indent, &format!("- \"{example}\""))?;
        }
    }
    let default = default_of(schema, Quoting::Bare)?;
    let Some(choices) = choices else {
        out.push_all(&[label, " "])?;
        write_nullable(out, schema, &format!("{indent}    "))?;
        out.push(",")?;
        default.map(|default| out.push_all(&[" // ", &default])).transpose()?;
        return out.push("\n");
    };

    // The property's description stands in for that of its first choice, unless they are the same.
    let above = description
        .filter(|it| choices.first().and_then(|first| text(first, "description")) != Some(it));
    above.into_iter().chain(default.as_deref()).try_for_each(|it| comment(out, indent, it))?;
    out.push(label)?;
    for (index, choice) in choices.iter().enumerate() {
        let own = text(choice, "description");
        let own = own.filter(|_| own != description && (index > 0 || above.is_none()));
        write_choice(out, choice, indent, own, default_of(choice, Quoting::Bare)?)?;
    }
    out.push_all(&["\n", indent, ",\n"])
}

fn write_choice(
    out: &mut Buffer,
    choice: &Value,
    indent: &str,
    description: Option<&str>,
    default: Option<String>,
) -> Result<()> {
    out.push_all(&["\n", indent, " | "])?;
    write_nullable(out, choice, &format!("{indent}   "))?;
    let notes = Vec::from_iter(description.into_iter().chain(default.as_deref()));
    if notes.is_empty() { Ok(()) } else { out.push_all(&[" // ", &notes.join(" ")]) }
}

fn write_nullable(out: &mut Buffer, schema: &Value, indent: &str) -> Result<()> {
    let start = out.as_str().len();
    write_type(out, schema, indent)?;
    let is_nullable = matches!(schema.field("nullable"), Some(Value::Bool(true)));
    if is_nullable && !out.as_str()[start..].contains("null") {
        out.push(" | null")
    } else {
        Ok(())
    }
}

/// How a default is written that is one of an enum's strings.
#[derive(PartialEq)]
enum Quoting {
    Bare,
    Json,
}

fn default_of(schema: &Value, quoting: Quoting) -> Result<Option<String>> {
    let Some(default) = entry(schema, "default") else { return Ok(None) };
    let is_enum = list(schema, "enum").is_some_and(|values| !values.is_empty());
    Ok(Some(match default.as_str() {
        Some(text) if !is_enum => format!("default: \"{text}\""),
        Some(text) if quoting == Quoting::Bare => format!("default: {text}"),
        // The maker's encoder is Rust, so numbers and spacing are those of serde_json.
        _ => match serde_json::from_str::<serde_json::Value>(&to_json(default)?) {
            Ok(json) => format!("default: {json}"),
            Err(_) => return Err(exception!("a schema's `default` is not JSON")),
        },
    }))
}

fn comment(out: &mut Buffer, indent: &str, text: &str) -> Result<()> {
    out.push_all(&[indent, "// ", text, "\n"])
}

/// Unlike a field, it may be null.
fn entry<'a>(schema: &'a Value, key: &str) -> Option<&'a Value> {
    schema.as_dict()?.get(key)
}

fn text<'a>(schema: &'a Value, key: &str) -> Option<&'a str> {
    schema.field(key)?.as_str()
}

fn list<'a>(schema: &'a Value, key: &str) -> Option<&'a [Value]> {
    schema.field(key)?.as_list()
}

fn strings<'a>(schema: &'a Value, key: &str) -> impl Iterator<Item = &'a str> {
    list(schema, key).unwrap_or_default().iter().filter_map(Value::as_str)
}
