//! Which backend gets a request.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn idle_backends_take_turns_and_a_busy_one_is_passed_over() {
    let (a, b, c) = (scripted_backend(stalling()), healthy_backend(), healthy_backend());
    let proxy = Proxy::with_entries(&[(&a, ""), (&b, ""), (&c, "")], "");
    let mut open = proxy.begin(streamed(json!({})));
    open.until("The");
    for _ in 0..6 {
        wait_until("the others are idle", || proxy.column("in_flight") == json!([1, 0, 0]));
        proxy.assert_serves(1);
    }
    assert_eq!([&a, &b, &c].map(|backend| backend.calls().len()), [1, 3, 3]);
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
