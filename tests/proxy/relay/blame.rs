//! A failure is the server's or the client's by how the server behaves, whatever its code.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn a_400_from_a_dead_server_is_rescued_and_one_from_a_healthy_server_is_not() {
    for (dialect, death) in [(Trtllm, Health::HidesDeath), (Vllm, Health::Fails)] {
        for request in [streamed(json!({})), whole(json!({}))] {
            let a = MockBackend::new(dialect).script(Script::fails(Fault::Status(400))).start();
            let b = healthy_backend();
            let proxy = Proxy::in_front_of(&[&a, &b], "");
            assert_eq!((proxy.chat(request.clone()).status, b.call_count()), (400, 0));
            a.set_health(death);
            assert_eq!((proxy.chat(request).status, b.call_count()), (200, 1), "{dialect:?}");
        }
    }
}

#[test]
fn a_crash_that_is_coded_400_in_a_stream_is_rescued() {
    for steps in [0, 5] {
        let script = Script::of(STORY).fails_after(steps, Fault::Error).once_resumed();
        let (a, b) = (Release::Vllm0_11.backend().script(script).start(), healthy_backend());
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        let live = proxy.begin(streamed(json!({})));
        a.set_health(Health::Fails);
        a.resume();
        assert_eq!(live.finish().stream().content(), STORY);
    }
}

#[test]
fn trtllm_serves_other_ways_to_fail_are_rescued() {
    let (a, b) = (MockBackend::new(Trtllm).start(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let nan = json!({"object": "error", "message": "Out of range float values are not JSON compliant: nan", "code": 400});
    for canned in
        [Canned::whole(JSON, "null"), Canned::whole(JSON, nan.to_string()).with_status(400)]
    {
        a.set_canned(canned);
        assert_eq!(
            proxy.chat_with(&[("x-canned", "1")], whole(json!({}))).whole().content(),
            STORY
        );
    }
    for reason in ["cancelled", "timeout"] {
        a.set_script(Script::of(STORY).fails_after(4, Fault::Finish(reason)));
        assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
    }
    proxy.expect_metric("backend_failures_total", &["backend=a", "cause=error"], 4);
}

#[test]
fn a_prompt_that_is_too_long_for_a_stream_gets_the_servers_reason_and_blames_nobody() {
    let a = Release::TrtllmNewest.backend().with(|a| a.max_prompt = 400).start();
    let b = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a, &b], "guard.stream_upstream = true");
    let long = format!("{QUESTION}{}", "x".repeat(500));
    let turns = json!([{"role": "user", "content": long}]);
    for (route, field) in [(CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")] {
        let answer = proxy.ask(route, json!({"stream": true, field: turns}));
        assert!(answer.error.unwrap().to_string().contains("the prompt is too long"), "{route}");
        let reply = proxy.post(route, json!({field: turns}));
        assert!(reply.status == 400 && reply.text().contains("the prompt is too long"), "{route}");
    }
    assert_eq!((proxy.metric("backend_failures_total", &[]), b.call_count()), (0, 0));
}

#[test]
fn a_canary_that_has_no_room_is_not_held_to_have_failed() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let message =
        "The engine is currently busy. Please try again later or on a different instance.";
    let busy = json!({"error": {"message": message, "code": 503}});
    new.set_canned(Canned::whole(JSON, busy.to_string()).with_status(503));
    let proxy = Proxy::probed(&rollout_config(
        &old,
        &new,
        &format!("{QUICK_ROLLOUT}rollout.steps = [0.5]"),
    ));
    for _ in 0..60 {
        assert_eq!(proxy.chat_with(&[("x-canned", "1")], whole(json!({}))).status, 200);
    }
    assert_eq!(proxy.rollout()["state"], "running");
    assert_eq!(proxy.metric("first_attempts_total", &["outcome=error"]), 0);
}

#[test]
fn a_refusal_by_the_fallback_is_no_rescue() {
    let (a, b) = (healthy_backend(), scripted_backend(Script::fails(Fault::Status(400))));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    a.crash();
    let reply = proxy.chat(whole(json!({})));
    assert_eq!((reply.status, reply.header("x-plumbline-rescued")), (400, None));
    assert_eq!(proxy.metric("failovers_total", &[]), 0);
}
