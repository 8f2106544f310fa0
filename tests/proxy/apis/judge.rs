//! What a strict client makes of an answer. It shares no code with the proxy, and fails on any
//! event that is out of order or contradicts an earlier one.

use serde_json::Value;

use super::{MESSAGES, RESPONSES};
use crate::support::Reply;

#[derive(Debug, Default)]
pub struct Outcome {
    /// Each block's kind (`reasoning`, `content`, or a function's name) and text. For a
    /// completion, each choice's finish and text.
    pub blocks: Vec<(String, String)>,
    /// A message's `stop_reason`, or a response's `status`.
    pub finish: String,
    pub usage: (u64, u64),
    pub error: Option<String>,
    pub rescued: Option<String>,
    /// The whole answer, or the last event that describes it.
    pub json: Value,
}

impl Outcome {
    pub fn text_of(&self, kind: &str) -> String {
        self.blocks.iter().filter(|(own, _)| own == kind).map(|(_, text)| &**text).collect()
    }

    pub fn content(&self) -> String {
        self.text_of("content")
    }

    pub fn ran_to_its_end(&self) -> bool {
        ["completed", "end_turn", "tool_use"].contains(&&*self.finish)
    }

    pub fn was_cut_short(&self) -> bool {
        ["incomplete", "max_tokens"].contains(&&*self.finish)
    }

    fn count(&mut self, usage: &Value) {
        let count = |names: [&str; 2]| names.iter().find_map(|name| usage[name].as_u64());
        self.usage.0 = count(["input_tokens", "prompt_tokens"]).unwrap_or(self.usage.0);
        self.usage.1 = count(["output_tokens", "completion_tokens"]).unwrap_or(self.usage.1);
    }
}

#[track_caller]
pub fn read(route: &str, reply: &Reply) -> Outcome {
    let text = reply.text();
    assert_eq!((reply.status, reply.broke), (200, false), "{text}");
    let is_stream = reply.header("content-type").unwrap().starts_with("text/event-stream");
    let mut outcome = Outcome::default();
    let judging = std::panic::AssertUnwindSafe(|| match (route, is_stream) {
        (RESPONSES, true) => response_stream(&mut outcome, &events(&text)),
        (RESPONSES, false) => response(&mut outcome, reply.json()),
        (MESSAGES, true) => message_stream(&mut outcome, &events(&text)),
        (MESSAGES, false) => message(&mut outcome, reply.json()),
        (_, true) => completion_stream(&mut outcome, &text),
        (_, false) => completion(&mut outcome, &reply.json()),
    });
    assert!(std::panic::catch_unwind(judging).is_ok(), "in this answer:\n{text}");
    let marked = outcome.json["plumbline"]["rescued"].as_str();
    outcome.rescued = marked.or(reply.header("x-plumbline-rescued")).map(str::to_owned);
    outcome
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("not a string: {value}")).to_owned()
}

fn events(text: &str) -> Vec<Value> {
    let event = |event: &str| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let json: Value = serde_json::from_str(data).unwrap();
        assert_eq!(json["type"], name);
        json
    };
    let events = text.strip_suffix("\n\n").unwrap().split("\n\n");
    events
        .filter(|event| !event.starts_with(':'))
        .map(event)
        .filter(|event| event["type"] != "ping")
        .collect()
}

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

fn message(outcome: &mut Outcome, json: Value) {
    assert!(json["type"] == "message" && json["role"] == "assistant" && json["id"].is_string());
    outcome.blocks = json["content"].as_array().unwrap().iter().map(block).collect();
    outcome.finish = json["stop_reason"].as_str().unwrap_or_default().into();
    outcome.count(&json["usage"]);
    outcome.json = json;
}

fn message_stream(outcome: &mut Outcome, events: &[Value]) {
    let (mut is_open, mut is_signed) = (false, false);
    for (at, event) in events.iter().enumerate() {
        let (kind, is_last) = (event["type"].as_str().unwrap(), at + 1 == events.len());
        assert_eq!(is_last, ["message_stop", "error"].contains(&kind), "{event}");
        assert_eq!(at == 0 && kind != "error", kind == "message_start", "{event}");
        if kind.starts_with("content_block") {
            assert_eq!((is_open, &*outcome.finish), (kind != "content_block_start", ""), "{event}");
            assert_eq!(event["index"], outcome.blocks.len() - usize::from(is_open), "{event}");
        }
        match (kind, outcome.blocks.last_mut()) {
            ("message_start", _) => message(outcome, event["message"].clone()),
            ("content_block_start", _) => {
                outcome.blocks.push(block(&event["content_block"]));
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
                assert!(!is_open && outcome.finish.is_empty(), "{event}");
                outcome.finish = event["delta"]["stop_reason"].as_str().unwrap_or_default().into();
                outcome.count(&event["usage"]);
                outcome.json = event.clone();
            }
            ("message_stop", _) => assert!(!outcome.finish.is_empty()),
            ("error", _) => outcome.error = Some(string(&event["error"]["message"])),
            _ => panic!("unexpected: {event}"),
        }
    }
}

fn item(item: &Value) -> (String, String) {
    let parts = item["content"].as_array().into_iter().flatten();
    let text = parts.map(|part| string(&part["text"])).collect();
    match item["type"].as_str().unwrap() {
        "reasoning" => ("reasoning".into(), text),
        "message" => ("content".into(), text),
        _ => (string(&item["name"]), string(&item["arguments"])),
    }
}

fn response(outcome: &mut Outcome, json: Value) {
    assert!(json["object"] == "response" && json["id"].is_string());
    outcome.blocks = json["output"].as_array().unwrap().iter().map(item).collect();
    outcome.finish = string(&json["status"]);
    outcome.count(&json["usage"]);
    assert_eq!(json["usage"]["total_tokens"], outcome.usage.0 + outcome.usage.1);
    outcome.json = json;
}

fn response_stream(outcome: &mut Outcome, events: &[Value]) {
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
        let so_far = outcome.blocks.last().cloned().unwrap_or_default();
        match kind {
            "created" | "in_progress" => assert_eq!(at == 0, kind == "created"),
            "output_item.added" => {
                assert!(owed.is_empty() && event["output_index"] == done.len(), "{event}");
                added = event["item"].clone();
                outcome.blocks.push(item(&added));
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
                response(outcome, event["response"].clone());
            }
            "error" => outcome.error = Some(string(&event["error"]["message"])),
            "failed" => assert!(outcome.error.is_some() && event["response"]["status"] == "failed"),
            _ if kind.ends_with(".delta") => {
                outcome.blocks.last_mut().unwrap().1 += &string(&event["delta"])
            }
            _ => assert_eq!(event.get("text").unwrap_or(&event["arguments"]), &so_far.1),
        }
    }
}

fn completion(outcome: &mut Outcome, json: &Value) {
    assert_eq!(json["object"], "text_completion");
    for choice in json["choices"].as_array().unwrap() {
        let index = choice["index"].as_u64().unwrap() as usize;
        outcome.blocks.resize(outcome.blocks.len().max(index + 1), Default::default());
        let (finish, text) = &mut outcome.blocks[index];
        assert_eq!(finish, "", "after the finish: {choice}");
        if let Some(offset) = choice["logprobs"]["text_offset"].get(0) {
            assert_eq!(*offset, text.chars().count(), "{choice}");
        }
        *text += &string(&choice["text"]);
        let reason = choice["stop_reason"].as_str().or(choice["finish_reason"].as_str());
        *finish = reason.unwrap_or_default().into();
    }
    outcome.count(&json["usage"]);
    if outcome.json.get("plumbline").is_none() {
        assert!(outcome.json.is_null() || outcome.json["id"] == json["id"]);
        outcome.json = json.clone();
    }
    assert_eq!(outcome.json["id"], json["id"]);
}

fn completion_stream(outcome: &mut Outcome, text: &str) {
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    for event in events.filter(|event| !event.starts_with(':')) {
        let json: Value = serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap();
        match json.get("error") {
            Some(error) => outcome.error = Some(string(&error["message"])),
            None => completion(outcome, &json),
        }
    }
    assert!(outcome.error.is_some() || outcome.blocks.iter().all(|(finish, _)| !finish.is_empty()));
}
