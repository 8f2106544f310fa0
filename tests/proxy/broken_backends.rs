//! Backends that are down, fail, break off or stall.

use serde_json::json;

use crate::support::*;

fn cut_after(steps: usize) -> Script {
    Script::of(STORY).fails_after(steps, Fault::Cut)
}

#[test]
fn a_request_that_fails_before_any_text_starts_over_and_says_so() {
    let (a, b) = (StandIn::new(Vllm).start(), StandIn::new(Llamacpp).start());
    let proxy = Proxy::before(&[&a, &b], "");
    let faults = [
        (Fault::Status(500), "error"),
        (Fault::Status(503), "error"),
        (Fault::HangUp, "cut"),
        (Fault::Cut, "cut"),
        (Fault::Error, "error"),
        (Fault::Finish("abort"), "error"),
    ];
    for (fault, cause) in faults {
        a.now_says(Script::fails(fault));
        for answer in
            [proxy.chat(streamed(json!({}))).stream(), proxy.chat(whole(json!({}))).whole()]
        {
            assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some(cause)));
        }
    }
    proxy.expect("failovers_total", &["from=a", "to=b", "method=restart"], 12);
}

#[test]
fn a_4xx_goes_to_the_client() {
    let (a, b) = (StandIn::new(Vllm).start(), StandIn::new(Vllm).start());
    let proxy = Proxy::before(&[&a, &b], "");
    for status in [400, 429] {
        a.now_says(Script::fails(Fault::Status(status)));
        let reply = proxy.chat(streamed(json!({})));
        assert_eq!((reply.status, reply.body), (status, a.last_call().sent));
    }
    assert!(b.calls().is_empty());
}

#[test]
fn a_crash_in_mid_answer_is_rescued_and_logged_with_the_request_id() {
    let a = StandIn::new(Trtllm).says(Script::of(STORY).fails_after(3, Fault::Stall)).start();
    let b = StandIn::new(Vllm).says(Script::fails(Fault::Queue)).start();
    let proxy = Proxy::before(&[&a, &b], "");
    let request = streamed(json!({})).to_string();
    let mut live = send("POST", &(proxy.url.clone() + CHAT), &[("x-request-id", "r-77")], &request);
    live.until(" climbed");
    a.crash();
    // Comments keep the connection alive while the fallback is busy.
    live.until("\n\n: plumbline");
    b.go_on();
    let answer = live.finish().stream();
    assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("cut")));
    assert!(proxy.logged("rescued").contains("r-77"));
    proxy.expect("answers_total", &["backend=a", "outcome=rescued"], 1);
}

#[test]
fn a_client_that_leaves_during_a_rescue_aborts_that_too() {
    let a = StandIn::new(Vllm).says(looping().fails_after(400, Fault::Stall)).start();
    let b = StandIn::new(Vllm).says(Script::fails(Fault::Queue)).start();
    let proxy = Proxy::before(&[&a, &b], "");
    let live = proxy.begin(streamed(json!({})));
    wait_until("the fallback is asked", || !b.calls().is_empty());
    drop(live);
    wait_until("both are aborted", || a.last_call().aborted && b.last_call().aborted);
}

#[test]
fn a_fallback_that_fails_is_followed_by_the_next() {
    let a = StandIn::new(Vllm).says(cut_after(3)).start();
    let (b, c) = (StandIn::new(Sglang).start(), StandIn::new(Llamacpp).start());
    let proxy = Proxy::before(&[&a, &b, &c], "");
    for script in [
        Script::fails(Fault::Status(500)),
        Script::fails(Fault::Status(429)),
        cut_after(0),
        cut_after(9),
    ] {
        b.now_says(script);
        assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
    }
    proxy.expect("failovers_total", &["to=c"], 4);
}

#[test]
fn a_stream_that_nobody_can_finish_ends_with_an_error_event() {
    let a = StandIn::new(Llamacpp).start();
    let b = StandIn::new(Vllm).says(Script::fails(Fault::Status(503))).start();
    let proxy = Proxy::before(&[&a, &b], "");
    let faults = [
        (Fault::Cut, json!("backend_cut")),
        (Fault::CutInsideEvent, json!("backend_cut")),
        (Fault::EndEarly, json!("backend_cut")),
        (Fault::Error, json!(500)),
    ];
    for (fault, code) in faults {
        a.now_says(Script::of(STORY).fails_after(3, fault));
        let answer = proxy.chat(streamed(json!({}))).stream();
        assert_eq!(answer.content(), "The keeper climbed");
        assert_eq!(answer.error.unwrap()["code"], code);
    }
    a.now_says(cut_after(0));
    assert_eq!(proxy.chat(whole(json!({}))).status, 502);
    // The first backend's own words, where it had any.
    a.now_says(Script::fails(Fault::Status(500)));
    assert_eq!(proxy.chat(whole(json!({}))).body, a.last_call().sent);
    proxy.expect("answers_total", &["outcome=failed"], 6);
}

#[test]
fn stalls_before_and_after_the_first_token_are_rescued_if_a_timeout_is_set() {
    let (a, b) = (StandIn::new(Vllm).start(), StandIn::new(Vllm).start());
    let settings = "guard.first_token_timeout = '1500ms'\nguard.stall_timeout = '1500ms'";
    let proxy = Proxy::before(&[&a, &b], settings);
    for (after, fault) in [(0, Fault::Queue), (0, Fault::Stall), (4, Fault::Stall)] {
        a.now_says(Script::of(STORY).fails_after(after, fault));
        let answer = proxy.chat(streamed(json!({}))).stream();
        assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("stall")));
        wait_until("the stalled request is aborted", || a.last_call().aborted);
    }
}

#[test]
fn rescues_that_fail_use_up_the_budget_and_a_refused_connection_does_not() {
    let a = StandIn::new(Vllm).says(cut_after(3)).start();
    let b = StandIn::new(Vllm).start();
    let proxy = Proxy::before(&[&a, &b], "guard.retry_burst = 2\nguard.retry_budget = 0.1");
    let ask = || proxy.chat(streamed(json!({}))).stream();
    // A rescue that works moves load and doubles none.
    (0..5).for_each(|_| assert_eq!(ask().content(), STORY));

    b.now_says(cut_after(0));
    (0..15).for_each(|_| assert!(ask().error.is_some()));
    // Two that were saved up, and one that ten requests earned.
    assert_eq!(b.calls().len(), 5 + 3);
    proxy.expect("failed_rescues_total", &["reason=budget"], 12);

    b.now_says(Script::of(STORY));
    a.crash();
    wait_until("the crash is noticed", || proxy.chat(whole(json!({}))).status == 200);
    let refusals = proxy.metric("failed_rescues_total", &["reason=budget"]);
    (0..5).for_each(|_| assert_eq!(ask().content(), STORY));
    assert_eq!(proxy.metric("failed_rescues_total", &["reason=budget"]), refusals);
}
