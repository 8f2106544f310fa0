//! Kimi's declaration of tools: a TypeScript namespace, with the schemas' notes as comments.

use plumbline_jinja::{self as jinja, Buffer, Value, to_json, to_text};

use super::schema::{self, Failure, Object, Property, Reader, Shape, Type};

const INDENT: &str = "  ";

/// `None` where Kimi's own code gives none.
pub fn namespace(tools: &[Value]) -> jinja::Result<Option<String>> {
    let is_function =
        |tool: &&Value| tool.field("type").is_none_or(|it| it.as_str() == Some("function"));
    let functions = tools.iter().filter(is_function).filter_map(|tool| tool.field("function"));
    let functions = Vec::from_iter(functions.filter(|function| function.is_true()));
    let mut out = Buffer::default();
    out.push("# Tools\n\n## functions\nnamespace functions {\n")?;
    match functions.iter().try_for_each(|function| write_function(&mut out, function)) {
        Ok(()) if !functions.is_empty() => out.push("}\n").map(|()| Some(out.into_string())),
        Ok(()) | Err(Failure::Inexpressible) => Ok(None),
        Err(Failure::Refused(error)) => Err(error),
    }
}

fn write_function(out: &mut Buffer, function: &Value) -> schema::Result<()> {
    let mut reader = Reader::default();
    let root = function.field("parameters").map(|it| reader.object(it)).transpose()?;
    let root = root.unwrap_or(Object { properties: Vec::new(), others: None });
    let is_named = reader.refers_to_root;
    if is_named {
        out.push("interface parameters ")?;
        write_members(out, &Vec::from_iter(&root.properties), None, "")?;
        out.push("\n")?;
    }
    for (name, definition) in reader.definitions.clone() {
        definition.as_dict().ok_or(Failure::Inexpressible)?;
        let Type { description, shape, .. } = reader.read(definition)?;
        write_comment(out, description, "")?;
        out.push_all(&["interface ", name, " "])?;
        write_shape(out, &shape, "")?;
        out.push("\n")?;
    }
    write_comment(out, schema::description(function)?, "")?;
    out.push_all(&[
        "type ",
        function.field("name").map_or(Ok("function"), Value::str)?,
        " = (_: ",
    ])?;
    if is_named { out.push("parameters") } else { write_shape(out, &Shape::Object(root), "") }?;
    Ok(out.push(") => any;\n")?)
}

fn write_shape(out: &mut Buffer, shape: &Shape, indent: &str) -> jinja::Result<()> {
    match shape {
        Shape::Written(text) => out.push(text),
        Shape::AnyOf(choices) => choices.iter().enumerate().try_for_each(|(index, choice)| {
            out.push(if index > 0 { " | " } else { "" })?;
            write_shape(out, &choice.shape, indent)
        }),
        Shape::Array(item) if item.description.is_empty() && item.bounds.is_empty() => {
            out.push("Array<")?;
            write_shape(out, &item.shape, indent)?;
            out.push(">")
        }
        Shape::Array(item) => {
            let inner = [indent, INDENT].concat();
            out.push("Array<\n")?;
            write_notes(out, item, &inner)?;
            out.push(&inner)?;
            write_shape(out, &item.shape, &inner)?;
            out.push_all(&["\n", indent, ">"])
        }
        Shape::Object(Object { properties, others }) => {
            let mut properties = Vec::from_iter(properties);
            properties.sort_unstable_by_key(|property| (property.is_optional, property.name));
            write_members(out, &properties, others.as_deref(), indent)
        }
    }
}

fn write_members(
    out: &mut Buffer,
    properties: &[&Property],
    others: Option<&Shape>,
    indent: &str,
) -> jinja::Result<()> {
    if properties.is_empty() && others.is_none() {
        return out.push("{}");
    }
    let (inner, mut lead) = ([indent, INDENT].concat(), "{\n");
    for Property { name, is_optional, default, kind } in properties {
        out.push(std::mem::replace(&mut lead, ",\n"))?;
        write_notes(out, kind, &inner)?;
        if let Some(default) = default {
            let default = match default {
                Value::Bool(_) | Value::Float(_) => to_text(default)?.to_string(),
                _ => to_json(default)?,
            };
            out.push_all(&[&inner, "// Default: ", &default, "\n"])?;
        }
        out.push_all(&[&inner, name, if *is_optional { "?: " } else { ": " }])?;
        write_shape(out, &kind.shape, &inner)?;
    }
    if let Some(others) = others {
        out.push_all(&[lead, &inner, "[k: string]: "])?;
        write_shape(out, others, &inner)?;
    }
    out.push_all(&["\n", indent, "}"])
}

fn write_notes(out: &mut Buffer, kind: &Type, indent: &str) -> jinja::Result<()> {
    write_comment(out, kind.description, indent)?;
    if kind.bounds.is_empty() { Ok(()) } else { out.push_all(&[indent, "// ", &kind.bounds, "\n"]) }
}

fn write_comment(out: &mut Buffer, text: &str, indent: &str) -> jinja::Result<()> {
    text.split('\n').filter(|_| !text.is_empty()).try_for_each(|line| match line {
        "" => out.push("\n"),
        _ => out.push_all(&[indent, "// ", line, "\n"]),
    })
}
