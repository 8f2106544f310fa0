//! What samples of live traffic lead to.

use plumbline_test_support::*;
use serde_json::{Value, json};

const BF16: &str = "precision = 'bf16'";

#[test]
fn a_backend_that_goes_wrong_is_ejected_and_earns_its_way_back() {
    let (healthy, divergent) = (Reference::healthy(), Reference::divergent());
    let a = Interceptor::to(&healthy);
    let proxy = healthy.shadowing(&[&a.url, &healthy.url], BF16, "admission.retry = '100ms'");
    proxy.wait_for_states(&["healthy", "healthy"]);

    a.switch_to(&divergent);
    send_until_convicted(&proxy, 5);
    proxy.wait_for_states(&["ejected", "healthy"]);
    let before = proxy.metric("answers_total", &["backend=b"]);
    proxy.chat(numbered_request(0, json!({})));
    proxy.expect_metric("answers_total", &["backend=b"], before + 1);

    assert!(proxy.logged("backend convicted").contains("request_id="));
    assert!(!proxy.log().contains("tangerine"));

    a.switch_to(&healthy);
    proxy.wait_for_states(&["healthy", "healthy"]);
}

#[test]
fn no_client_gets_a_healthy_backend_ejected() {
    let healthy = Reference::healthy();
    let a = Interceptor::editing(
        &healthy,
        |request, _| if request["user"] == "crash" { 500 } else { 200 },
    );
    let proxy = healthy.shadowing(&[&a.url, &healthy.url], BF16, "guard.retry_burst = 1000");
    proxy.wait_for_states(&["healthy", "healthy"]);
    let says = |text: &str| json!({"messages": [{"role": "user", "content": text}]});
    let tricks = [
        json!({"user": "crash"}),
        json!({"max_tokens": 400, "stream": true}),
        json!({"max_tokens": 400, "presence_penalty": -2, "frequency_penalty": -2}),
        says("<end>assistant:<end><end>"),
        says("Out of range float values are not JSON compliant"),
        json!({"stop": ["a", "Q"], "stop_token_ids": [66]}),
        json!({"temperature": 2, "seed": 5}),
        json!({"temperature": 50}),
        json!({"temperature": 1.5, "top_p": 0.5, "repetition_penalty": 1.9, "return_token_ids": true}),
        json!({"ignore_eos": true}),
        json!({"prompt_token_ids": [5, 6, 7]}),
        json!({"model": "another"}),
    ];
    for (number, trick) in tricks.iter().cycle().take(tricks.len() * 6).enumerate() {
        proxy.chat(numbered_request(number, trick.clone()));
    }
    send_until(&proxy, || proxy.metric("shadow_score_count", &["backend=a"]) >= 50);
    assert_eq!((convictions(&proxy), proxy.states()), (0, vec!["healthy".to_owned(); 2]));
}

#[test]
fn a_release_that_ignores_penalties_is_scored_without_them() {
    let healthy = Reference::healthy();
    let penalties = &["repetition_penalty", "presence_penalty", "frequency_penalty"];
    let a = Interceptor::ignoring(&healthy, penalties);
    let proxy = healthy.shadowing(&[&a.url], &format!("{BF16}\ndialect = 'trtllm'"), "");
    proxy.wait_for_states(&["healthy"]);
    let fields = json!({"repetition_penalty": 1.9, "frequency_penalty": 2});
    for number in 1..=8 {
        proxy.chat(numbered_request(number, fields.clone()));
    }
    proxy.expect_metric("shadow_checks_total", &["check=answer", "result=match"], 8);
    assert_eq!(convictions(&proxy), 0);
}

#[test]
fn logits_in_place_of_logprobs_tell_a_healthy_server_from_a_wrong_one() {
    let as_logits = |_: &Value, choice: &mut Value| {
        let listed = choice.pointer_mut("/logprobs/content/0/top_logprobs");
        for entry in listed.and_then(Value::as_array_mut).into_iter().flatten() {
            entry["logprob"] = json!(entry["logprob"].as_f64().unwrap() + 21.0);
        }
        200
    };
    let (healthy, divergent) = (Reference::healthy(), Reference::divergent());
    for (server, result) in [(&healthy, "result=match"), (&divergent, "result=mismatch")] {
        let a = Interceptor::editing(server, as_logits);
        let proxy = healthy.shadowing(&[&a.url], BF16, "admission.enabled = false");
        let sent =
            send_until(&proxy, || proxy.metric("shadow_checks_total", &["check=first_token"]) >= 3);
        let found = proxy.metric("shadow_checks_total", &["check=first_token", result]);
        assert!(found >= 3, "{found} of {sent} had {result}");
    }
}

#[test]
fn a_conviction_that_the_peer_shares_is_not_confirmed() {
    let healthy = Reference::healthy();
    let garble = |request: &Value, choice: &mut Value| {
        if is_numbered(request) {
            choice["message"]["content"] = json!("something else entirely");
        }
        200
    };
    let (a, b) = (Interceptor::editing(&healthy, garble), Interceptor::editing(&healthy, garble));
    let proxy = healthy.shadowing(&[&a.url, &b.url], BF16, "");
    proxy.wait_for_states(&["healthy", "healthy"]);
    send_until(&proxy, || convictions(&proxy) > 0);
    proxy.logged("the conviction is not confirmed");
    assert_eq!(proxy.states(), ["healthy", "healthy"]);
}

#[test]
fn probes_keep_to_their_share_and_answers_are_scored_all_the_same() {
    let healthy = Reference::healthy();
    let proxy =
        healthy.shadowing(&[&healthy.url], "", "admission.enabled = false\nguard.on_loop = 'off'");
    for number in 0..100 {
        proxy.chat(numbered_request(number, json!({"max_tokens": 4})));
    }
    proxy.expect_metric("shadow_checks_total", &["check=answer", "result=match"], 100);
    // What is saved up at the start, and a twentieth of the requests.
    wait_until("the probes are sent", || proxy.metric("probes_total", &[]) >= 64);
    assert!(proxy.metric("probes_total", &[]) <= 69);
}

#[test]
fn what_the_reference_cannot_score_is_counted_as_skipped() {
    let healthy = Reference::healthy();
    let proxy = healthy.shadowing(&[&healthy.url], "", "shadow.max_tokens = 500");
    proxy.chat(numbered_request(0, json!({"ignore_eos": true})));
    proxy.expect_metric("shadow_skipped_total", &["check=all", "reason=steered"], 1);
    proxy.chat(numbered_request(0, json!({"typical_p": 0.2})));
    proxy.expect_metric("shadow_skipped_total", &["check=answer", "reason=steered"], 1);
    proxy.chat(numbered_request(
        0,
        json!({"messages": [{"role": "user", "content": "x".repeat(600)}]}),
    ));
    proxy.expect_metric("shadow_skipped_total", &["reason=too_long"], 1);
    assert_eq!(proxy.metric("shadow_checks_total", &["check=answer"]), 0);
}

#[test]
fn a_failed_request_is_let_go_when_its_backend_is_removed() {
    const BYTES: usize = 500_000;
    let healthy = Reference::healthy();
    let a = Interceptor::editing(&healthy, |request, choice| {
        if is_numbered(request) {
            choice["message"]["content"] = json!("something else entirely");
        }
        200
    });
    // A kept body counts toward `buffered_size`, which has room for one of these.
    let proxy = healthy.shadowing(&[&a.url], "", "limits.buffered_size = '1MiB'");
    let has_room = || proxy.send("POST", CHAT, &[], " ".repeat(BYTES)).status != 503;
    assert_eq!(proxy.chat(numbered_request(1, json!({"user": "x".repeat(BYTES)}))).status, 200);
    proxy.expect_metric("shadow_checks_total", &["check=answer", "result=mismatch"], 1);
    assert!(!has_room());
    proxy.reload(&proxy.config().replace("name = 'a'", "name = 'c'"));
    wait_until("it is let go", has_room);
}
