//! A request that refers to a stored response reaches it, wherever the answer came from.

use plumbline_test_support::*;
use serde_json::{Value, json};

const TO_B: &str = "[[rules]]\nname = 'hot'\nwhen = 'temperature > 1.0'\nbackends = ['b']";

fn status(proxy: &Proxy, method: &str, id: &Value, rest: &str) -> u16 {
    let body = if method == "POST" { "{}" } else { "" };
    proxy.send(method, &format!("{RESPONSES}/{}{rest}", id.as_str().unwrap()), &[], body).status
}

#[test]
fn what_a_backend_stored_is_asked_of_that_backend_also_after_a_reload() {
    let (a, b) = (healthy_backend(), healthy_backend());
    for (role, mode) in [("", "guard"), (FALLBACK, "guard"), ("", "observe")] {
        let proxy =
            Proxy::with_entries(&[(&a, ""), (&b, role)], &format!("mode = '{mode}'\n{TO_B}"));
        for stream in [true, false] {
            let first = proxy.ask(RESPONSES, json!({"stream": stream, "temperature": 2})).json;
            proxy.reload(&proxy.config().replace("'hot'", "'hot too'").replace("too too", "again"));
            let next = proxy.ask(RESPONSES, json!({"previous_response_id": first["id"]}));
            assert_eq!((next.content(), next.rescued.as_deref()), (STORY, None));
            let item = json!({"type": "item_reference", "id": first["output"][0]["id"]});
            proxy.ask(RESPONSES, json!({"input": [item, {"role": "user", "content": QUESTION}]}));
            for (method, rest) in [("GET", ""), ("POST", "/cancel"), ("DELETE", "")] {
                assert_eq!(status(&proxy, method, &next.json["id"], rest), 200);
            }
        }
    }
    assert!(a.requests_to(RESPONSES).is_empty());
}

#[test]
fn a_request_that_needs_a_backends_state_never_leaves_it() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "guard.nudge = false");
    let first = proxy.ask(RESPONSES, json!({})).json;
    a.set_script(looping());
    let second = proxy.ask(RESPONSES, json!({"previous_response_id": first["id"], "stream": true}));
    assert!(second.was_cut_short());

    // The turn after it has both: the first from the backend, and the second as the client got it.
    a.set_script(Script::of(STORY));
    proxy.ask(RESPONSES, json!({"previous_response_id": second.json["id"], "input": "Go on."}));
    let turns = [QUESTION, STORY, QUESTION, second.content(), "Go on."];
    assert_eq!(said(&a), turns);

    a.set_script(looping());
    for changes in [json!({"background": true, "stream": true}), json!({"conversation": "conv_1"})]
    {
        assert_eq!(proxy.post(RESPONSES, changes).body, a.last_call().sent);
    }
    a.crash();
    assert_eq!(proxy.post(RESPONSES, json!({"previous_response_id": first["id"]})).status, 502);
    assert!(b.requests_to(RESPONSES).is_empty() && b.calls().is_empty());
}

fn said(backend: &RunningBackend) -> Vec<String> {
    let messages = backend.last_call().body["messages"].as_array().unwrap().clone();
    messages.iter().map(|message| message["content"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_conversation_goes_on_from_the_text_that_the_client_was_given() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let moving = Proxy::in_front_of(&[&a, &b], "");
    let ending = Proxy::in_front_of(&[&a, &b], "guard.on_loop = 'stop'");
    for (proxy, stream, text, next_on) in
        [(&moving, true, STORY, &a), (&moving, false, STORY, &b), (&ending, false, BEFORE_LOOP, &a)]
    {
        a.set_script(looping());
        let first = proxy.ask(RESPONSES, json!({"stream": stream})).json;
        a.set_script(Script::of(STORY));
        proxy.ask(RESPONSES, json!({"previous_response_id": first["id"], "input": "Go on."}));
        assert_eq!(said(next_on), [QUESTION, text, "Go on."]);
        let path = format!("{RESPONSES}/{}", first["id"].as_str().unwrap());
        assert_eq!(proxy.send("GET", &path, &[], "").json(), first);
    }
}

#[test]
fn the_proxy_keeps_a_response_only_for_its_client_and_only_if_it_may() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    a.cut_after_events(Some(7));
    let unstored = proxy.ask(RESPONSES, json!({"stream": true, "store": false})).json;
    assert_eq!(status(&proxy, "GET", &unstored["id"], ""), 404);

    let kept = proxy.ask(RESPONSES, json!({"stream": true})).json;
    let next = request(RESPONSES, json!({"previous_response_id": kept["id"]})).to_string();
    assert_eq!(
        proxy.send("POST", RESPONSES, &[("authorization", "Bearer other")], &next).status,
        404
    );
    let input = json!([{"id": kept["output"][0]["id"]}, {"role": "user", "content": QUESTION}]);
    proxy.ask(RESPONSES, json!({"input": input}));
    assert_eq!(said(&a), [STORY, QUESTION]);

    assert_eq!(status(&proxy, "DELETE", &kept["id"], ""), 200);
    assert_eq!(status(&proxy, "GET", &kept["id"], ""), 404);
    assert_eq!(proxy.send("POST", RESPONSES, &[], &next).status, 404);
}

#[test]
fn a_pools_turn_is_written_into_the_next_request_but_not_while_observing() {
    let a = healthy_backend();
    for (mode, is_untouched) in [("guard", false), ("observe", true)] {
        let proxy = Proxy::with_entries(&[(&a, "pool = true")], &format!("mode = '{mode}'"));
        let first = proxy.ask(RESPONSES, json!({})).json;
        let next = json!({"previous_response_id": first["id"], "input": "Go on."});
        proxy.ask(RESPONSES, next.clone());
        let sent = a.last_call().request.json();
        assert_eq!(sent == request(RESPONSES, next), is_untouched, "{sent}");
        assert_eq!(said(&a), [QUESTION, STORY, "Go on."]);
    }
}

#[test]
fn a_history_that_is_written_into_a_request_counts_as_buffered() {
    let a = healthy_backend();
    let proxy = Proxy::with_entries(&[(&a, "pool = true")], "limits.buffered_size = '3MiB'");
    let padding = "u".repeat(1500 << 10);
    let input = json!([{"role": "user", "content": QUESTION, "padding": padding}]);
    let first = proxy.ask(RESPONSES, json!({"input": input})).json;
    let next = json!({"previous_response_id": first["id"], "stream": true, "store": false});

    a.set_script(stalling());
    let mut held = wait_for("the first body is given back", || {
        Some(proxy.open(RESPONSES, next.clone())).filter(|reply| reply.status() == 200)
    });
    held.until("The");
    proxy.post(RESPONSES, next.clone()).assert_refused(503, "buffered_size");
    a.resume();
    held.finish();
    wait_until("there is room again", || proxy.post(RESPONSES, next.clone()).status == 200);
}
