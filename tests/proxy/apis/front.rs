//! Gives a chat stand-in the other routes, as vLLM does: by converting to chat and back.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};

use super::rendering::{self, Generation};
use super::{COMPLETIONS, MESSAGES, RESPONSES};
use crate::support::{CHAT, Model, Port, Running, StandIn, send};

/// Ends the question in a completion's prompt. What follows is the start of the answer.
pub const ANSWER: &str = "\nAnswer:\n";

static NEXT_ID: AtomicUsize = AtomicUsize::new(0);

pub struct Front {
    pub chat: Running,
    state: Arc<Mutex<State>>,
    port: Port,
}

#[derive(Default)]
pub struct State {
    /// The connection of each stream closes after this many events.
    pub cut_after: Option<usize>,
    /// Its engine is dead: `/health` fails, and so does every stream.
    pub is_dead: bool,
    /// The path and body of each request to the routes that it adds.
    pub requests: Vec<(String, Value)>,
    /// The body of the last response to one.
    pub sent: String,
    /// Each stored response, with the messages up to its end.
    stored: BTreeMap<String, (Value, Vec<Value>)>,
}

struct Outgoing {
    status: u16,
    events: Vec<String>,
    is_stream: bool,
    breaks: bool,
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}_{}", NEXT_ID.fetch_add(1, Ordering::Relaxed))
}

impl Front {
    pub fn of(stand_in: StandIn) -> Self {
        let (chat, port) = (stand_in.start(), Port::reserve());
        let state = Arc::<Mutex<State>>::default();
        let (shared, inner, model) = (Arc::clone(&state), chat.url(), Arc::new(Model::chatml()));
        port.open(move |request, wire| {
            let path = request.path.as_str();
            if ![COMPLETIONS, RESPONSES, MESSAGES].iter().any(|route| path.starts_with(route)) {
                let body = String::from_utf8_lossy(&request.body);
                let reply = send(&request.method, &format!("{inner}{path}"), &[], &body).finish();
                if shared.lock().unwrap().is_dead {
                    return match path {
                        CHAT => wire.reply(200, "text/event-stream", b"data: {\"error\":{}}\n\n"),
                        _ => wire.reply(503, "text/plain", b"dead"),
                    };
                }
                wire.head(reply.status, reply.header("content-type").unwrap())?;
                wire.write(&reply.body)?;
                return if reply.broke { Err(io::Error::other("cut")) } else { wire.end() };
            }
            let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
            let mut state = shared.lock().unwrap();
            state.requests.push((path.to_owned(), body.clone()));
            let mut out = match path {
                COMPLETIONS => complete(&inner, &model, &body),
                MESSAGES => message(&inner, &body),
                RESPONSES => state.respond(&inner, &body),
                _ => match state.stored.get(path.split('/').nth(3).unwrap()) {
                    Some((response, _)) => Outgoing::json(200, response),
                    None => Outgoing::not_found(),
                },
            };
            if let Some(count) = state.cut_after.filter(|_| out.is_stream) {
                out.breaks |= count < out.events.len();
                out.events.truncate(count);
            }
            state.sent = out.events.concat();
            drop(state);
            wire.head(
                out.status,
                if out.is_stream { "text/event-stream" } else { "application/json" },
            )?;
            out.events.iter().try_for_each(|event| wire.write(event.as_bytes()))?;
            if out.breaks { Err(io::Error::other("cut")) } else { wire.end() }
        });
        Self { chat, state, port }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.port.address)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn crash(&self) {
        self.port.close();
    }
}

impl Outgoing {
    fn json(status: u16, json: &Value) -> Self {
        Self { status, events: vec![json.to_string()], is_stream: false, breaks: false }
    }

    fn not_found() -> Self {
        Self::json(404, &json!({"error": {"message": "no such response", "code": 404}}))
    }

    fn of(request: &Value, (events, whole): (Vec<String>, Value), breaks: bool) -> Self {
        match request["stream"] == true {
            true => Self { status: 200, events, is_stream: true, breaks },
            false if breaks => {
                Self::json(500, &json!({"error": {"message": "unwell", "code": 500}}))
            }
            false => Self::json(200, &whole),
        }
    }
}

/// Asks the chat route, with those of the request's fields that this route passes on.
fn generate(inner: &str, request: &Value, mut chat: Value, passed: &[(&str, &str)]) -> Generation {
    for (from, to) in passed.iter().chain(&[("model", "model")]) {
        if !request[from].is_null() {
            chat[to] = request[from].clone();
        }
    }
    if request["tools"].is_array() {
        chat["tools"] = crate::support::tools();
    }
    if chat["max_tokens"] != 1 {
        chat["stream"] = json!(true);
        chat["stream_options"] = json!({"include_usage": true});
    }
    Generation::of(&send("POST", &format!("{inner}{CHAT}"), &[], &chat.to_string()).finish())
}

fn message(inner: &str, request: &Value) -> Outgoing {
    let passed = [("max_tokens", "max_tokens"), ("stop_sequences", "stop")];
    let generation = generate(inner, request, json!({"messages": request["messages"]}), &passed);
    Outgoing::of(request, rendering::message(&generation), generation.finish.is_none())
}

impl State {
    fn respond(&mut self, inner: &str, request: &Value) -> Outgoing {
        let mut messages =
            match request["previous_response_id"].as_str().map(|id| self.stored.get(id)) {
                Some(Some((_, messages))) => messages.clone(),
                Some(None) => return Outgoing::not_found(),
                None => Vec::new(),
            };
        let plain = [json!({"role": "user", "content": request["input"]})];
        for item in request["input"].as_array().map_or(&plain[..], Vec::as_slice) {
            let text = item["content"][0].get("text").unwrap_or(&item["content"]);
            messages.extend(item.get("role").map(|role| json!({"role": role, "content": text})));
        }
        let passed =
            [("max_output_tokens", "max_tokens"), ("repetition_penalty", "repetition_penalty")];
        let generation = generate(inner, request, json!({"messages": messages}), &passed);
        let (events, response) = rendering::response(&generation);
        if request["store"] != false && self.cut_after.is_none() && generation.finish.is_some() {
            messages.push(json!({"role": "assistant", "content": generation.content()}));
            self.stored
                .insert(response["id"].as_str().unwrap().into(), (response.clone(), messages));
        }
        Outgoing::of(request, (events, response), generation.finish.is_none())
    }
}

fn complete(inner: &str, model: &Model, request: &Value) -> Outgoing {
    let prompt = &request["prompt"];
    let prompts = prompt.as_array().filter(|list| !list[0].is_number()).cloned();
    let mut choices = Vec::new();
    for prompt in prompts.unwrap_or_else(|| vec![prompt.clone()]) {
        let ids: Vec<u32> = serde_json::from_value(prompt.clone()).unwrap_or_default();
        let text = prompt.as_str().map_or_else(|| model.decode(&ids), str::to_owned);
        let (question, begun) = text.split_once(ANSWER).unwrap();
        let mut chat =
            json!({"messages": [{"role": "user", "content": question}], "max_tokens": 16});
        // By ids, since a template would trim the start of the answer.
        let rendered = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
        let ids = [model.encode(&rendered), model.encode(begun)].concat();
        chat["kv_transfer_params"] = json!({"prompt_token_ids": ids});
        let passed = ["max_tokens", "stop", "seed", "repetition_penalty"].map(|name| (name, name));
        for _ in 0..request["n"].as_u64().unwrap_or(1) {
            let echo = if request["echo"] == true { text.clone() } else { String::new() };
            choices.push((echo, generate(inner, request, chat.clone(), &passed)));
        }
    }
    let breaks = choices.iter().any(|(_, generation)| generation.finish.is_none());
    Outgoing::of(request, rendering::completion(request, &choices), breaks)
}
