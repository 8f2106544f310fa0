//! A canary that is slow.

use std::time::Duration;

use plumbline_test_support::*;
use serde_json::{Value, json};

const DELAY: Duration = Duration::from_millis(600);

/// It is slow to begin on the requests that `is_slow` picks.
fn slow_if(is_slow: fn(&Call) -> bool) -> RunningBackend {
    let script = move |call: &Call| {
        std::thread::sleep(if is_slow(call) { DELAY } else { Duration::ZERO });
        Script::of(STORY)
    };
    MockBackend::new(Vllm).script_by(script).start()
}

fn decided(new: &RunningBackend, margins: &str, request: impl Fn(u32) -> Value + Sync) -> Value {
    let old = healthy_backend();
    let settings = format!(
        "{NO_ADMISSION}rollout = {{ min_step = '0s', steps = [0.3], margins = {{ loops = 0.1, errors = 0.1, broken = 0.1{margins} }} }}\n"
    );
    let proxy = Proxy::probed(&rollout_config(&old, new, &settings));
    wait_for("it is decided", || {
        std::thread::scope(|threads| {
            (0..8).for_each(|_| _ = threads.spawn(|| proxy.chat(request(fastrand::u32(..)))))
        });
        Some(proxy.rollout()).filter(|rollout| rollout["state"] != "running")
    })
}

fn turns(first: u32, more: &[&str]) -> Value {
    let roles = ["assistant", "user"].into_iter().cycle();
    let mut messages = vec![json!({"role": "user", "content": format!("{first} {QUESTION}")})];
    messages.extend(roles.zip(more).map(|(role, text)| json!({"role": role, "content": text})));
    json!({"messages": messages})
}

#[test]
fn one_that_delays_every_answer_is_rolled_back_unless_the_margin_allows_that() {
    let new = slow_if(|_| true);
    for ask in [streamed, whole] {
        let rollout = decided(&new, "", |number| ask(turns(number, &[])));
        assert!(rollout["reason"].as_str().unwrap().starts_with("first_token: "), "{rollout}");
    }
    assert_eq!(
        decided(&new, ", first_token = inf", |number| streamed(turns(number, &[])))["state"],
        "promoted"
    );
}

#[test]
fn a_cold_prefix_cache_is_not_held_against_it() {
    let new = slow_if(|call| call.body["messages"].as_array().is_some_and(|all| all.len() > 1));
    let rollout = decided(&new, "", |number| {
        streamed(turns(number, if number % 2 == 0 { &[] } else { &["Yes?", QUESTION] }))
    });
    assert_eq!(rollout["state"], "promoted", "{rollout}");
    assert!(rollout["measures"]["first_token"]["canary"]["samples"].as_u64() > Some(0));
}

#[test]
fn one_whose_tokens_come_slowly_is_rolled_back() {
    let new = scripted_backend(Script { pause: Duration::from_millis(20), ..Script::of(STORY) });
    let rollout =
        decided(&new, ", first_token = inf", |number| streamed(turns(number, &["Yes?", QUESTION])));
    assert!(rollout["reason"].as_str().unwrap().starts_with("between_tokens: "), "{rollout}");
}
