//! While another backend is asked, the first runs on, and wins if it finishes or brings news.

use plumbline_test_support::*;
use serde_json::json;

/// A fallback that leaves the list at once, and a first that goes on only when that has.
fn race(first: Script, settings: &str) -> (Reply, RunningBackend, Proxy) {
    let a = scripted_backend(first.fails_after(700, Fault::Stall));
    let b =
        MockBackend::new(Vllm).script_by(|call| Script::of(format!("{} and so on.", call.prefix)));
    let b = b.start();
    let proxy = Proxy::in_front_of(&[&a, &b], settings);
    let live = proxy.begin(streamed(json!({})));
    wait_until("the fallback has answered", || {
        b.calls().iter().any(|call| call.sent.ends_with(b"[DONE]\n\n"))
    });
    a.resume();
    (live.finish(), a, proxy)
}

#[test]
fn a_full_list_does_not_lose_to_and_so_on() {
    for text in [checklist(600), format!("{}\n{PROSE}", checklist(60))] {
        let (reply, a, proxy) = race(Script::of(text), "");
        assert!(reply.body == a.last_call().sent, "{}", reply.stream().content());
        proxy.expect_metric("failed_rescues_total", &["reason=not_needed"], 1);
        proxy.expect_metric("answers_total", &["outcome=complete"], 1);
    }
}

#[test]
fn a_series_that_runs_out_of_tokens_or_on_and_on_is_moved() {
    for first in [Script::of(checklist(150)).running_out(), Script::of(checklist(1600))] {
        let answer = race(first, "").0.stream();
        assert!(answer.content().ends_with("and so on.") && answer.content().len() < 400);
        assert_eq!(answer.rescued.as_deref(), Some("loop"));
    }
}

#[test]
fn a_series_cut_by_its_limit_stands_if_the_fallback_writes_the_same() {
    let script = Script::of(checklist(100)).running_out();
    let (a, b) = (scripted_backend(script.clone()), scripted_backend(script));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for request in [streamed(json!({})), whole(json!({}))] {
        assert!(proxy.chat(request).body == a.last_call().sent);
    }
    assert_eq!(b.calls().len(), 2);
}

#[test]
fn a_fallback_that_hangs_keeps_no_healthy_answer_waiting() {
    let a = scripted_backend(Script::of(checklist(100)));
    let b = scripted_backend(Script::fails(Fault::Queue));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    assert!(proxy.chat(streamed(json!({}))).body == a.last_call().sent);
    assert_eq!(proxy.metric("failed_rescues_total", &["reason=timeout"]), 0);
}

#[test]
fn max_hold_caps_the_wait_for_a_fallback_too() {
    let a = scripted_backend(looping().fails_after(300, Fault::Stall));
    let b = scripted_backend(Script::fails(Fault::Queue));
    let proxy = Proxy::in_front_of(&[&a, &b], "guard.max_hold = '100ms'");
    let mut live = proxy.begin(streamed(json!({})));
    live.read_until("the held text", |reply| reply.text().matches("data:").count() >= 300);
    assert_eq!(proxy.metric("failed_rescues_total", &["reason=timeout"]), 0);
}

#[test]
fn a_fallback_that_only_stops_does_not_shorten_a_series() {
    let a = scripted_backend(Script::of(checklist(100)).running_out());
    let b = MockBackend::new(Vllm).script_by(|call| Script::of(&call.prefix)).start();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    assert!(proxy.chat(streamed(json!({}))).body == a.last_call().sent);
}
