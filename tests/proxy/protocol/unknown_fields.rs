//! Fields of a chat delta that the proxy has no name for.

use plumbline_test_support::*;
use serde_json::{Value, json};

use super::chunks::{Pair, finished, unfinished};

/// Adds a delta as OpenAI's client does.
fn accumulate(whole: &mut Value, delta: &Value) {
    match (whole, delta) {
        (_, Value::Null) => {}
        (whole, Value::Object(fields)) => {
            fields.iter().for_each(|(name, value)| accumulate(&mut whole[name], value))
        }
        (Value::String(text), Value::String(more)) => text.push_str(more),
        (Value::Array(items), Value::Array(more)) => {
            for item in more {
                match item["index"].as_u64().and_then(|at| items.get_mut(at as usize)) {
                    Some(known) => accumulate(known, item),
                    None => items.push(item.clone()),
                }
            }
        }
        (whole, delta) => *whole = delta.clone(),
    }
}

/// Without the fields that every answer has.
fn sum(deltas: impl IntoIterator<Item = Value>) -> Value {
    let mut whole = json!({});
    deltas.into_iter().for_each(|delta| accumulate(&mut whole, &delta));
    whole.as_object_mut().unwrap().retain(|name, it| name != "role" && !it.is_null() && it != "");
    whole
}

fn deltas_of(reply: &Reply) -> Vec<Value> {
    let text = reply.text();
    let chunks = text.lines().filter_map(|line| line.strip_prefix("data: ")?.parse::<Value>().ok());
    chunks.map(|chunk| chunk["choices"][0]["delta"].clone()).collect()
}

fn answers() -> Vec<Vec<Value>> {
    let call = |fields: Value| json!({"tool_calls": [merged(json!({"index": 0}), fields)]});
    vec![
        ["I ca", "n't", " help."].map(|text| json!({"refusal": text})).into(),
        vec![
            json!({"content": "Let me see."}),
            json!({"function_call": {"name": "weather", "arguments": ""}}),
            json!({"function_call": {"arguments": "{\"city\": \"Lim"}}),
            json!({"function_call": {"arguments": "a\"}"}}),
        ],
        vec![
            json!({"audio": {"id": "audio_1", "transcript": "Hel"}}),
            json!({"audio": {"data": "AAAA", "transcript": "lo"}}),
            json!({"audio": {"data": "BBBB"}, "codes": [1, 2]}),
            json!({"codes": [3]}),
            json!({"confidence": 0.5}),
        ],
        vec![
            call(json!({"id": "c1", "type": "custom", "custom": {"name": "sh", "input": "ls"}})),
            call(json!({"custom": {"input": " -l"}})),
            call(json!({"custom": {"input": " /"}})),
        ],
        vec![
            call(
                json!({"id": "c1", "type": "function", "function": {"name": "log", "arguments": "{\"steps\": 2"},
                "extra_content": {"google": {"thought_signature": "c2ln"}}}),
            ),
            call(json!({"function": {"arguments": "14}", "note": "kept"}})),
        ],
    ]
}

#[test]
fn a_cut_anywhere_gives_the_client_each_piece_once() {
    let pair = Pair::new("");
    for deltas in answers() {
        // Text alone is continued, which a canned stream can't do.
        for cut in (0..=deltas.len()).filter(|&cut| cut != 1 || deltas[0]["content"].is_null()) {
            let (first, second) = (unfinished(&deltas[..cut]), finished(&deltas, "stop"));
            let reply = pair.post(CHAT, json!({"stream": true}), first, second);
            assert_eq!(reply.stream().finish(), Some("stop"), "{}", reply.text());
            assert_eq!(sum(deltas_of(&reply)), sum(deltas.clone()), "after {cut}");
        }
    }
    assert_eq!(pair.proxy.metric("failovers_total", &["method=prefill"]), 0);
}

#[test]
fn half_of_a_field_is_never_followed_by_a_normal_finish() {
    let pair = Pair::new(CALLS_FLOW);
    for deltas in answers() {
        let other = [json!({"content": "Let me see. It is sunny."})];
        for second in [&other[..], &deltas[..1]] {
            let (first, second) = (unfinished(&deltas[..2]), finished(second, "stop"));
            let answer = pair.post(CHAT, json!({"stream": true}), first, second).stream();
            assert!(answer.error.is_some() && answer.finish().is_none(), "{deltas:?}");
        }
    }
}

#[test]
fn an_assembled_answer_has_all_of_each_field() {
    let pair = Pair::new("guard.stream_upstream = true");
    for deltas in answers() {
        let reply = pair.post(CHAT, json!({}), finished(&deltas, "stop"), unfinished(&[]));
        let mut expected = sum(deltas);
        if let Some(call) = expected.pointer_mut("/tool_calls/0") {
            call.as_object_mut().unwrap().remove("index");
        }
        assert_eq!(sum([reply.json()["choices"][0]["message"].take()]), expected);
    }
}

#[test]
fn they_are_output_and_not_tokens_without_text() {
    let pair = Pair::new("");
    let deltas = vec![json!({"content": "", "audio": {"data": "AAAA"}}); 200];
    let stream = finished(&deltas, "stop");
    let reply = pair.post(CHAT, json!({"stream": true}), stream.clone(), unfinished(&[]));
    assert_eq!(reply.body, stream.bytes());

    let refusal = json!({"role": "assistant", "content": null, "refusal": "No."});
    let part = json!({"type": "refusal", "refusal": "No."});
    let chat = json!({"choices": [{"message": refusal, "finish_reason": "stop"}],
        "usage": {"completion_tokens": 200}});
    let response = json!({"id": "r", "output": [{"type": "message", "content": [part]}],
        "usage": {"output_tokens": 200}});
    for (route, body) in [(CHAT, chat), (RESPONSES, response)] {
        let whole = Canned::whole(JSON, body.to_string());
        assert_eq!(pair.post(route, json!({}), whole, unfinished(&[])).json(), body);
    }
    assert_eq!(pair.proxy.metric("loops_total", &[]), 0);
}

#[test]
fn fields_that_say_nothing_leave_an_answer_free_to_go_on() {
    let pair = Pair::new("");
    let usual = json!({"refusal": null, "tool_calls": [], "function_call": {"name": "", "arguments": null},
        "annotations": [], "audio": {}, "obfuscation": "x9Qz", "token_ids": [7], "partial": false});
    let deltas = ["The", " keeper"].map(|text| merged(usual.clone(), json!({"content": text})));
    pair.a.set_canned(unfinished(&deltas));
    let reply = pair.proxy.chat_with(&super::chunks::CANNED, streamed(json!({})));
    assert_eq!(reply.stream().content(), STORY);
    pair.proxy.expect_metric("failovers_total", &["method=prefill"], 1);
}
