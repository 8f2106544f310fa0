//! A request that may have had side effects is never sent again.

use plumbline_test_support::*;
use serde_json::{Value, json};

/// Each is a route, and the fields that let the server act beyond writing an answer.
fn with_side_effects() -> [(&'static str, Value); 6] {
    // Nothing here fetches it.
    let url = "https://mcp.invalid/sse";
    [
        (RESPONSES, json!({"tools": [{"type": "mcp", "server_label": "mail", "server_url": url}]})),
        (
            RESPONSES,
            json!({"tools": [{"type": "code_interpreter", "container": {"type": "auto"}}]}),
        ),
        (MESSAGES, json!({"mcp_servers": [{"type": "url", "name": "mail", "url": url}]})),
        (CHAT, json!({"tools": [{"type": "mcp", "server_label": "mail", "server_url": url}]})),
        (RESPONSES, json!({"background": true})),
        (RESPONSES, json!({"conversation": "conv_1"})),
    ]
}

fn without_side_effects() -> [(&'static str, Value); 5] {
    [
        (CHAT, json!({"tools": tools(CHAT)})),
        (RESPONSES, json!({"tools": tools(RESPONSES)})),
        (MESSAGES, json!({"tools": tools(MESSAGES)})),
        (RESPONSES, json!({"tools": [{"type": "web_search"}]})),
        (MESSAGES, json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]})),
    ]
}

fn failures() -> [(&'static str, Script); 5] {
    [
        ("a loop", looping()),
        ("a hang-up", Script::fails(Fault::HangUp)),
        ("a cut before text", cut_after(0)),
        ("a cut after text", cut_after(5)),
        ("a 500", Script::fails(Fault::Status(500))),
    ]
}

fn streamed_and_whole(
    requests: impl IntoIterator<Item = (&'static str, Value)>,
) -> Vec<(&'static str, Value)> {
    let both = |(route, fields): (_, Value)| {
        [true, false].map(|stream| (route, merged(fields.clone(), json!({"stream": stream}))))
    };
    requests.into_iter().flat_map(both).collect()
}

/// How often the prompt has reached a route that runs the model, even for one token.
fn times_sent(backend: &RunningBackend) -> usize {
    let bodies = backend.requests_to("/v1/");
    bodies.iter().filter(|body| body.to_string().contains(QUESTION)).count()
}

#[test]
fn it_reaches_a_backend_once_whatever_goes_wrong() {
    for settings in ["", "guard.stream_upstream = true"] {
        let (a, b) = (healthy_backend(), healthy_backend());
        let mut proxy =
            Proxy::in_front_of(&[&a, &b], &format!("guard.retry_burst = 1000\n{settings}"));
        let mut sent = 0;
        for (failure, script) in failures() {
            a.set_script(script);
            for (route, fields) in streamed_and_whole(with_side_effects()) {
                let reply = proxy.post(route, fields.clone());
                sent += 1;
                let case = format!("{failure} with {fields} and {settings:?}");
                assert_eq!((times_sent(&a), times_sent(&b)), (sent, 0), "{case}");
                assert_eq!(reply.header("x-plumbline-rescued"), None, "{case}");
                assert!(!reply.text().contains("\"rescued\""), "{case}");
            }
        }
        // What follows an answer, such as a check of its prompt, is over by then.
        proxy.stop();
        assert_eq!((times_sent(&a), times_sent(&b)), (sent, 0));
    }
}

#[test]
fn it_moves_when_the_connection_was_refused() {
    let a = healthy_backend();
    let b = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let mut requests = streamed_and_whole(with_side_effects());
    // No other backend has the conversation.
    requests.retain(|(_, fields)| fields["conversation"].is_null());
    for ((route, fields), sent) in requests.into_iter().zip(1..) {
        a.crash();
        let reply = proxy.post(route, fields.clone());
        assert_eq!(reply.status, 200, "{fields}");
        assert_eq!(reply.answer(route).content(), STORY, "{fields}");
        assert_eq!((times_sent(&a), times_sent(&b)), (0, sent), "{fields}");
        a.come_up();
        proxy.wait_for_states(&["healthy", "healthy"]);
    }
}

#[test]
fn functions_and_web_search_are_still_rescued() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for (failure, script) in failures() {
        a.set_script(script);
        for (route, fields) in streamed_and_whole(without_side_effects()) {
            let answer = proxy.ask(route, fields.clone());
            let seen = (answer.content(), answer.rescued.is_some());
            assert_eq!(seen, (STORY, true), "{failure} on {route} with {fields}");
        }
    }
}
