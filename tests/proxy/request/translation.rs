//! A moved request keeps its meaning, or doesn't move.

use plumbline_test_support::*;
use serde_json::{Value, json};

fn failing(dialect: Dialect) -> MockBackend {
    MockBackend::new(dialect).script(cut_after(3))
}

/// Whether an answer is rescued, which must be the same streamed and not.
#[track_caller]
fn moves(proxy: &Proxy, fields: Value) -> bool {
    let answer = proxy.chat(streamed(fields.clone())).stream();
    let is_rescued = answer.error.is_none() && answer.content() == STORY;
    assert_eq!(proxy.chat(whole(fields)).status, if is_rescued { 200 } else { 502 });
    is_rescued
}

#[test]
fn each_server_gets_the_request_in_words_that_it_accepts() {
    let a = failing(Vllm).with(|a| a.owner = "acme").start();
    for dialect in Dialect::ALL {
        let b = MockBackend::new(dialect).start();
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        let history = json!([
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "reasoning": "Be brief.", "content": "Hi."},
            {"role": "user", "content": QUESTION},
        ]);
        let fields = json!({
            "messages": history, "max_tokens": 9, "max_completion_tokens": 500, "top_k": -1,
            "top_logprobs": 0, "repetition_penalty": 1.05, "priority": 3, "temperature": 0.5,
        });
        assert!(moves(&proxy, fields), "{dialect:?}");
        let Call { body, prompt, .. } = b.last_call();
        assert_eq!((&body["max_tokens"], &body["temperature"]), (&json!(500), &json!(0.5)));
        assert!(prompt.contains("Be brief."));
        match dialect {
            Llamacpp => assert_eq!(body["repeat_penalty"], 1.05),
            Edgellm => {}
            _ => assert_eq!(body["repetition_penalty"], 1.05),
        }
    }
}

#[test]
fn a_field_that_the_next_server_would_ignore_keeps_the_request_from_it() {
    let (a, b) = (failing(Vllm).start(), MockBackend::new(Llamacpp).start());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for fields in [
        json!({"cache_salt": "tenant-7"}),
        json!({"structured_outputs": {"regex": ".*"}}),
        json!({"stop_token_ids": [7]}),
        json!({"return_token_ids": true}),
        json!({"include_reasoning": false}),
        json!({"skip_special_tokens": false}),
        // A finished turn to vLLM, and a prefill to llama-server.
        json!({"messages": [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "No."}]}),
    ] {
        assert!(!moves(&proxy, fields.clone()), "{fields}");
    }
    assert!(b.calls().is_empty());
    assert!(moves(
        &proxy,
        json!({"cache_salt": null, "stop_token_ids": [], "include_reasoning": true})
    ));

    let c = MockBackend::new(Trtllm).start();
    assert!(moves(&Proxy::in_front_of(&[&a, &b, &c], ""), json!({"cache_salt": "tenant-7"})));
    assert!(c.calls().iter().all(|call| call.body["cache_salt"] == "tenant-7"));
}

#[test]
fn an_adapters_request_moves_only_to_a_server_that_has_the_adapter() {
    let a = failing(Vllm).with(|a| a.adapters = vec!["poet", "lawyer"]).start();
    let b = MockBackend::new(Llamacpp).with(|b| b.entry = "model = 'teller'").start();
    let c = MockBackend::new(Vllm).with(|c| c.adapters = vec!["poet"]).start();
    let proxy = Proxy::in_front_of(&[&a, &b, &c], &Model::chatml().config());
    assert!(moves(&proxy, json!({"model": "poet"})));
    assert!(c.calls().iter().all(|call| call.body["model"] == "poet" && !call.is_forced));
    assert!(!moves(&proxy, json!({"model": "lawyer"})));

    // An adapter can be loaded at any time, so a name that wasn't listed may be one.
    a.crash();
    assert_eq!(proxy.chat(whole(json!({"model": "loaded-later"}))).status, 404);
    assert!(b.calls().is_empty());
}

#[test]
fn the_models_name_changes_only_by_a_declared_alias() {
    let a = failing(Vllm).start();
    let b = MockBackend::new(Vllm).with(|b| b.name = "teller-fp8").start();
    assert!(!moves(&Proxy::in_front_of(&[&a, &b], ""), json!({})));

    let aliased = |b: &mut MockBackend| (b.name, b.entry) = ("teller-fp8", "model = 'teller-fp8'");
    let b = MockBackend::new(Vllm).with(aliased).start();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    assert!(moves(&proxy, json!({})));
    assert!(!proxy.chat(streamed(json!({}))).text().contains("fp8"));
    a.crash();
    assert_eq!(proxy.chat(whole(json!({"model": "another"}))).status, 404);
}
