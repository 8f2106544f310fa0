//! Chat streams whose every delta a test chooses.

use plumbline_test_support::*;
use serde_json::{Value, json};

pub const CANNED: [(&str, &str); 1] = [("x-canned", "1")];

fn chunk(delta: &Value, finish: Option<&str>) -> String {
    let choice = json!({"index": 0, "delta": delta, "finish_reason": finish});
    let chunk =
        json!({"id": "c", "object": "chat.completion.chunk", "model": MODEL, "choices": [choice]});
    format!("data: {chunk}\n\n")
}

/// A role, these deltas, and then the end of the body.
pub fn unfinished(deltas: &[Value]) -> Canned {
    let role = [json!({"role": "assistant", "content": null})];
    Canned::stream(EVENT_STREAM, role.iter().chain(deltas).map(|delta| chunk(delta, None)))
}

pub fn finished(deltas: &[Value], reason: &str) -> Canned {
    let mut stream = unfinished(deltas);
    stream.pieces.extend([chunk(&json!({}), Some(reason)).into(), "data: [DONE]\n\n".into()]);
    stream
}

/// Two backends that answer as [`Pair::post`] says, behind a proxy.
pub struct Pair {
    pub a: RunningBackend,
    pub b: RunningBackend,
    pub proxy: Proxy,
}

impl Pair {
    pub fn new(settings: &str) -> Self {
        let (a, b) = (healthy_backend(), healthy_backend());
        let proxy = Proxy::in_front_of(&[&a, &b], &format!("guard.retry_burst = 1000\n{settings}"));
        Self { a, b, proxy }
    }

    pub fn post(&self, route: &str, fields: Value, first: Canned, second: Canned) -> Reply {
        self.a.set_canned(first);
        self.b.set_canned(second);
        self.proxy.send("POST", route, &CANNED, request(route, fields).to_string())
    }
}
