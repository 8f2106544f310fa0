//! Writes what a chat stand-in generated as the events of another API, and as its whole answer.

use serde_json::{Value, json};

use super::front::new_id;
use crate::support::{MODEL, Reply};

#[derive(Default)]
pub struct Generation {
    /// Each block's kind (`reasoning`, `content`, or a function's name) and its pieces.
    blocks: Vec<(String, Vec<String>)>,
    /// `None` if the stream broke off.
    pub finish: Option<String>,
    stop: Value,
    usage: (u64, u64),
}

impl Generation {
    pub fn of(reply: &Reply) -> Self {
        let (mut generation, text) = (Self::default(), reply.text());
        let chunks = text.split("\n\n").map(|event| event.trim_start_matches("data: "));
        for chunk in chunks.filter_map(|json| serde_json::from_str::<Value>(json).ok()) {
            let choice = &chunk["choices"][0];
            let delta = choice.get("delta").unwrap_or(&choice["message"]);
            for kind in ["reasoning", "content"] {
                let Some(text) = delta[kind].as_str().filter(|text| !text.is_empty()) else {
                    continue;
                };
                if generation.blocks.last().is_none_or(|(last, _)| last != kind) {
                    generation.blocks.push((kind.into(), Vec::new()));
                }
                generation.blocks.last_mut().unwrap().1.push(text.into());
            }
            for call in delta["tool_calls"].as_array().into_iter().flatten() {
                let [name, arguments] =
                    ["name", "arguments"].map(|field| call["function"][field].as_str());
                generation.blocks.extend(name.map(|name| (name.to_owned(), Vec::new())));
                let pieces = &mut generation.blocks.last_mut().unwrap().1;
                pieces.extend(arguments.filter(|text| !text.is_empty()).map(str::to_owned));
            }
            if let Some(reason) = choice["finish_reason"].as_str() {
                (generation.finish, generation.stop) =
                    (Some(reason.into()), choice["stop_reason"].clone());
            }
            if let Some(prompt) = chunk["usage"]["prompt_tokens"].as_u64() {
                generation.usage = (prompt, chunk["usage"]["completion_tokens"].as_u64().unwrap());
            }
        }
        generation
    }

    fn pieces(&self) -> impl Iterator<Item = &String> {
        self.blocks.iter().filter(|(kind, _)| kind == "content").flat_map(|(_, pieces)| pieces)
    }

    pub fn content(&self) -> String {
        self.pieces().cloned().collect()
    }

    fn is_open(&self, block: usize) -> bool {
        self.finish.is_none() && block + 1 == self.blocks.len()
    }
}

fn named(kind: &str, mut event: Value) -> String {
    event["type"] = json!(kind);
    format!("event: {kind}\ndata: {event}\n\n")
}

pub fn message(generation: &Generation) -> (Vec<String>, Value) {
    let (input_tokens, output_tokens) = generation.usage;
    let mut message = json!({
        "id": new_id("msg"), "type": "message", "role": "assistant", "content": [], "model": MODEL,
        "stop_reason": null, "usage": {"input_tokens": input_tokens, "output_tokens": 0},
    });
    let mut events = vec![named("message_start", json!({"message": message}))];
    for (index, (kind, pieces)) in generation.blocks.iter().enumerate() {
        let (mut block, delta, field) = match kind.as_str() {
            "reasoning" => {
                (json!({"type": "thinking", "thinking": ""}), "thinking_delta", "thinking")
            }
            "content" => (json!({"type": "text", "text": ""}), "text_delta", "text"),
            name => {
                let block =
                    json!({"type": "tool_use", "id": new_id("call"), "name": name, "input": {}});
                (block, "input_json_delta", "partial_json")
            }
        };
        let change = |delta| named("content_block_delta", json!({"index": index, "delta": delta}));
        events.push(named("content_block_start", json!({"index": index, "content_block": block})));
        events.extend(pieces.iter().map(|piece| change(json!({"type": delta, field: piece}))));
        if generation.is_open(index) {
            break;
        }
        match field {
            "partial_json" => {
                block["input"] = serde_json::from_str(&pieces.concat()).unwrap_or(json!({}))
            }
            _ => block[field] = json!(pieces.concat()),
        }
        if kind == "reasoning" {
            block["signature"] = json!("signed");
            events.push(change(json!({"type": "signature_delta", "signature": "signed"})));
        }
        events.push(named("content_block_stop", json!({"index": index})));
        message["content"].as_array_mut().unwrap().push(block);
    }
    let Some(finish) = generation.finish.as_deref() else { return (events, message) };
    message["stop_reason"] = match finish {
        "length" => json!("max_tokens"),
        "tool_calls" => json!("tool_use"),
        "stop" => json!(if generation.stop.is_string() { "stop_sequence" } else { "end_turn" }),
        _ => Value::Null,
    };
    message["usage"]["output_tokens"] = json!(output_tokens);
    let delta = json!({"stop_reason": message["stop_reason"], "stop_sequence": generation.stop});
    events.push(named("message_delta", json!({"delta": delta, "usage": message["usage"]})));
    events.push(named("message_stop", json!({})));
    (events, message)
}

pub fn response(generation: &Generation) -> (Vec<String>, Value) {
    let mut response = json!({
        "id": new_id("resp"), "object": "response", "model": MODEL, "status": "in_progress", "output": [],
    });
    let mut events = Vec::new();
    let mut emit = |kind: &str, mut event: Value| {
        event["sequence_number"] = json!(events.len());
        events.push(named(&format!("response.{kind}"), event));
    };
    emit("created", json!({"response": response}));
    emit("in_progress", json!({"response": response}));
    for (index, (kind, pieces)) in generation.blocks.iter().enumerate() {
        let (mut item, events_of) = match kind.as_str() {
            "reasoning" => (json!({"type": "reasoning", "summary": []}), "reasoning_text"),
            "content" => {
                (json!({"type": "message", "role": "assistant", "content": []}), "output_text")
            }
            name => {
                let item = json!({"type": "function_call", "call_id": new_id("call"), "name": name, "arguments": ""});
                (item, "function_call_arguments")
            }
        };
        let (id, is_prose, text) = (new_id("item"), events_of.ends_with("text"), pieces.concat());
        item["id"] = json!(id);
        let about = |field: &str, value: Value| json!({"item_id": id, "output_index": index, "content_index": 0, field: value});
        let part = |text: &str| json!({"type": events_of, "text": text});
        emit("output_item.added", json!({"output_index": index, "item": item}));
        if is_prose {
            emit("content_part.added", about("part", part("")));
        }
        pieces
            .iter()
            .for_each(|piece| emit(&format!("{events_of}.delta"), about("delta", json!(piece))));
        if generation.is_open(index) {
            break;
        }
        emit(
            &format!("{events_of}.done"),
            about(if is_prose { "text" } else { "arguments" }, json!(text)),
        );
        if is_prose {
            emit("content_part.done", about("part", part(&text)));
            item["content"] = json!([part(&text)]);
        } else {
            item["arguments"] = json!(text);
        }
        emit("output_item.done", json!({"output_index": index, "item": item}));
        response["output"].as_array_mut().unwrap().push(item);
    }
    if let Some(finish) = &generation.finish {
        let (input, output) = generation.usage;
        response["status"] = json!(if finish == "length" { "incomplete" } else { "completed" });
        response["usage"] =
            json!({"input_tokens": input, "output_tokens": output, "total_tokens": input + output});
        emit("completed", json!({"response": response}));
    }
    (events, response)
}

/// Each choice comes with its echo of the prompt. Their chunks take turns.
pub fn completion(request: &Value, choices: &[(String, Generation)]) -> (Vec<String>, Value) {
    let mut whole =
        json!({"id": new_id("cmpl"), "object": "text_completion", "created": 1, "model": MODEL});
    let event = |field: &str, value: Value| {
        let mut chunk = whole.clone();
        chunk["choices"] = json!([]);
        chunk[field] = value;
        format!("data: {chunk}\n\n")
    };
    let mut turns = Vec::new();
    for (index, (echo, generation)) in choices.iter().enumerate() {
        let mut offset = 0;
        for (turn, piece) in generation.pieces().enumerate() {
            let text = if turn == 0 { format!("{echo}{piece}") } else { piece.clone() };
            let mut choice = json!({"index": index, "text": text, "finish_reason": null});
            if request["logprobs"].is_number() {
                choice["logprobs"] =
                    json!({"text_offset": [offset], "tokens": [text], "token_logprobs": [-0.5]});
            }
            offset += text.chars().count();
            turns.push((turn, choice));
        }
        let finish = json!({"index": index, "text": "", "finish_reason": generation.finish});
        turns.extend(generation.finish.is_some().then(|| (generation.pieces().count(), finish)));
    }
    turns.sort_by_key(|(turn, _)| *turn);
    let mut events: Vec<String> =
        turns.into_iter().map(|(_, choice)| event("choices", json!([choice]))).collect();

    let each = request["n"].as_u64().unwrap_or(1);
    let prompt = choices.iter().map(|(_, generation)| generation.usage.0).sum::<u64>() / each;
    let written: u64 = choices.iter().map(|(_, generation)| generation.usage.1).sum();
    let usage = json!({"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written});
    if choices.iter().all(|(_, generation)| generation.finish.is_some()) {
        if request["stream_options"]["include_usage"] == true {
            events.push(event("usage", usage.clone()));
        }
        events.push("data: [DONE]\n\n".into());
    }
    let choice = |(index, (echo, generation)): (usize, &(String, Generation))| json!({"index": index, "text": format!("{echo}{}", generation.content()), "finish_reason": generation.finish});
    whole["choices"] = choices.iter().enumerate().map(choice).collect();
    whole["usage"] = usage;
    (events, whole)
}
