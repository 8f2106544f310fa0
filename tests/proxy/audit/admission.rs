//! Who gets traffic after coming up.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn garbage_is_refused_before_any_users_request_reaches_it() {
    let (a, b) = (garbage_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "admission.retry = '100ms'");
    assert_eq!(proxy.states(), ["ejected", "healthy"]);
    assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY);
    assert!(a.calls().is_empty());

    a.set_script(Script::of(STORY));
    proxy.wait_for_states(&["healthy", "healthy"]);
    // A restart makes it a new backend.
    a.crash();
    proxy.wait_for_states(&["down", "healthy"]);
    a.set_script(garbage());
    a.come_up();
    proxy.wait_for_states(&["ejected", "healthy"]);
}

#[test]
fn garbage_fails_readiness_and_the_last_backend_still_gets_requests() {
    let a = garbage_backend();
    let proxy = Proxy::in_front_of(&[&a], "");
    assert_eq!(proxy.admin("/readyz").status, 503);
    assert_eq!(proxy.chat(whole(json!({"max_tokens": 3}))).status, 200);
    assert_eq!(a.calls().len(), 1);
}

#[test]
fn answers_without_text_are_garbage_unless_a_parser_kept_it() {
    let healthy = Reference::healthy();
    for (content, ids, state) in [
        (json!(""), json!([0, 0, 0]), "ejected"),
        (json!(""), json!(null), "ejected"),
        (json!(""), json!([7, 8, 9]), "healthy"),
        (json!(null), json!(null), "healthy"),
    ] {
        let a = Interceptor::editing(&healthy, move |_, choice| {
            (choice["message"], choice["token_ids"]) = (json!({"content": content}), ids.clone());
            200
        });
        let proxy = Proxy::start("", &["--backend", &a.url]);
        wait_until("it is examined", || proxy.states() != ["probing"]);
        assert_eq!(proxy.states(), [state]);
    }
}

#[test]
fn observing_ejects_nobody_and_counts_what_it_would_have_done() {
    let proxy = Proxy::in_front_of(&[&garbage_backend()], "mode = 'observe'");
    assert_eq!(proxy.states(), ["healthy"]);
    proxy.expect_metric("ejections_total", &["reason=garbage", "action=observed"], 1);
}

#[test]
fn a_refused_probe_key_and_an_absent_reference_block_nothing() {
    let locked = MockBackend::new(Vllm).with(|server| server.key = Some("k")).start();
    assert_eq!(Proxy::in_front_of(&[&locked], "").states(), ["healthy"]);

    let (a, nobody) = (MockBackend::new(Vllm), MockBackend::new(Vllm).down());
    let model = a.model.clone();
    let settings = format!("model.source = {:?}\nshadow.url = '{}'", model.path(), nobody.url());
    assert_eq!(Proxy::in_front_of(&[&a.start()], &settings).states(), ["healthy"]);
}

#[test]
fn divergence_fails_readiness_only_if_the_operator_asks() {
    let (healthy, divergent) = (Reference::healthy(), Reference::divergent());
    for (asks, status) in [(false, 200), (true, 503)] {
        let settings = format!("admission.divergence_fails_readiness = {asks}");
        let proxy = healthy.shadowing(&[&divergent.url], "precision = 'bf16'", &settings);
        wait_until("it is ejected for divergence", || {
            proxy.status()["backends"][0]["ejected_for"] == "divergence"
        });
        proxy.wait_for_states(&["ejected"]);
        assert_eq!(proxy.admin("/readyz").status, status);
        assert_eq!(proxy.chat(numbered_request(0, json!({}))).status, 200);
    }
}

#[test]
fn a_reference_that_disagrees_with_everyone_is_the_suspect() {
    let (healthy, divergent) = (Reference::healthy(), Reference::divergent());
    let proxy = divergent.shadowing(&[&healthy.url, &healthy.url], "precision = 'bf16'", "");
    proxy.logged("the reference disagrees with every backend");
    proxy.wait_for_states(&["healthy", "healthy"]);
    assert_eq!(proxy.metric("shadow_reference_doubted", &[]), 1);
}
