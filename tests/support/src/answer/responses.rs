//! `/v1/responses`.

use serde_json::Value;

use super::{Answer, string};

fn item(item: &Value) -> (String, String) {
    let parts = item["content"].as_array().into_iter().flatten();
    let text = parts.map(|part| string(&part["text"])).collect();
    match item["type"].as_str().unwrap() {
        "reasoning" => ("reasoning".into(), text),
        "message" => ("content".into(), text),
        _ => (string(&item["name"]), string(&item["arguments"])),
    }
}

pub fn response(answer: &mut Answer, json: Value) {
    assert!(json["object"] == "response" && json["id"].is_string());
    answer.blocks = json["output"].as_array().unwrap().iter().map(item).collect();
    answer.finish = string(&json["status"]);
    answer.count(&json["usage"]);
    assert_eq!(json["usage"]["total_tokens"], answer.usage.0 + answer.usage.1);
    answer.json = json;
}

pub fn response_stream(answer: &mut Answer, events: &[Value]) {
    assert_eq!(events[0]["type"], "response.created");
    // What the open item still owes, in order.
    let mut owed: Vec<String> = Vec::new();
    let (mut added, mut done) = (Value::Null, Vec::new());
    for (at, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], at, "{event}");
        let kind = event["type"].as_str().unwrap().trim_start_matches("response.");
        assert_eq!(
            at + 1 == events.len(),
            ["completed", "incomplete", "failed"].contains(&kind),
            "{event}"
        );
        if let Some(response) = event.get("response") {
            assert_eq!(response["id"], events[0]["response"]["id"]);
        } else if !["error", "output_item.added"].contains(&kind) {
            assert_eq!(event["output_index"], done.len(), "{event}");
            assert_eq!(
                event.get("item_id").unwrap_or(&event["item"]["id"]),
                &added["id"],
                "{event}"
            );
            match kind.strip_suffix(".delta") {
                Some(name) => assert_eq!(owed[0], format!("{name}.done"), "{event}"),
                None => assert_eq!(owed.remove(0), kind, "{event}"),
            }
        }
        let so_far = answer.blocks.last().cloned().unwrap_or_default();
        match kind {
            "created" | "in_progress" => assert_eq!(at == 0, kind == "created"),
            "output_item.added" => {
                assert!(owed.is_empty() && event["output_index"] == done.len(), "{event}");
                added = event["item"].clone();
                answer.blocks.push(item(&added));
                let steps = match added["type"].as_str().unwrap() {
                    "message" => "content_part.added output_text.done content_part.done",
                    "reasoning" => "content_part.added reasoning_text.done content_part.done",
                    _ => "function_call_arguments.done",
                };
                owed = steps.split(' ').chain(["output_item.done"]).map(str::to_owned).collect();
            }
            "content_part.added" | "content_part.done" => {
                assert_eq!(event["part"]["text"], so_far.1)
            }
            "output_item.done" => {
                assert_eq!(
                    (item(&event["item"]), &event["item"]["call_id"]),
                    (so_far, &added["call_id"])
                );
                done.push(event["item"].clone());
            }
            "completed" | "incomplete" => {
                assert!(owed.is_empty());
                assert_eq!(event["response"]["output"].as_array(), Some(&done));
                response(answer, event["response"].clone());
            }
            "error" => answer.error = Some(string(&event["error"]["message"])),
            "failed" => assert!(answer.error.is_some() && event["response"]["status"] == "failed"),
            _ if kind.ends_with(".delta") => {
                answer.blocks.last_mut().unwrap().1 += &string(&event["delta"])
            }
            _ => assert_eq!(event.get("text").unwrap_or(&event["arguments"]), &so_far.1),
        }
    }
}
