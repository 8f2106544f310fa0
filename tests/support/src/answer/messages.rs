//! `/v1/messages`.

use serde_json::Value;

use super::{Answer, string};

fn block(block: &Value) -> (String, String) {
    match block["type"].as_str().unwrap() {
        "thinking" => ("reasoning".into(), string(&block["thinking"])),
        "text" => ("content".into(), string(&block["text"])),
        _ => {
            assert!(block["id"].is_string());
            let input = Some(block["input"].to_string()).filter(|input| input != "{}");
            (string(&block["name"]), input.unwrap_or_default())
        }
    }
}

pub fn message(answer: &mut Answer, json: Value) {
    assert!(json["type"] == "message" && json["role"] == "assistant" && json["id"].is_string());
    answer.blocks = json["content"].as_array().unwrap().iter().map(block).collect();
    answer.finish = json["stop_reason"].as_str().unwrap_or_default().into();
    answer.count(&json["usage"]);
    answer.json = json;
}

pub fn message_stream(answer: &mut Answer, events: &[Value]) {
    let (mut is_open, mut is_signed) = (false, false);
    for (at, event) in events.iter().enumerate() {
        let (kind, is_last) = (event["type"].as_str().unwrap(), at + 1 == events.len());
        assert_eq!(is_last, ["message_stop", "error"].contains(&kind), "{event}");
        assert_eq!(at == 0 && kind != "error", kind == "message_start", "{event}");
        if kind.starts_with("content_block") {
            assert_eq!((is_open, &*answer.finish), (kind != "content_block_start", ""), "{event}");
            assert_eq!(event["index"], answer.blocks.len() - usize::from(is_open), "{event}");
        }
        match (kind, answer.blocks.last_mut()) {
            ("message_start", _) => message(answer, event["message"].clone()),
            ("content_block_start", _) => {
                answer.blocks.push(block(&event["content_block"]));
                (is_open, is_signed) = (true, false);
            }
            ("content_block_delta", Some((kind, text))) => {
                assert!(!is_signed, "{event}");
                match (&**kind, &event["delta"]) {
                    ("reasoning", delta) if delta["type"] == "signature_delta" => is_signed = true,
                    ("reasoning", delta) => *text += &string(&delta["thinking"]),
                    ("content", delta) => *text += &string(&delta["text"]),
                    (_, delta) => *text += &string(&delta["partial_json"]),
                }
            }
            ("content_block_stop", Some((kind, _))) => {
                assert_eq!(is_signed, kind == "reasoning");
                is_open = false;
            }
            ("message_delta", _) => {
                assert!(!is_open && answer.finish.is_empty(), "{event}");
                answer.finish = event["delta"]["stop_reason"].as_str().unwrap_or_default().into();
                answer.count(&event["usage"]);
                answer.json = event.clone();
            }
            ("message_stop", _) => assert!(!answer.finish.is_empty()),
            ("error", _) => answer.error = Some(string(&event["error"]["message"])),
            _ => panic!("unexpected: {event}"),
        }
    }
}
