//! A request that refers to a stored response reaches it, wherever the answer came from.

use serde_json::{Value, json};

use super::front::Front;
use super::{RESPONSES, ask, post, proxy_for, request};
use crate::support::{
    BEFORE_LOOP, Proxy, QUESTION, STORY, Script, StandIn, Vllm, looping, wait_until,
};

const TO_B: &str = "[[rules]]\nname = 'hot'\nwhen = 'temperature > 1.0'\nbackends = ['b']";

fn healthy() -> Front {
    Front::of(StandIn::new(Vllm))
}

fn status(proxy: &Proxy, method: &str, id: &Value, rest: &str) -> u16 {
    let body = if method == "POST" { "{}" } else { "" };
    proxy.send(method, &format!("{RESPONSES}/{}{rest}", id.as_str().unwrap()), &[], body).status
}

#[test]
fn what_a_backend_stored_is_asked_of_that_backend_also_after_a_reload() {
    let (a, b) = (healthy(), healthy());
    for (serving, mode) in [(2, "guard"), (1, "guard"), (2, "observe")] {
        let proxy = proxy_for(&[a.url(), b.url()], serving, &format!("mode = '{mode}'\n{TO_B}"));
        for stream in [true, false] {
            let first = ask(&proxy, RESPONSES, json!({"stream": stream, "temperature": 2})).json;
            proxy.reload(&proxy.config().replace("'hot'", "'hot too'").replace("too too", "again"));
            let next = ask(&proxy, RESPONSES, json!({"previous_response_id": first["id"]}));
            assert_eq!((&*next.content(), next.rescued), (STORY, None));
            let item = json!({"type": "item_reference", "id": first["output"][0]["id"]});
            ask(&proxy, RESPONSES, json!({"input": [item, {"role": "user", "content": QUESTION}]}));
            for (method, rest) in [("GET", ""), ("POST", "/cancel"), ("DELETE", "")] {
                assert_eq!(status(&proxy, method, &next.json["id"], rest), 200);
            }
        }
    }
    assert_eq!(a.state().requests, []);
}

#[test]
fn a_request_that_needs_a_backends_state_never_leaves_it() {
    let (a, b) = (healthy(), healthy());
    let proxy = proxy_for(&[a.url(), b.url()], 1, "guard.nudge = false");
    let first = ask(&proxy, RESPONSES, json!({})).json;
    a.chat.now_says(looping());
    let second =
        ask(&proxy, RESPONSES, json!({"previous_response_id": first["id"], "stream": true}));
    assert!(second.was_cut_short());

    // The turn after it has both: the first from the backend, and the second as the client got it.
    a.chat.now_says(Script::of(STORY));
    ask(&proxy, RESPONSES, json!({"previous_response_id": second.json["id"], "input": "Go on."}));
    let turns = [QUESTION, STORY, QUESTION, &second.content(), "Go on."];
    assert_eq!(said(&a), turns);

    a.chat.now_says(looping());
    for changes in [json!({"background": true, "stream": true}), json!({"conversation": "conv_1"})]
    {
        assert_eq!(post(&proxy, RESPONSES, changes).text(), a.state().sent);
    }
    a.crash();
    assert_eq!(post(&proxy, RESPONSES, json!({"previous_response_id": first["id"]})).status, 502);
    assert!(b.state().requests.is_empty() && b.chat.calls().is_empty());
}

fn said(backend: &Front) -> Vec<String> {
    let messages = backend.chat.last_call().body["messages"].as_array().unwrap().clone();
    messages.iter().map(|message| message["content"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_conversation_goes_on_from_the_text_that_the_client_was_given() {
    let (a, b) = (healthy(), healthy());
    let moving = proxy_for(&[a.url(), b.url()], 1, "");
    let ending = proxy_for(&[a.url(), b.url()], 1, "guard.on_loop = 'stop'");
    for (proxy, stream, text, next_on) in
        [(&moving, true, STORY, &a), (&moving, false, STORY, &b), (&ending, false, BEFORE_LOOP, &a)]
    {
        a.chat.now_says(looping());
        let first = ask(proxy, RESPONSES, json!({"stream": stream})).json;
        a.chat.now_says(Script::of(STORY));
        ask(proxy, RESPONSES, json!({"previous_response_id": first["id"], "input": "Go on."}));
        assert_eq!(said(next_on), [QUESTION, text, "Go on."]);
        let path = format!("{RESPONSES}/{}", first["id"].as_str().unwrap());
        assert_eq!(proxy.send("GET", &path, &[], "").json(), first);
    }
}

#[test]
fn the_proxy_keeps_a_response_only_for_its_client_and_only_if_it_may() {
    let (a, b) = (healthy(), healthy());
    let proxy = proxy_for(&[a.url(), b.url()], 1, "");
    a.state().cut_after = Some(7);
    let unstored = ask(&proxy, RESPONSES, json!({"stream": true, "store": false})).json;
    assert_eq!(status(&proxy, "GET", &unstored["id"], ""), 404);

    let kept = ask(&proxy, RESPONSES, json!({"stream": true})).json;
    let next = request(RESPONSES, json!({"previous_response_id": kept["id"]})).to_string();
    assert_eq!(
        proxy.send("POST", RESPONSES, &[("authorization", "Bearer other")], &next).status,
        404
    );
    let input = json!([{"id": kept["output"][0]["id"]}, {"role": "user", "content": QUESTION}]);
    ask(&proxy, RESPONSES, json!({"input": input}));
    assert_eq!(said(&a), [STORY, QUESTION]);

    assert_eq!(status(&proxy, "DELETE", &kept["id"], ""), 200);
    assert_eq!(status(&proxy, "GET", &kept["id"], ""), 404);
    assert_eq!(proxy.send("POST", RESPONSES, &[], &next).status, 404);
}

#[test]
fn a_pools_turn_is_written_into_the_next_request_but_not_while_observing() {
    let a = healthy();
    for (mode, is_untouched) in [("guard", false), ("observe", true)] {
        let backend = format!("[[backends]]\nname = 'a'\nurl = '{}'\npool = true", a.url());
        let proxy = Proxy::start(&format!("mode = '{mode}'\n{backend}"), &[]);
        wait_until("the backend is probed", || !proxy.states().contains(&"probing".to_owned()));
        let first = ask(&proxy, RESPONSES, json!({})).json;
        let next = json!({"previous_response_id": first["id"], "input": "Go on."});
        ask(&proxy, RESPONSES, next.clone());
        let (_, sent) = a.state().requests.last().cloned().unwrap();
        assert_eq!(sent == request(RESPONSES, next), is_untouched, "{sent}");
        assert_eq!(said(&a), [QUESTION, STORY, "Go on."]);
    }
}
