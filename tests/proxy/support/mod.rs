//! What the proxy's tests are made of.
//!
//! ```ignore
//! let a = StandIn::new(Vllm).says(Script::of(STORY).fails_after(5, Fault::Cut)).start();
//! let b = StandIn::new(Llamacpp).start();
//! let proxy = Proxy::before(&[&a, &b], "guard.nudge = false");
//! assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
//! proxy.expect("failovers_total", &["from=a", "to=b"], 1);
//! ```

mod client;
mod model;
mod proxy;
mod stand_in;

use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub use client::{Answer, Live, Reply, send};
pub use model::{IMAGE, Model, png};
pub use proxy::{Proxy, plumbline};
pub use stand_in::Dialect::{self, Edgellm, Llamacpp, Sglang, Trtllm, Vllm};
pub use stand_in::{Call, Canned, Fault, Port, Running, Script, StandIn};

pub const CHAT: &str = "/v1/chat/completions";
/// The name that the stand-ins serve.
pub const MODEL: &str = "teller";
/// A stand-in follows its script for prompts that hold this, and answers any other sanely.
pub const QUESTION: &str = "Tell me of the lighthouse keeper.";
/// The healthy answer. Nothing in it repeats, and some characters take several tokens.
pub const STORY: &str = "The keeper climbed 214 steps each evening, carrying oil and a café \
    crème.\n\nShips from 上海 passed  quietly below; none ran aground 🌊 while his lamp burned.";
pub const BEFORE_LOOP: &str = "The keeper climbed 214 steps each evening,";
pub const THOUGHT: &str = "They want a short tale, so mention stairs and vessels, then finish.";
/// Only a broken test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A request that asks [`QUESTION`], with `changes`.
pub fn whole(changes: Value) -> Value {
    let mut request = json!({"model": MODEL, "messages": [{"role": "user", "content": QUESTION}]});
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request
}

pub fn streamed(changes: Value) -> Value {
    let mut request = whole(changes);
    request["stream"] = json!(true);
    request
}

/// [`STORY`] after [`THOUGHT`], as a reasoning model writes it.
pub fn thoughtful() -> String {
    format!("<think>\n{THOUGHT}\n</think>\n\n{STORY}")
}

/// The start of [`STORY`], and then a loop.
pub fn looping() -> Script {
    Script::looping(BEFORE_LOOP, &format!(" {BEFORE_LOOP}"))
}

pub fn tools() -> Value {
    json!([{"type": "function", "function": {"name": "log", "parameters": {"type": "object"}}}])
}

#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(comes_true(condition), "waited in vain until {what}");
}

fn comes_true(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}
