//! `/v1/completions`.

use serde_json::{Value, json};

use super::{DONE, Generation, Rendered, new_id, pass_on};
use crate::backend::Refusal;
use crate::{ANSWER_LABEL, Model};

/// The text of each prompt, whether it came as text or as ids.
fn prompts(model: &Model, request: &Value) -> Vec<String> {
    let prompt = &request["prompt"];
    let list =
        prompt.as_array().filter(|list| list.first().is_some_and(|first| !first.is_number()));
    let text = |prompt: &Value| {
        let ids: Vec<u32> = serde_json::from_value(prompt.clone()).unwrap_or_default();
        prompt.as_str().map_or_else(|| model.decode(&ids), str::to_owned)
    };
    list.map_or_else(|| vec![text(prompt)], |list| list.iter().map(text).collect())
}

pub fn to_chat(model: &Model, request: &Value) -> Result<Vec<Value>, Refusal> {
    let chat = |text: &String| {
        if text.is_empty() {
            return Err((400, "prompt is required".into()));
        }
        let (question, begun) = text.split_once(ANSWER_LABEL).unwrap_or((text, ""));
        // By ids, since a template would trim the start of the answer.
        let rendered = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
        let ids = [model.encode(&rendered), model.encode(begun)].concat();
        let chat = json!({
            "messages": [{"role": "user", "content": question}], "max_tokens": 16,
            "kv_transfer_params": {"prompt_token_ids": ids},
        });
        let passed = ["max_tokens", "n", "stop", "seed", "repetition_penalty"];
        Ok(pass_on(request, chat, &passed.map(|name| (name, name))))
    };
    prompts(model, request).iter().map(chat).collect()
}

pub fn render(generation: &Generation) -> Rendered {
    let (request, backend) = (generation.request, generation.backend);
    let envelope = json!({"id": new_id("cmpl"), "object": "text_completion", "created": 1, "model": backend.name});
    let event = |field: &str, value: Value| {
        let mut chunk = envelope.clone();
        chunk["choices"] = json!([]);
        chunk[field] = value;
        format!("data: {chunk}\n\n")
    };
    let prompts = prompts(&backend.model, request);
    let each = generation.choices.len() / prompts.len();
    let echo = |index: usize| if request["echo"] == true { &prompts[index / each] } else { "" };

    let mut out = Rendered::default();
    let mut offsets = vec![0; generation.choices.len()];
    for (index, at) in generation.order() {
        out.begin_step();
        let step = &generation.choices[index][at];
        if !step.content.is_empty() {
            let offset = offsets[index];
            let text = [if offset == 0 { echo(index) } else { "" }, &step.content].concat();
            let mut choice = json!({"index": index, "text": text, "finish_reason": null});
            if request["logprobs"].is_number() {
                choice["logprobs"] =
                    json!({"text_offset": [offset], "tokens": [text], "token_logprobs": [-0.5]});
            }
            offsets[index] += text.chars().count();
            out.events.push(event("choices", json!([choice])));
        }
        if let Some(reason) = step.finish {
            let finish = json!({"index": index, "text": "", "finish_reason": reason});
            out.events.push(event("choices", json!([finish])));
        }
    }
    if request["stream_options"]["include_usage"] == true {
        out.events.push(event("usage", generation.openai_usage()));
    }
    out.events.push(DONE.into());

    let choices = (0..generation.choices.len()).map(|index| {
        let text = [echo(index), &generation.content(index)].concat();
        json!({"index": index, "text": text, "finish_reason": generation.finish(index)})
    });
    out.whole = envelope;
    out.whole["choices"] = choices.collect();
    out.whole["usage"] = generation.openai_usage();
    out
}
