//! Rewrites what a template can't take, in the way that vLLM does. What it can take stays as it
//! came, so the prompt is that of transformers wherever transformers has a sensible one.

use plumbline_jinja::{Dict, Kind, Result, Value, exception};

use super::probe::{Capabilities, Form};
use crate::request::{part_type, text_part};

pub fn messages(
    messages: &[Value],
    capabilities: &Capabilities,
    image_marker: Option<&str>,
) -> Result<Vec<Value>> {
    let merged;
    let messages = if !capabilities.developer && messages.iter().any(|m| role(m) == "developer") {
        merged = merge_instructions(messages)?;
        &merged
    } else {
        messages
    };
    let reshape = |message: &Value| {
        let message = tidy(message)?;
        match content(&message, capabilities, image_marker)? {
            Some(content) => message.dict()?.with("content", content).map(Value::from),
            None => Ok(message),
        }
    };
    messages.iter().map(reshape).collect()
}

fn role(message: &Value) -> &str {
    message.field("role").and_then(Value::as_str).unwrap_or_default()
}

/// Makes one system message, at the front, of all system and developer messages.
fn merge_instructions(messages: &[Value]) -> Result<Vec<Value>> {
    let instructs = |message: &&Value| matches!(role(message), "system" | "developer");
    let (instructions, others): (Vec<_>, Vec<_>) = messages.iter().partition(instructs);
    let system = match instructions[..] {
        [only] if instructs(&&messages[0]) => only.dict()?.with("role", "system".into())?,
        _ => {
            let contents = instructions.iter().filter_map(|message| message.field("content"));
            let mut texts =
                contents.map(|content| joined(content, None)).collect::<Result<Vec<_>>>()?;
            texts.retain(|text| !text.is_empty());
            Dict::of([("role", "system".into()), ("content", texts.join("\n\n").into())])?
        }
    };
    Ok([system.into()].into_iter().chain(others.into_iter().cloned()).collect())
}

/// Clients echo an answer with its unused fields, and templates test for a key's presence.
fn tidy(message: &Value) -> Result<Value> {
    let is_used = |key: &Value, value: &Value| match key.as_str() {
        Some("tool_calls") => value.is_true(),
        _ => !value.is_none(),
    };
    let reasoning = message.field("reasoning").or(message.field("reasoning_content"));
    let fields = message.dict()?;
    if reasoning.is_none() && fields.iter().all(|(key, value)| is_used(key, value)) {
        return Ok(message.clone());
    }
    let mut fields = fields.filtered(is_used)?;
    if let Some(reasoning) = reasoning {
        fields.insert("reasoning".into(), reasoning.clone())?;
        fields.insert("reasoning_content".into(), reasoning.clone())?;
    }
    Ok(fields.into())
}

/// The message's new content, if it needs one.
fn content(
    message: &Value,
    capabilities: &Capabilities,
    image_marker: Option<&str>,
) -> Result<Option<Value>> {
    let form = capabilities.form(role(message));
    let content = message.field("content");
    Ok(Some(match (content, form) {
        (None, _) if capabilities.needs_null && message.field("tool_calls").is_some() => {
            Value::None
        }
        (None, Form::Parts) => Value::seq(Kind::Parts, Vec::new())?,
        (None, _) => "".into(),
        (Some(text @ Value::Str(_)), Form::Parts) => {
            Value::seq(Kind::Parts, vec![text_part(text.clone())?])?
        }
        (Some(Value::Str(_)), _) => return Ok(None),
        (Some(Value::Seq(parts)), Form::Parts | Form::Either) => {
            Value::seq(Kind::Parts, parts.items.clone())?
        }
        (Some(other), _) => joined(other, image_marker)?.into(),
    }))
}

/// Content as one string: the images' markers, then the texts, each on its own line.
pub fn joined(content: &Value, image_marker: Option<&str>) -> Result<String> {
    if let Some(text) = content.as_str() {
        return Ok(text.to_owned());
    }
    let parts = content.as_list().ok_or_else(|| content.is_not("a string or a list as content"))?;
    let (mut images, mut texts) = (0usize, Vec::new());
    for part in parts {
        match part_type(part) {
            "image" if image_marker.is_some() => images += 1,
            kind @ ("text" | "thinking") => texts.push(part.field(kind).unwrap_or(part).str()?),
            kind => return Err(exception!("it takes only text here, not {kind} parts")),
        }
    }
    texts.retain(|text| !text.is_empty());
    let marker = image_marker.unwrap_or_default();
    // The client may have put markers into the text itself.
    let placed: usize =
        texts.iter().take_while(|_| images > 0).map(|t| t.matches(marker).count()).sum();
    let lines = std::iter::repeat_n(marker, images.saturating_sub(placed)).chain(texts);
    Ok(lines.collect::<Vec<_>>().join("\n"))
}
