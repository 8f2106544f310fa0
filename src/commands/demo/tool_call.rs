//! An agent's turn, whose call the faulty server leaves as text.

use std::io::Write;

use anyhow::Result;
use serde_json::{Value, json};

use super::chat;
use crate::http;

const QUESTION: &str = "What is the weather in Paris?";

pub fn show(out: &mut impl Write, model: &str, faulty: &str, proxy: &str) -> Result<()> {
    writeln!(out, "\n4. \"{QUESTION}\", from an agent that offers the tool get_weather:\n")?;
    let (request, mut cause) = (request(model), None);
    for (name, server) in [("from the faulty server", faulty), ("through Plumbline", proxy)] {
        let response = chat::post(server, &request)?;
        cause = response.headers().get("x-plumbline-rescued").cloned();
        let message = &http::json(response)?["choices"][0]["message"];
        let call = &message["tool_calls"][0]["function"];
        match call["name"].as_str().zip(call["arguments"].as_str()) {
            Some((tool, arguments)) => {
                writeln!(out, "   {name:22} | the call {tool}({arguments})")?
            }
            None => {
                let text = message["content"].as_str().unwrap_or_default();
                writeln!(
                    out,
                    "   {name:22} | no call, only the text {}",
                    text.replace(char::is_control, " ")
                )?
            }
        }
    }
    let outcome = match cause {
        Some(cause) if cause == "broken" => {
            "the first answer was broken, so it was asked for again"
        }
        Some(_) => "rescued",
        None => "not rescued",
    };
    Ok(writeln!(out, "\n   -> HTTP 200 from both: {outcome}")?)
}

/// The default model was never taught to call tools, so an earlier turn shows it how.
fn request(model: &str) -> Value {
    let city = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    json!({
        "model": model,
        "messages": [
            {"role": "user", "content": "What is the weather in Oslo?"},
            {"role": "assistant", "content": r#"{"name": "get_weather", "arguments": {"city": "Oslo"}}"#},
            {"role": "user", "content": QUESTION},
        ],
        "tools": [{"type": "function", "function": {"name": "get_weather", "parameters": city}}],
        "temperature": 0,
        "max_tokens": 60,
    })
}
