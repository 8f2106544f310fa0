//! `/v1/chat/completions`, in each server's own shape.

use serde_json::{Value, json};

use super::{DONE, Generation, Rendered, new_id};
use crate::backend::Dialect::{Edgellm, Llamacpp, Sglang, Trtllm, Vllm};
use crate::backend::parser::Step;

pub fn render(generation: &Generation) -> Rendered {
    let dialect = generation.backend.dialect;
    let envelope = json!({
        "id": new_id("chatcmpl"), "object": "chat.completion.chunk", "created": 1,
        "model": generation.backend.name,
    });
    let options = &generation.call().body["stream_options"];
    let has_early_usage = options["continuous_usage_stats"] == true
        && matches!(dialect, Vllm | Trtllm | Sglang)
        && !generation.backend.lacks_early_usage;
    let event = |field: &str, value: Value, end: &str| {
        let mut chunk = envelope.clone();
        chunk["choices"] = json!([]);
        chunk[field] = value;
        if has_early_usage && field == "choices" {
            let (read, _) = generation.usage();
            chunk["usage"] =
                json!({"prompt_tokens": read, "completion_tokens": 0, "total_tokens": read});
        }
        format!("data: {chunk}{end}\n\n")
    };
    let mut out = Rendered::default();
    if generation.call().body["stream"] != true {
        out.whole = generation.whole_chat(envelope);
        return out;
    }
    for index in 0..generation.choices.len() {
        let (delta, end) = match dialect {
            Trtllm => (json!({"role": "assistant"}), " "),
            Llamacpp => (json!({"role": "assistant", "content": null}), ""),
            _ => (json!({"role": "assistant", "content": ""}), ""),
        };
        out.events.push(event("choices", json!([{"index": index, "delta": delta}]), end));
    }
    for (index, at) in generation.order() {
        out.begin_step();
        for choice in generation.chunks(index, generation.choices[index][at].clone()) {
            out.events.push(event("choices", json!([choice]), ""));
        }
    }
    if options["include_usage"].as_bool().unwrap_or(dialect == Trtllm && options.is_object()) {
        out.events.push(event("usage", generation.openai_usage(), ""));
    }
    out.events.push(DONE.into());
    out
}

impl Generation<'_> {
    fn whole_chat(&self, mut json: Value) -> Value {
        let written = self.choices.iter().enumerate().map(|(index, steps)| {
            let mut all = Step::default();
            for step in steps {
                all.ids.extend(&step.ids);
                all.reasoning += &step.reasoning;
                all.content += &step.content;
                for (call, name, arguments) in &step.calls {
                    all.calls.extend(name.clone().map(|name| (*call, Some(name), String::new())));
                    all.calls[*call].2 += arguments;
                }
                all.finish = step.finish;
            }
            let mut choice = self.choice(index, &all);
            choice["message"] = choice.as_object_mut().unwrap().remove("delta").unwrap();
            choice["message"]["role"] = json!("assistant");
            choice
        });
        json["choices"] = written.collect();
        json["object"] = json!("chat.completion");
        json["usage"] = self.openai_usage();
        if self.gives_ids() {
            json["prompt_token_ids"] = json!(self.call().ids);
        }
        json
    }

    fn chunks(&self, index: usize, mut step: Step) -> Vec<Value> {
        let has_text =
            !(step.content.is_empty() && step.reasoning.is_empty() && step.calls.is_empty());
        let (is_sent, finish_is_apart) = match self.backend.dialect {
            Vllm => (!step.is_withheld || step.finish.is_some() || self.gives_ids(), false),
            Trtllm => (true, false),
            Sglang | Llamacpp | Edgellm => (has_text, true),
        };
        let finish = step.finish.take_if(|_| finish_is_apart);
        let finish =
            finish.map(|reason| json!({"index": index, "delta": {}, "finish_reason": reason}));
        is_sent.then(|| self.choice(index, &step)).into_iter().chain(finish).collect()
    }

    fn choice(&self, index: usize, step: &Step) -> Value {
        let dialect = self.backend.dialect;
        let mut delta = json!({});
        let is_plain = step.reasoning.is_empty() && step.calls.is_empty() && !step.is_withheld;
        if !step.content.is_empty() || is_plain || dialect == Trtllm {
            delta["content"] = json!(step.content);
        }
        if !step.reasoning.is_empty() || dialect == Trtllm {
            delta[self.backend.writes_reasoning_as] = json!(step.reasoning);
        }
        if !step.calls.is_empty() {
            let calls = step.calls.iter().map(|(index, name, arguments)| match name {
                Some(name) => json!({
                    "index": index, "type": "function",
                    "id": new_id("call"),
                    "function": {"name": name, "arguments": arguments},
                }),
                None => json!({"index": index, "function": {"arguments": arguments}}),
            });
            delta["tool_calls"] = calls.collect();
        }
        let mut choice = json!({"index": index, "delta": delta, "finish_reason": step.finish});
        if self.call().body["logprobs"] == true {
            let entries = step.ids.iter().map(|&id| {
                let model = &self.backend.model;
                let mut entry = json!({"token": model.decode(&[id]), "logprob": -0.25, "bytes": model.bytes(id)});
                entry["top_logprobs"] = json!([entry]);
                entry
            });
            choice["logprobs"] = json!({"content": entries.collect::<Value>()});
        }
        if self.gives_ids() {
            choice["token_ids"] = json!(step.ids);
        }
        choice
    }

    fn gives_ids(&self) -> bool {
        self.backend.dialect == Vllm && self.call().body["return_token_ids"] == true
    }
}
