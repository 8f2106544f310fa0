//! The operator's orders: drain, eject and readmit.

use plumbline_test_support::*;
use serde_json::json;

fn pair(a: &RunningBackend, b: &RunningBackend) -> String {
    backend_entry("a", a, "") + &backend_entry("b", b, "")
}

#[test]
fn a_drained_backend_finishes_its_streams_and_gets_nothing_new() {
    let (a, b) = (scripted_backend(stalling()), healthy_backend());
    let proxy = Proxy::probed(&pair(&a, &b));
    proxy.command(&["drain", "b"]).unwrap();
    let mut open = proxy.begin(streamed(json!({})));
    open.until("The");
    proxy.command(&["readmit", "b"]).unwrap();
    proxy.wait_for_states(&["healthy", "healthy"]);
    let refusal = proxy.command(&["drain", "a", "--wait", "--timeout=0"]).unwrap_err();
    assert!(refusal.contains("still has 1 in flight"), "{refusal}");
    assert_eq!(proxy.states(), ["draining", "healthy"]);

    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| proxy.command(&["drain", "a", "--wait"]));
        proxy.assert_serves(3);
        assert!(!waiting.is_finished());
        a.resume();
        assert_eq!(open.finish().stream().content(), STORY);
        assert_eq!(waiting.join().unwrap().unwrap(), "a is draining. Requests in flight: 0\n");
    });
    for script in [looping(), Script::fails(Fault::Status(500))] {
        b.set_script(script);
        proxy.chat(whole(json!({})));
    }
    assert_eq!(a.calls().len(), 1);
}

#[test]
fn an_order_outlasts_restarts_and_reloads_until_it_is_lifted() {
    for (verb, state) in [("drain", "draining"), ("eject", "ejected")] {
        let (a, b) = (healthy_backend(), healthy_backend());
        let proxy = Proxy::probed(&pair(&b, &a).replace("'b'", "'größe/1 %'"));
        proxy.command(&[verb, "größe/1 %"]).unwrap();
        a.crash();
        proxy.wait_for_states(&["healthy", "down"]);
        a.come_up();
        proxy.wait_for_states(&["healthy", state]);
        for more in ["precision = 'bf16'\n", "revision = '2'\n"] {
            proxy.reload(&(proxy.config() + more));
            proxy.assert_serves(4);
        }
        assert!(a.calls().is_empty());

        proxy.command(&["re-admit", "größe/1 %"]).unwrap();
        proxy.wait_for_states(&["healthy", "healthy"]);
        proxy.assert_serves(1);
        assert_eq!(a.calls().len(), 1);
        assert!(proxy.command(&[verb, "c"]).unwrap_err().contains("there are a, größe/1 %"));
    }
}

#[test]
fn lifting_a_drain_does_not_overrule_an_exam_but_a_second_readmit_does() {
    let (a, b) = (garbage_backend(), healthy_backend());
    let proxy = Proxy::probed(&pair(&a, &b));
    proxy.command(&["drain", "a"]).unwrap();
    assert!(proxy.command(&["readmit", "a"]).unwrap().starts_with("a is ejected for: garbage"));
    assert!(proxy.command(&["readmit", "a"]).unwrap().starts_with("a is healthy"));
}

#[test]
fn a_fallback_takes_over_from_a_drained_backend_in_every_mode_and_the_last_one_still_serves() {
    for mode in ["guard", "observe", "bypass"] {
        let (a, b) = (healthy_backend(), healthy_backend());
        let proxy = Proxy::in_front_of(&[&a, &b], &format!("mode = '{mode}'"));
        proxy.command(&["drain", "a"]).unwrap();
        assert_eq!(proxy.chat(whole(json!({}))).whole().rescued, None);
        assert_eq!((b.calls().len(), proxy.admin("/readyz").status), (1, 503));
        b.crash();
        proxy.wait_for_states(&["draining", "down"]);
        proxy.assert_serves(1);
    }
}
