//! `/v1/messages`.

use serde_json::{Value, json};

use super::{Generation, Rendered, named_event, new_id, pass_on};

pub fn to_chat(request: &Value) -> Value {
    let renamed = [("max_tokens", "max_tokens"), ("stop_sequences", "stop")];
    pass_on(request, json!({"messages": request["messages"]}), &renamed)
}

pub fn render(generation: &Generation) -> Rendered {
    let (input_tokens, output_tokens) = generation.usage();
    let mut message = json!({
        "id": new_id("msg"), "type": "message", "role": "assistant", "content": [],
        "model": generation.backend.name, "stop_reason": null,
        "usage": {"input_tokens": input_tokens, "output_tokens": 0},
    });
    let mut out = Rendered::default();
    out.events.push(named_event("message_start", json!({"message": message})));
    for (index, (kind, pieces)) in generation.blocks().into_iter().enumerate() {
        let (mut block, delta, field) = match kind {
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
        let change =
            |delta| named_event("content_block_delta", json!({"index": index, "delta": delta}));
        let start = json!({"index": index, "content_block": block});
        out.events.push(named_event("content_block_start", start));
        for piece in &pieces {
            out.begin_step();
            out.events.push(change(json!({"type": delta, field: piece})));
        }
        match field {
            "partial_json" => {
                block["input"] = serde_json::from_str(&pieces.concat()).unwrap_or(json!({}))
            }
            _ => block[field] = json!(pieces.concat()),
        }
        if kind == "reasoning" {
            block["signature"] = json!("signed");
            out.events.push(change(json!({"type": "signature_delta", "signature": "signed"})));
        }
        out.events.push(named_event("content_block_stop", json!({"index": index})));
        message["content"].as_array_mut().unwrap().push(block);
    }
    message["stop_reason"] = match generation.finish(0) {
        "length" => json!("max_tokens"),
        "tool_calls" => json!("tool_use"),
        "stop" => json!("end_turn"),
        _ => Value::Null,
    };
    message["usage"]["output_tokens"] = json!(output_tokens);
    let delta = json!({"stop_reason": message["stop_reason"], "stop_sequence": null});
    out.events
        .push(named_event("message_delta", json!({"delta": delta, "usage": message["usage"]})));
    out.events.push(named_event("message_stop", json!({})));
    Rendered { whole: message, ..out }
}
