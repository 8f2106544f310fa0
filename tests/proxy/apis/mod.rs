//! Completions, responses and messages.

mod blocks;
mod budget;
mod completions;
mod failures;
mod front;
mod judge;
mod rendering;
mod requests;
mod stored;

use serde_json::{Value, json};

use crate::support::{MODEL, Proxy, QUESTION, Reply, Script, StandIn, Vllm, wait_until};
use front::Front;
use judge::Outcome;

const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
/// The APIs whose answers come in blocks.
const BOTH: [&str; 2] = [RESPONSES, MESSAGES];

const CALLS: &str =
    "<tool_call>log={\"keeper\":\"上海\"}</tool_call><tool_call>log={\"steps\":214}</tool_call>";

fn saying(script: Script) -> Front {
    Front::of(StandIn::new(Vllm).says(script))
}

/// A proxy with backends `a`, `b`, … at these URLs, of which the first `serving` serve.
fn proxy_for(urls: &[String], serving: usize, settings: &str) -> Proxy {
    let mut config = format!("guard.max_hold = '10m'\n{settings}\n");
    for (at, (url, name)) in urls.iter().zip('a'..).enumerate() {
        let role = if at < serving { "serve" } else { "fallback" };
        config += &format!("[[backends]]\nname = '{name}'\nurl = '{url}'\nrole = '{role}'\n");
    }
    let proxy = Proxy::start(&config, &[]);
    wait_until("the backends are probed", || !proxy.states().contains(&"probing".to_owned()));
    proxy
}

/// A request to `route` that asks [`QUESTION`], with `changes`.
fn request(route: &str, changes: Value) -> Value {
    let mut request = match route {
        RESPONSES => json!({"input": QUESTION}),
        MESSAGES => {
            json!({"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 9000})
        }
        _ => json!({"prompt": format!("{QUESTION}{}", front::ANSWER), "max_tokens": 9000}),
    };
    request["model"] = json!(MODEL);
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request
}

fn post(proxy: &Proxy, route: &str, changes: Value) -> Reply {
    proxy.send("POST", route, &[], &request(route, changes).to_string())
}

fn ask(proxy: &Proxy, route: &str, changes: Value) -> Outcome {
    judge::read(route, &post(proxy, route, changes))
}

fn tools(route: &str) -> Value {
    match route {
        RESPONSES => json!([{"type": "function", "name": "log", "parameters": {"type": "object"}}]),
        _ => json!([{"name": "log", "input_schema": {"type": "object"}}]),
    }
}
