//! `/v1/completions`.

use serde_json::Value;

use super::{Answer, string};

pub fn completion(answer: &mut Answer, json: &Value) {
    assert_eq!(json["object"], "text_completion");
    for choice in json["choices"].as_array().unwrap() {
        let index = choice["index"].as_u64().unwrap() as usize;
        answer.blocks.resize(answer.blocks.len().max(index + 1), Default::default());
        let (finish, text) = &mut answer.blocks[index];
        assert_eq!(finish, "", "after the finish: {choice}");
        if let Some(offset) = choice["logprobs"]["text_offset"].get(0) {
            assert_eq!(*offset, text.chars().count(), "{choice}");
        }
        *text += &string(&choice["text"]);
        let reason = choice["stop_reason"].as_str().or(choice["finish_reason"].as_str());
        *finish = reason.unwrap_or_default().into();
    }
    answer.count(&json["usage"]);
    if answer.json.get("plumbline").is_none() {
        assert!(answer.json.is_null() || answer.json["id"] == json["id"]);
        answer.json = json.clone();
    }
    assert_eq!(answer.json["id"], json["id"]);
}

pub fn completion_stream(answer: &mut Answer, text: &str) {
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    for event in events.filter(|event| !event.starts_with(':')) {
        let json: Value = serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap();
        match json.get("error") {
            Some(error) => answer.error = Some(string(&error["message"])),
            None => completion(answer, &json),
        }
    }
    assert!(answer.error.is_some() || answer.blocks.iter().all(|(finish, _)| !finish.is_empty()));
}
