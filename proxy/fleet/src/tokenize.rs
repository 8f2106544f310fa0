//! Asks a server how it tokenizes, without generating anything.

use std::time::Duration;

use plumbline_config::Dialect;
use plumbline_net::offload::offload;
use plumbline_protocol::dialect;
use plumbline_protocol::json::RequestJson;
use serde_json::{Value, json};

use crate::backend::{Backend, Credentials};

/// A server may have to decode and resize images for it.
const PROMPT_TIMEOUT: Duration = Duration::from_secs(30);
/// A client's rescue waits for it.
const COUNT_TIMEOUT: Duration = Duration::from_secs(2);

/// What `/tokenize` understands of a chat request.
const TOKENIZE_FIELDS: [&str; 6] = [
    "model",
    "messages",
    "tools",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
];

/// Whether the backend can show a prompt's ids. Only vLLM shows an image's tokens.
pub fn reads_back(backend: &Backend, has_media: bool) -> bool {
    match backend.dialect() {
        _ if backend.profile().misreads_prompts => false,
        Dialect::Vllm => true,
        Dialect::Sglang | Dialect::Llamacpp => !has_media,
        _ => false,
    }
}

/// The ids that the backend makes of a chat request, if it has a way to say.
pub async fn prompt_ids(
    backend: &Backend,
    request: &RequestJson,
    has_media: bool,
) -> Option<Vec<u32>> {
    if reads_back(backend, has_media) { shown_ids(backend, request).await } else { None }
}

/// The same, whether or not its chat route would use them.
pub(crate) async fn shown_ids(backend: &Backend, request: &RequestJson) -> Option<Vec<u32>> {
    let post = async |path: &str, body: &RequestJson| {
        backend.call(Credentials::Probe, path, Some(body), PROMPT_TIMEOUT).await.ok()?.json()
    };
    let mut body = request.clone();
    body.retain(|field| TOKENIZE_FIELDS.contains(&field));
    // Its chat route reads `reasoning_content`, and `/tokenize` doesn't.
    if backend.dialect() == Dialect::Vllm {
        body = offload(body.size(), move || {
            dialect::name_reasoning_twice(&mut body);
            body
        })
        .await;
    }
    let mut reply = match backend.dialect() {
        // These reach the template in a real request and not in `/tokenize`.
        Dialect::Vllm | Dialect::Sglang if request.uses("documents") => return None,
        Dialect::Sglang if request.uses("reasoning_effort") => return None,
        Dialect::Vllm | Dialect::Sglang => {
            if let Some(effort) = request.get::<String>("reasoning_effort") {
                const VARIABLES: &str = "chat_template_kwargs";
                let given: Value = request.get(VARIABLES).unwrap_or_default();
                if given.get("enable_thinking").is_none() {
                    body.set_within(VARIABLES, "enable_thinking", effort != "none");
                }
                body.set_within(VARIABLES, "reasoning_effort", effort);
            }
            post("/tokenize", &body).await?
        }
        Dialect::Llamacpp => {
            let rendered = post("/apply-template", request).await?;
            let body = json!({"content": rendered["prompt"].as_str()?, "add_special": true});
            post("/tokenize", &RequestJson::from_value(&body)).await?
        }
        _ => return None,
    };
    serde_json::from_value(reply.get_mut("tokens")?.take()).ok()
}

/// The ids that the backend makes of a plain text, if it has a way to say.
pub async fn text_ids(
    backend: &Backend,
    sender: Credentials<'_>,
    model: &str,
    text: &str,
) -> Option<Vec<u32>> {
    let ids = raw_ids(backend, sender, model, text, false).await?;
    Some(ids.get(backend.profile().leading_ids..)?.to_vec())
}

/// The same for a completion's prompt, which gets the special tokens that begin a text.
pub async fn completion_ids(
    backend: &Backend,
    request: &RequestJson,
    text: &str,
) -> Option<Vec<u32>> {
    let model: String = request.get("model").unwrap_or_default();
    raw_ids(backend, Credentials::Probe, &model, text, true).await
}

pub(crate) async fn raw_ids(
    backend: &Backend,
    sender: Credentials<'_>,
    model: &str,
    text: &str,
    adds_special: bool,
) -> Option<Vec<u32>> {
    let (path, body) = match backend.dialect() {
        Dialect::Vllm | Dialect::Sglang => (
            "/tokenize",
            json!({"model": model, "prompt": text, "add_special_tokens": adds_special}),
        ),
        Dialect::Llamacpp => ("/tokenize", json!({"content": text, "add_special": adds_special})),
        Dialect::Trtllm => ("/_internal/tokenize", json!({"prompt": text})),
        _ => return None,
    };
    let body = RequestJson::from_value(&body);
    let reply = backend.call(sender, path, Some(&body), COUNT_TIMEOUT).await.ok()?;
    let body = reply.status.is_success().then_some(reply.body)?;
    offload(body.len(), move || RequestJson::parse(body)?.get("tokens")).await
}

/// The text that the backend makes of ids, with their special tokens, if it has a way to say.
pub async fn text_of(backend: &Backend, model: &str, ids: &[u32]) -> Option<String> {
    let field = match backend.dialect() {
        Dialect::Vllm => "prompt",
        Dialect::Sglang => "text",
        Dialect::Llamacpp => "content",
        _ => return None,
    };
    let body = RequestJson::from_value(
        &json!({"model": model, "tokens": ids, "skip_special_tokens": false}),
    );
    let reply = backend.call(Credentials::Probe, "/detokenize", Some(&body), PROMPT_TIMEOUT).await;
    Some(reply.ok()?.json()?[field].as_str()?.to_owned())
}
