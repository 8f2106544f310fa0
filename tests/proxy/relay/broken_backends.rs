//! Backends that are down, fail, break off or stall.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn a_request_that_fails_before_any_text_starts_over_and_says_so() {
    let (a, b) = (healthy_backend(), MockBackend::new(Llamacpp).start());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let faults = [
        (Fault::Status(500), "error"),
        (Fault::Status(503), "error"),
        (Fault::HangUp, "cut"),
        (Fault::Cut, "cut"),
        (Fault::Error, "error"),
        (Fault::Finish("abort"), "error"),
    ];
    for (fault, cause) in faults {
        a.set_script(Script::fails(fault));
        for answer in
            [proxy.chat(streamed(json!({}))).stream(), proxy.chat(whole(json!({}))).whole()]
        {
            assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some(cause)));
        }
    }
    proxy.expect_metric("failovers_total", &["from=a", "to=b", "method=restart"], 12);
}

#[test]
fn a_4xx_goes_to_the_client() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for status in [400, 429] {
        a.set_script(Script::fails(Fault::Status(status)));
        let reply = proxy.chat(streamed(json!({})));
        assert_eq!((reply.status, reply.body), (status, a.last_call().sent));
    }
    assert!(b.calls().is_empty());
}

#[test]
fn a_crash_in_mid_answer_is_rescued_and_logged_with_the_request_id() {
    let a = MockBackend::new(Trtllm).script(stalling()).start();
    let b = scripted_backend(Script::fails(Fault::Queue));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let request = streamed(json!({})).to_string();
    let mut live = send("POST", &(proxy.url.clone() + CHAT), &[("x-request-id", "r-77")], &request);
    live.until(" climbed");
    a.crash();
    // Comments keep the connection alive while the fallback is busy.
    live.until("\n\n: plumbline");
    b.resume();
    let answer = live.finish().stream();
    assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("cut")));
    assert!(proxy.logged("rescued").contains("r-77"));
    proxy.expect_metric("answers_total", &["backend=a", "outcome=rescued"], 1);
}

#[test]
fn a_client_that_leaves_during_a_rescue_aborts_that_too() {
    let a = scripted_backend(looping().fails_after(400, Fault::Stall));
    let b = scripted_backend(Script::fails(Fault::Queue));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let live = proxy.begin(streamed(json!({})));
    wait_until("the fallback is asked", || !b.calls().is_empty());
    drop(live);
    wait_until("both are aborted", || a.last_call().aborted && b.last_call().aborted);
}

#[test]
fn a_fallback_that_fails_is_followed_by_the_next() {
    let a = scripted_backend(cut_after(3));
    let (b, c) = (MockBackend::new(Sglang).start(), MockBackend::new(Llamacpp).start());
    let proxy = Proxy::in_front_of(&[&a, &b, &c], "");
    for script in [
        Script::fails(Fault::Status(500)),
        Script::fails(Fault::Status(429)),
        cut_after(0),
        cut_after(9),
    ] {
        b.set_script(script);
        assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
    }
    proxy.expect_metric("failovers_total", &["to=c"], 4);
}

#[test]
fn a_stream_that_nobody_can_finish_ends_with_an_error_event() {
    let a = MockBackend::new(Llamacpp).start();
    let b = scripted_backend(Script::fails(Fault::Status(503)));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let faults = [
        (Fault::Cut, json!("backend_cut")),
        (Fault::CutInsideEvent, json!("backend_cut")),
        (Fault::EndEarly, json!("backend_cut")),
        (Fault::Error, json!(500)),
    ];
    for (fault, code) in faults {
        a.set_script(Script::of(STORY).fails_after(3, fault));
        let answer = proxy.chat(streamed(json!({}))).stream();
        assert_eq!(answer.content(), "The keeper climbed");
        assert_eq!(answer.error.unwrap()["code"], code);
    }
    a.set_script(cut_after(0));
    assert_eq!(proxy.chat(whole(json!({}))).status, 502);
    // The first backend's own words, where it had any.
    a.set_script(Script::fails(Fault::Status(500)));
    assert_eq!(proxy.chat(whole(json!({}))).body, a.last_call().sent);
    proxy.expect_metric("answers_total", &["outcome=failed"], 6);
}

#[test]
fn stalls_before_and_after_the_first_token_are_rescued_if_a_timeout_is_set() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let settings = "guard.first_token_timeout = '1s'\nguard.stall_timeout = '1s'";
    let proxy = Proxy::in_front_of(&[&a, &b], settings);
    for (after, fault) in [(0, Fault::Queue), (0, Fault::Stall), (4, Fault::Stall)] {
        a.set_script(Script::of(STORY).fails_after(after, fault));
        // The timeouts bind the fallback too.
        let answer = wait_for("the fallback answers in time", || {
            let reply = proxy.chat(streamed(json!({})));
            (reply.status != 504).then(|| reply.stream()).filter(|answer| {
                answer.error.as_ref().is_none_or(|error| error["code"] != "backend_stalled")
            })
        });
        assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("stall")));
        wait_until("the stalled request is aborted", || a.last_call().aborted);
    }
}
