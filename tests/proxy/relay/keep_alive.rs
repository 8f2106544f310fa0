//! A client that waits for long gets events that reset its idle timer, and add nothing.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn a_long_hold_sends_each_apis_empty_event() {
    let text = format!("{BEFORE_LOOP}{} {STORY}", " and then he slept,".repeat(60));
    let a = scripted_backend(Script::of(&text).fails_after(300, Fault::Stall));
    let proxy = Proxy::in_front_of(&[&a], "");
    let waiting = [
        (CHAT, r#""delta":{}"#),
        (COMPLETIONS, r#""text":"","logprobs":null,"finish_reason":null"#),
        (RESPONSES, "event: keepalive\n"),
        (MESSAGES, r#"{"type":"text_delta","text":""}"#),
    ];
    let open = |route| proxy.open(route, json!({"stream": true}));
    let mut waiting = waiting.map(|(route, event)| (route, event, open(route)));
    for (_, event, live) in &mut waiting {
        assert!(live.until(event).matches("slept").count() <= 1);
    }
    a.resume();
    for (route, _, live) in waiting {
        assert_eq!(live.finish().answer(route).content(), text, "{route}");
    }
}

#[test]
fn text_that_is_not_suspected_does_not_wait_for_a_quiet_backend() {
    let a = scripted_backend(Script::of("** Keeper **").fails_after(2, Fault::Stall));
    let proxy = Proxy::in_front_of(&[&a], "");
    let mut live = proxy.begin(streamed(json!({})));
    live.until("\"*\"");
    a.resume();
    assert_eq!(live.finish().body, a.last_call().sent);
}
