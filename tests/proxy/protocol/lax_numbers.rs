//! Numbers and booleans in the other spellings that servers take.

use plumbline_test_support::*;
use serde_json::{Value, json};

use super::chunks::{CANNED, Pair, finished, unfinished};

/// A stream that is cut and rescued, whatever the mock backend would make of these fields.
fn ask(pair: &Pair, fields: Value) -> ChatAnswer {
    let (first, rest) = (json!({"content": "The keeper"}), json!({"content": " climbed"}));
    pair.post(CHAT, fields, unfinished(&[first]), finished(&[rest], "stop")).stream()
}

fn rescues(pair: &Pair) -> Vec<Value> {
    let sent = pair.b.requests_to(CHAT).into_iter();
    sent.filter(|body| body["stream"] == true && body.to_string().contains(QUESTION)).collect()
}

#[test]
fn every_choice_is_finished_however_n_is_written() {
    for n in [json!(2.0), json!("2"), json!(" 2.0")] {
        let pair = Pair::new("");
        let answer = ask(&pair, json!({"stream": true, "n": n, "seed": "7"}));
        assert_eq!((answer.choices.len(), answer.error), (2, None), "{n}");
        assert_eq!(rescues(&pair)[1]["seed"], 8);
    }
}

#[test]
fn limits_are_reduced_however_they_are_written() {
    let pair = Pair::new("");
    // A canned backend has no tokenizer, so the one chunk counts as one token.
    for five in [json!(5.0), json!("5")] {
        for limit in ["max_tokens", "max_completion_tokens"] {
            ask(&pair, json!({"stream": true, limit: five, "min_tokens": five}));
            let sent = rescues(&pair).pop().unwrap();
            assert_eq!((&sent["max_tokens"], &sent["min_tokens"]), (&json!(4), &json!(4)));
        }
    }
    let (a, b) = (scripted_backend(cut_after(3)), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for (route, limit) in [(RESPONSES, "max_output_tokens"), (MESSAGES, "max_tokens")] {
        assert!(proxy.ask(route, json!({"stream": true, limit: 5.0})).was_cut_short());
        assert_eq!(b.last_call().body["max_tokens"], 2);
    }
}

#[test]
fn switches_are_read_however_they_are_written() {
    let pair = Pair::new("");
    for (on, off) in [(json!("true"), json!("False")), (json!(1), json!(0.0))] {
        let options = json!({"include_usage": on});
        let answer = ask(&pair, json!({"stream": on, "stream_options": options, "echo": off}));
        assert_eq!((answer.content(), answer.usage.is_some()), ("The keeper climbed", true));
    }

    // In the background it would be neither moved nor asked for on the chat route.
    let (a, b) = (scripted_backend(Script::fails(Fault::Status(500))), MockBackend::new(Llamacpp));
    let b = b.start();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let fields = json!({"stream": "false", "background": "false", "store": "no"});
    let answer = proxy.ask(RESPONSES, fields);
    assert_eq!((answer.content(), &b.last_call().body["stream"]), (STORY, &Value::Null));
    let path = format!("{RESPONSES}/{}", answer.json["id"].as_str().unwrap());
    assert_eq!(proxy.send("GET", &path, &CANNED, "").status, 404);

    // llama-server would take its defaults in place of these.
    proxy.chat(whole(json!({"top_k": "-1", "max_tokens": "5", "temperature": "0.5"})));
    let sent = b.last_call().body;
    assert_eq!(json!([sent["top_k"], sent["max_tokens"], sent["temperature"]]), json!([0, 5, 0.5]));
}
