//! The demo's client, which prints an answer as it arrives.

use std::io::{BufRead, BufReader, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use ureq::Body;
use ureq::http::Response;

use crate::http;

const TIMEOUT: Duration = Duration::from_secs(600);
const MARGIN: &str = "   | ";
/// A line is broken at the first space past this.
const WIDTH: usize = 84;

#[derive(Default)]
pub struct Answer {
    pub text: String,
    pub last_chunk: Value,
}

impl Answer {
    pub fn finish_reason(&self) -> &Value {
        &self.last_chunk["choices"][0]["finish_reason"]
    }
}

pub fn request(model: &str, question: &str, max_tokens: u32) -> Value {
    json!({
        "model": model,
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": max_tokens,
        "stream": true,
    })
}

pub fn stream(out: &mut impl Write, server: &str, request: &Value) -> Result<Answer> {
    let mut answer = Answer::default();
    let mut column = 0;
    write!(out, "{MARGIN}")?;
    for line in BufReader::new(post(server, request)?.into_body().into_reader()).lines() {
        let line = line?;
        let Some(data) = line.strip_prefix("data: ").filter(|&data| data != "[DONE]") else {
            continue;
        };
        answer.last_chunk = serde_json::from_str(data)?;
        if let Some(error) = answer.last_chunk.get("error") {
            bail!("the stream ended in an error: {error}");
        }
        let text = answer.last_chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default();
        answer.text.push_str(text);
        for c in text.chars() {
            if c == '\n' || (c == ' ' && column > WIDTH) {
                write!(out, "\n{MARGIN}")?;
                column = 0;
            } else if !c.is_control() {
                write!(out, "{c}")?;
                column += 1;
            }
        }
        out.flush()?;
    }
    writeln!(out, "\n")?;
    Ok(answer)
}

/// The likeliest first tokens, with their logprobs.
pub fn top_tokens(server: &str, request: &Value) -> Result<Vec<(String, f64)>> {
    let response = http::json(post(server, request)?)?;
    let top = response["choices"][0]["logprobs"]["content"][0]["top_logprobs"].as_array();
    let read =
        |entry: &Value| Some((entry["token"].as_str()?.to_owned(), entry["logprob"].as_f64()?));
    Ok(top.context("the server sent no logprobs")?.iter().filter_map(read).collect())
}

pub fn post(server: &str, request: &Value) -> Result<Response<Body>> {
    let url = format!("{server}/v1/chat/completions");
    let post = http::agent(TIMEOUT).post(&url).content_type("application/json");
    post.send(request.to_string()).with_context(|| format!("cannot ask {url}"))
}
