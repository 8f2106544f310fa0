//! Which backend gets a request.

use plumbline_test_support::*;
use serde_json::{Value, json};

fn conversation(number: usize, later_turns: usize) -> Value {
    let turn = |role, text: &str| json!({"role": role, "content": text});
    let mut messages =
        vec![turn("system", "Be brief."), turn("user", &format!("{number}: {QUESTION}"))];
    (0..later_turns)
        .for_each(|_| messages.extend([turn("assistant", "Well."), turn("user", QUESTION)]));
    json!({"messages": messages})
}

#[test]
fn conversations_spread_and_each_stays_on_its_backend_through_any_replica() {
    let backends = [0; 3].map(|_| healthy_backend());
    let proxies = [0; 2].map(|_| Proxy::with_entries(&backends.each_ref().map(|it| (it, "")), ""));
    for number in 0..30 {
        let before = backends.each_ref().map(RunningBackend::call_count);
        (0..4)
            .for_each(|turn| _ = proxies[turn % 2].chat(whole(conversation(number, turn))).whole());
        assert!(backends.iter().zip(before).any(|(it, before)| it.call_count() == before + 4));
    }
    assert!(backends.iter().all(|it| it.call_count() >= 4 * 3));
}

#[test]
fn a_conversation_leaves_a_backend_that_is_overloaded() {
    let backends = [0; 2].map(|_| scripted_backend(stalling()));
    let proxy = Proxy::with_entries(&backends.each_ref().map(|it| (it, "")), "");
    let _open = Vec::from_iter((0..10).map(|_| proxy.begin(streamed(conversation(0, 0)))));
    let mut counts = backends.each_ref().map(RunningBackend::call_count);
    counts.sort_unstable();
    assert_eq!(counts, [3, 7]);
}

#[test]
fn a_conversation_never_decides_the_canarys_draw() {
    let (old, new) = (healthy_backend(), healthy_backend());
    Proxy::probed(&rollout_config(&old, &new, "rollout.steps = [0.5]")).assert_serves(40);
    assert!(old.call_count() > 0 && new.call_count() > 0);
}

#[test]
fn a_429_is_tried_once_on_another_serving_backend_and_on_no_other_kind() {
    let full = || scripted_backend(Script::fails(Fault::Status(429)));
    let (a, b, c) = (full(), healthy_backend(), full());
    let confined = "rules = [{ when = 'true', backends = ['a'] }]";
    for (entry, settings, status) in [
        ("", "", 200),
        (FALLBACK, "", 429),
        ("pool = true", confined, 429),
        (CANARY, "rollout.steps = [0.000001]", 429),
        ("", confined, 429),
    ] {
        let proxy =
            Proxy::with_entries(&[(&a, ""), (&b, entry)], &format!("{NO_ADMISSION}{settings}"));
        let before = a.call_count();
        for number in 0..12 {
            let reply = proxy.chat(streamed(conversation(number, 0)));
            assert_eq!(
                (reply.status, reply.header("x-plumbline-rescued")),
                (status, None),
                "{entry}"
            );
        }
        let retries = if status == 200 { a.call_count() - before } else { 0 };
        assert_eq!(
            proxy.metric("rate_limit_retries_total", &["backend=a", "result=answered"]),
            retries as u64
        );
        assert_eq!(proxy.metric("backend_failures_total", &[]), 0);
    }
    let (d, before) = (full(), a.call_count());
    let proxy = Proxy::with_entries(&[(&a, ""), (&c, ""), (&d, ""), (&b, FALLBACK)], NO_ADMISSION);
    assert_eq!(proxy.chat(whole(json!({}))).status, 429);
    assert_eq!(a.call_count() - before + c.call_count() + d.call_count(), 2);
}

#[test]
fn so_is_one_for_embeddings_but_never_on_a_pool() {
    let (a, b) = (healthy_backend(), healthy_backend());
    a.set_canned_at("/v1/embeddings", Canned::whole(JSON, "{}").with_status(429));
    b.set_canned_at("/v1/embeddings", Canned::whole(JSON, "{}"));
    for (entry, statuses) in [("", [200, 200]), ("pool = true", [429, 200])] {
        let proxy = Proxy::with_entries(&[(&a, ""), (&b, entry)], "");
        assert_eq!(
            [0; 2].map(|_| proxy
                .send("POST", "/v1/embeddings", &[("x-canned", "1")], r#"{"input": "a"}"#)
                .status),
            statuses
        );
    }
}

#[test]
fn an_ejection_holds_only_while_the_mode_is_guard() {
    let (a, b) = (garbage_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "mode = 'observe'");
    let config = proxy.config();
    for (mode, state, readiness, asked) in [
        ("guard", "ejected", 503, 0),
        ("observe", "healthy", 200, 1),
        ("bypass", "healthy", 200, 2),
    ] {
        proxy.reload(&config.replace("observe", mode));
        proxy.chat(whole(json!({})));
        let seen = (&*proxy.states()[0], proxy.admin("/readyz").status, a.calls().len());
        assert_eq!(seen, (state, readiness, asked));
    }
}

#[test]
fn a_pool_is_never_examined_or_ejected() {
    let pool = garbage_backend();
    let proxy = Proxy::probed(&backend_entry("pool", &pool, "pool = true"));
    proxy.chat(whole(json!({})));
    assert!(proxy.command(&["eject", "pool"]).unwrap_err().contains("is a pool"));
    assert_eq!((proxy.states(), proxy.metric("exams_total", &[])), (vec!["healthy".into()], 0));
}
