//! The scripts and backends that many tests need.

use serde_json::{Value, json};

use super::Dialect::{self, Vllm};
use super::{Call, Fault, MockBackend, RunningBackend, Script};
use crate::{BEFORE_LOOP, QUESTION, STORY, streamed, whole};

/// The start of [`STORY`], and then a loop.
pub fn looping() -> Script {
    Script::looping(BEFORE_LOOP, &format!(" {BEFORE_LOOP}"))
}

/// "The keeper climbed", and the rest of [`STORY`] once the backend is resumed.
pub fn stalling() -> Script {
    Script::of(STORY).fails_after(3, Fault::Stall)
}

/// So many steps of [`STORY`], and then a cut.
pub fn cut_after(steps: usize) -> Script {
    Script::of(STORY).fails_after(steps, Fault::Cut)
}

/// What a server wrote after a bad upgrade, from its first token on.
pub fn garbage() -> Script {
    Script::of(format!("lec\n\n{}", "1.".repeat(400))).running_out()
}

/// A vLLM that tells [`STORY`].
pub fn healthy_backend() -> RunningBackend {
    MockBackend::new(Vllm).start()
}

/// A vLLM that follows `script`.
pub fn scripted_backend(script: Script) -> RunningBackend {
    MockBackend::new(Vllm).script(script).start()
}

/// A vLLM that writes [`garbage`] whatever is asked.
pub fn garbage_backend() -> RunningBackend {
    MockBackend::new(Vllm)
        .with(|backend| backend.scripts_all_prompts = true)
        .script(garbage())
        .start()
}

/// It tells [`STORY`] under a penalty, and once its text has left the loop.
pub fn loops_unless_nudged(dialect: Dialect) -> RunningBackend {
    let script_for = |call: &Call| {
        let has_left = !looping().texts[0].starts_with(&call.prefix);
        if call.is_nudged() || has_left { Script::of(STORY) } else { looping() }
    };
    MockBackend::new(dialect).script_by(script_for).start()
}

/// What a request's `user` field can ask of a [`fails_on_request`] server.
const FAULT_NAMES: [&str; 7] = ["fine", "loop", "cut", "error", "500", "400", "garbage"];

/// A server that goes wrong as the request's `user` says, and joins parts as no template does.
pub fn fails_on_request() -> MockBackend {
    MockBackend::new(Vllm).with(|server| server.between_parts = "\n").script_by(|call| {
        match call.body["user"].as_str().unwrap_or_default() {
            "loop" => looping(),
            "cut" if call.body["stream"] == true => cut_after(5),
            "cut" => Script::fails(Fault::HangUp),
            "error" => Script::of(STORY).fails_after(5, Fault::Error),
            "500" => Script::fails(Fault::Status(500)),
            "400" => Script::fails(Fault::Status(400)),
            "garbage" => Script::looping("", "!"),
            _ => Script::of(STORY),
        }
    })
}

/// A request for each fault, streamed and not, with `text` in its prompt. Then some that can't be
/// rendered or moved.
pub fn failing_requests(text: &str) -> Vec<Value> {
    let parts = json!([{"type": "text", "text": text}, {"type": "text", "text": QUESTION}]);
    let messages = json!([{"role": "user", "content": parts}]);
    let image =
        json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{text}")}});
    let odd = [
        json!({"messages": [{"role": "user", "content": [image]}]}),
        json!({"messages": [{"role": text, "content": {text: text}}]}),
        json!({"model": text, "user": "500"}),
        json!({text: text, "user": "cut", "stop": [text], "cache_salt": text}),
    ];
    let faults = FAULT_NAMES.map(|name| json!({"messages": messages, "user": name}));
    faults
        .into_iter()
        .chain(odd)
        .flat_map(|change| [whole(change.clone()), streamed(change)])
        .collect()
}
