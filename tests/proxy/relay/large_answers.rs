//! The memory that a whole answer with 20 logprobs takes.

use plumbline_test_support::*;
use serde_json::{Value, json};

/// With 20 logprobs each, these make about 12 MiB.
const TOKENS: usize = 10_000;
const CANNED: [(&str, &str); 1] = [("x-canned", "1")];

fn logprobs(tokens: usize) -> String {
    let one = json!({"token": " the", "logprob": -1.2345678, "bytes": [32, 116, 104, 101]});
    let entry = merged(one.clone(), json!({"top_logprobs": vec![one; 20]})).to_string();
    format!("[{}]", vec![entry; tokens].join(","))
}

/// An answer of `route` in which the first choice or item is healthy, and the second is `text`.
fn answer(route: &str, text: &str) -> Canned {
    let both = |part: &dyn Fn(usize, &str) -> Value| json!([part(0, STORY), part(1, text)]);
    let choice = |index: usize, text: &str| {
        json!({"index": index, "message": {"role": "assistant", "content": text},
            "logprobs": {"content": "@"}, "finish_reason": if index == 1 { "length" } else { "stop" }})
    };
    let item = |index: usize, text: &str| {
        let part = json!({"type": "output_text", "text": text, "logprobs": "@"});
        json!({"id": format!("msg_{index}"), "type": "message", "content": [part]})
    };
    let body = match route {
        CHAT => json!({"id": "c", "choices": both(&choice),
            "usage": {"prompt_tokens": 9, "completion_tokens": TOKENS}}),
        _ => json!({"id": "r", "status": "incomplete", "output": both(&item),
            "usage": {"input_tokens": 9, "output_tokens": TOKENS}}),
    };
    Canned::whole(JSON, body.to_string().replace("\"@\"", &logprobs(TOKENS / 2)))
}

fn loop_text() -> String {
    looping().texts.remove(0)
}

fn fields(route: &str) -> Value {
    match route {
        CHAT => json!({"n": 2, "logprobs": true, "top_logprobs": 20}),
        _ => {
            json!({"include": ["message.output_text.logprobs"], "top_logprobs": 20})
        }
    }
}

/// Asks once, and checks what the proxy's peak grew by against an answer of `bytes`.
#[track_caller]
fn ask_within_five_times(proxy: &Proxy, route: &str, fields: Value, bytes: usize) -> Reply {
    let before = proxy.process.resident_mib();
    let reply = proxy.send("POST", route, &CANNED, request(route, fields).to_string());
    assert_eq!(reply.status, 200, "{}", reply.text());
    if let Some(peak) = proxy.process.peak_resident_mib() {
        let times = (peak - before) / (bytes as f64 / f64::from(1 << 20));
        assert!(times < 5.0, "{route} took {times:.1} times the answer's size");
    }
    reply
}

#[test]
fn moving_one_takes_under_five_times_its_size() {
    for route in [CHAT, RESPONSES] {
        let (a, b, healthy) = (healthy_backend(), healthy_backend(), answer(route, THOUGHT));
        a.set_canned(answer(route, &loop_text()));
        b.set_canned(healthy.clone());
        let (proxy, bytes) = (Proxy::in_front_of(&[&a, &b], ""), healthy.bytes());
        assert!(ask_within_five_times(&proxy, route, fields(route), bytes.len()).body == bytes);
    }
}

#[test]
fn ending_one_takes_under_five_times_its_size() {
    for route in [CHAT, RESPONSES] {
        let (a, looping) = (healthy_backend(), answer(route, &loop_text()));
        let bytes = looping.bytes().len();
        a.set_canned(looping);
        let proxy = Proxy::in_front_of(&[&a], "");
        let text = ask_within_five_times(&proxy, route, fields(route), bytes).text();
        assert!(text.contains("plumbline") && !text.contains(&loop_text()));
        assert_eq!(text.matches(&logprobs(1)[1..300]).count(), TOKENS / 2, "the healthy half's");
    }
}

#[test]
fn retelling_one_in_another_api_takes_under_five_times_its_size() {
    let a = scripted_backend(Script::fails(Fault::Status(500)));
    let (b, chat) = (MockBackend::new(Llamacpp).start(), answer(CHAT, THOUGHT));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let bytes = chat.bytes().len();
    // This server has no such route, so the first request gets a 404.
    b.set_canned_at(CHAT, chat);
    let reply = ask_within_five_times(&proxy, MESSAGES, json!({}), bytes);
    assert_eq!(reply.answer(MESSAGES).content(), STORY);
}

#[test]
fn assembling_one_takes_under_five_times_its_size() {
    let event = |choice: &str| format!("data: {{\"id\":\"c\",\"choices\":[{{{choice}}}]}}\n\n");
    let some = logprobs(TOKENS / 20);
    let words = STORY.split_inclusive(' ').take(20).map(|word| {
        event(&format!(r#""delta":{{"content":{}}},"logprobs":{{"content":{some}}}"#, json!(word)))
    });
    let end = [event(r#""delta":{},"finish_reason":"stop""#), "data: [DONE]\n\n".into()];
    let (a, all) = (healthy_backend(), logprobs(TOKENS));
    a.set_canned(Canned::stream(EVENT_STREAM, words.chain(end)));
    let proxy = Proxy::in_front_of(&[&a], "guard.stream_upstream = true");
    let fields = json!({"logprobs": true, "top_logprobs": 20});
    assert!(ask_within_five_times(&proxy, CHAT, fields, all.len()).text().contains(&all));
}

#[test]
fn a_second_answer_is_not_asked_for_without_room_for_it() {
    let (a, b) = (healthy_backend(), healthy_backend());
    a.set_canned(answer(CHAT, &loop_text()));
    let proxy = Proxy::in_front_of(&[&a, &b], "limits.buffered_size = '20MiB'");
    let reply = proxy.send("POST", CHAT, &CANNED, whole(fields(CHAT)).to_string());
    assert!(reply.status == 200 && reply.text().contains("plumbline:loop"));
    assert_eq!(b.call_count(), 0);
    assert!(proxy.metric("failed_rescues_total", &["reason=buffered_size"]) > 0);
}
