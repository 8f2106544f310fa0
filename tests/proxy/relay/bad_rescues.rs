//! The backend that is asked to take over answers with a 200, and yet does no better.

use plumbline_test_support::*;
use serde_json::{Value, json};

const CANNED: &[(&str, &str)] = &[("x-canned", "1")];

fn ask_canned(proxy: &Proxy, route: &str, changes: Value) -> Answer {
    proxy.send("POST", route, CANNED, request(route, changes).to_string()).answer(route)
}

fn chunk(delta: Value, finish: Value) -> String {
    let choice = json!({"index": 0, "delta": delta, "finish_reason": finish});
    format!("data: {}\n\n", json!({"id": "c", "choices": [choice]}))
}

#[test]
fn what_is_no_answer_never_replaces_one_that_is_only_suspect() {
    let text = format!("{}, and that was all.", [BEFORE_LOOP; 8].join(" "));
    let (a, b) = (scripted_backend(Script::of(&*text)), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let unread = "data: {\"object\": \"error\", \"message\": \"unwell\"}\n\ndata: [DONE]\n\n";
    let mut wrong = Vec::new();
    for (stream, canned) in [
        (true, Canned::stream(EVENT_STREAM, [unread])),
        (true, Canned::whole("text/html", "<p>Please sign in</p>")),
        (false, Canned::whole("text/html", "<p>Please sign in</p>")),
        (false, Canned::whole(JSON, r#"{"choices": []}"#)),
    ] {
        b.set_canned(canned);
        for route in TEXT_APIS {
            let missed = proxy.metric("failed_rescues_total", &[]);
            let body = request(route, json!({"stream": stream})).to_string();
            let reply = proxy.send("POST", route, CANNED, body);
            if reply.without_keep_alives() != a.last_call().sent {
                wrong.push(format!("{route}, streamed: {stream}"));
            } else {
                assert!(proxy.metric("failed_rescues_total", &[]) > missed, "it wasn't suspect");
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn an_event_that_cannot_be_put_into_the_clients_api_is_not_dropped_in_silence() {
    let events = [
        chunk(json!({"role": "assistant", "content": " the"}), Value::Null),
        // Some servers give content as a list of parts.
        chunk(json!({"content": [{"type": "text", "text": " tower"}]}), Value::Null),
        chunk(json!({"content": " every evening."}), json!("stop")),
        "data: [DONE]\n\n".to_owned(),
    ];
    for first in [cut_after(3), Script::fails(Fault::Status(500))] {
        let (a, b) = (scripted_backend(first), MockBackend::new(Llamacpp).start());
        b.set_canned_at(CHAT, Canned::stream(EVENT_STREAM, events.clone()));
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        for route in BLOCK_APIS {
            let answer = ask_canned(&proxy, route, json!({"stream": true}));
            assert!(answer.error.is_some(), "{route}: {answer:?}");
        }
    }
}

#[test]
fn an_answer_that_its_rescuer_aborts_is_no_success_and_has_no_marker() {
    let mut wrong = Vec::new();
    for first in [cut_after(3), Script::fails(Fault::Status(500))] {
        let a = scripted_backend(first);
        let aborts = Script::of(STORY).fails_after(5, Fault::Finish("abort"));
        let b = MockBackend::new(Sglang).script(aborts).start();
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        for route in [CHAT, RESPONSES, MESSAGES] {
            for stream in [true, false] {
                let reply = proxy.post(route, json!({"stream": stream}));
                let text = reply.text();
                let says_so = match route {
                    CHAT => text.contains("\"abort\""),
                    _ => stream && text.contains("event: error"),
                };
                if !(reply.status >= 500 || says_so) || text.contains("\"rescued\"") {
                    wrong.push(format!("{route}: {}", &text[text.len().saturating_sub(400)..]));
                }
            }
        }
        proxy.expect_metric("answers_total", &["outcome=failed"], 6);
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
