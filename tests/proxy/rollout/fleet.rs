//! Several backends: sharing the load, and taking one out.

use serde_json::json;

use super::rig::*;
use crate::support::*;

fn pair(a: &Running, b: &Running) -> String {
    entry("a", a, "") + &entry("b", b, "")
}

fn stalling() -> Running {
    StandIn::new(Vllm).says(Script::of(STORY).fails_after(3, Fault::Stall)).start()
}

#[test]
fn idle_backends_take_turns_and_a_busy_one_is_passed_over() {
    let (a, b, c) = (stalling(), healthy(), healthy());
    let proxy = start(&(pair(&a, &b) + &entry("c", &c, "")));
    let mut open = proxy.begin(streamed(json!({})));
    open.until("The");
    for _ in 0..6 {
        wait_until("the others are idle", || proxy.column("in_flight") == json!([1, 0, 0]));
        proxy.serves(1);
    }
    assert_eq!([&a, &b, &c].map(|backend| backend.calls().len()), [1, 3, 3]);
}

#[test]
fn a_drained_backend_finishes_its_streams_and_gets_nothing_new() {
    let (a, b) = (stalling(), healthy());
    let proxy = start(&pair(&a, &b));
    let mut open = proxy.begin(streamed(json!({})));
    open.until("The");
    let refusal = proxy.command(&["drain", "a", "--wait", "--timeout=0"]).unwrap_err();
    assert!(refusal.contains("still has 1 in flight"), "{refusal}");
    assert_eq!(proxy.states(), ["draining", "healthy"]);

    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| proxy.command(&["drain", "a", "--wait"]));
        proxy.serves(3);
        assert!(!waiting.is_finished());
        a.go_on();
        assert_eq!(open.finish().stream().content(), STORY);
        assert_eq!(waiting.join().unwrap().unwrap(), "a is draining. Requests in flight: 0\n");
    });
    for script in [looping(), Script::fails(Fault::Status(500))] {
        b.now_says(script);
        proxy.chat(whole(json!({})));
    }
    assert_eq!(a.calls().len(), 1);
}

#[test]
fn an_order_outlasts_restarts_and_reloads_until_it_is_lifted() {
    for (verb, state) in [("drain", "draining"), ("eject", "ejected")] {
        let (a, b) = (healthy(), healthy());
        let proxy = start(&pair(&b, &a).replace("'b'", "'größe/1 %'"));
        proxy.command(&[verb, "größe/1 %"]).unwrap();
        a.crash();
        proxy.reaches(&["healthy", "down"]);
        a.come_up();
        proxy.reaches(&["healthy", state]);
        for more in ["precision = 'bf16'\n", "revision = '2'\n"] {
            proxy.reload(&(proxy.config() + more));
            proxy.serves(4);
        }
        assert!(a.calls().is_empty());

        proxy.command(&["re-admit", "größe/1 %"]).unwrap();
        proxy.reaches(&["healthy", "healthy"]);
        proxy.serves(1);
        assert_eq!(a.calls().len(), 1);
        assert!(proxy.command(&[verb, "c"]).unwrap_err().contains("there are a, größe/1 %"));
    }
}

#[test]
fn lifting_a_drain_does_not_overrule_an_exam_but_a_second_readmit_does() {
    let (a, b) = (broken(), healthy());
    let proxy = start(&pair(&a, &b));
    proxy.command(&["drain", "a"]).unwrap();
    assert!(proxy.command(&["readmit", "a"]).unwrap().starts_with("a is ejected for: garbage"));
    assert!(proxy.command(&["readmit", "a"]).unwrap().starts_with("a is healthy"));
}

#[test]
fn a_fallback_stands_in_for_a_drained_backend_in_every_mode_and_the_last_one_still_serves() {
    for mode in ["guard", "observe", "bypass"] {
        let (a, b) = (healthy(), healthy());
        let proxy = Proxy::before(&[&a, &b], &format!("mode = '{mode}'"));
        proxy.command(&["drain", "a"]).unwrap();
        assert_eq!(proxy.chat(whole(json!({}))).whole().rescued, None);
        assert_eq!((b.calls().len(), proxy.admin("/readyz").status), (1, 503));
        b.crash();
        proxy.reaches(&["draining", "down"]);
        proxy.serves(1);
    }
}

#[test]
fn an_ejection_holds_only_while_the_mode_is_guard() {
    let (a, b) = (broken(), healthy());
    let proxy = Proxy::before(&[&a, &b], "mode = 'observe'");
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
    let pool = broken();
    let proxy = start(&entry("pool", &pool, "pool = true"));
    proxy.chat(whole(json!({})));
    assert!(proxy.command(&["eject", "pool"]).unwrap_err().contains("is a pool"));
    assert_eq!((proxy.states(), proxy.metric("exams_total", &[])), (vec!["healthy".into()], 0));
}
