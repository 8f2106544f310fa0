//! What each server accepts, and the prompt that it makes of a request.

use serde_json::{Value, json};

use super::Dialect::{Edgellm, Llamacpp, Sglang, Trtllm, Vllm};
use super::{Call, MockBackend, Penalties, Refusal};
use crate::Request;
use crate::model::chatml::{IMAGE, image_tokens};

const ASSISTANT: &str = "<|im_start|>assistant\n";
const NO_THOUGHT: &str = "<think>\n\n</think>\n\n";
const OPENAI_FIELDS: &str = "model messages stream stream_options n seed stop temperature top_p \
    top_k min_p max_tokens max_completion_tokens frequency_penalty presence_penalty logit_bias \
    repetition_penalty logprobs top_logprobs tools tool_choice response_format \
    chat_template_kwargs add_generation_prompt";
const TRTLLM_FIELDS: &str = "user prompt_token_ids stop_token_ids min_tokens ignore_eos cache_salt \
    lora_request chat_template reasoning_effort include_stop_str_in_output skip_special_tokens";
const EDGELLM_FIELDS: &str = "apply_chat_template enable_thinking parallel_tool_calls";

fn require(condition: bool, rule: &str) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err((400, rule.to_owned())) }
}

impl MockBackend {
    pub(super) fn accept(&self, request: Request, body: Value) -> Result<Call, Refusal> {
        self.check(&body)?;
        let mut images = images(&body)?;
        let forced = match self.dialect {
            _ if self.ignores_ids || self.state().has_begun_to_ignore_ids => &Value::Null,
            Vllm if images.is_empty() => &body["kv_transfer_params"]["prompt_token_ids"],
            Trtllm => &body["prompt_token_ids"],
            Sglang => &body["input_ids"],
            _ => &Value::Null,
        };
        let forced: Option<Vec<u32>> = serde_json::from_value(forced.clone()).unwrap();
        let is_forced = forced.is_some();
        if is_forced && self.dialect == Sglang {
            images.clear();
        }
        let unexpanded = forced.unwrap_or_else(|| self.model.encode(&self.render(&body)));
        let prompt = self.model.decode(&unexpanded);
        let ids = self.expand(&unexpanded, &images)?;
        let turn = prompt.rsplit_once(ASSISTANT);
        let prefix = turn.map_or("", |(_, prefix)| prefix).to_owned();
        let (images, sent) = (images.len(), Vec::new());
        let (is_penalised, aborted) = (false, false);
        let call = Call {
            request,
            body,
            prompt,
            ids,
            images,
            is_forced,
            is_penalised,
            prefix,
            sent,
            aborted,
        };
        require(
            !call.is_nudged() || self.penalties != Penalties::Refused,
            "no penalties when decoding speculatively",
        )?;
        Ok(Call { is_penalised: call.is_nudged() && self.penalties == Penalties::Honoured, ..call })
    }

    fn check(&self, body: &Value) -> Result<(), Refusal> {
        let has = |field: &str| !body[field].is_null();
        require(body["messages"].is_array(), "messages is required")?;
        let is_served = self.adapters.iter().chain([&self.name]).any(|name| body["model"] == *name);
        if !is_served && self.dialect == Vllm {
            return Err((404, "no such model".into()));
        }
        require(body["max_tokens"] != 0, "max_tokens must be at least 1")?;
        require(body["stream"] == true || !has("stream_options"), "stream_options needs stream")?;
        if let Trtllm | Edgellm = self.dialect {
            let own = if self.dialect == Trtllm { TRTLLM_FIELDS } else { EDGELLM_FIELDS };
            for field in body.as_object().unwrap().keys() {
                let mut known = OPENAI_FIELDS.split(' ').chain(own.split(' '));
                require(known.any(|known| known == field), &format!("extra field {field}"))?;
            }
            require(has("model"), "model is required")?;
            require(!(has("max_tokens") && has("max_completion_tokens")), "two limits")?;
            require(body["logprobs"] == true || !has("top_logprobs"), "logprobs must be true")?;
        }
        match self.dialect {
            Vllm | Llamacpp if has("continue_final_message") => {
                require(body["add_generation_prompt"] == false, "add_generation_prompt is on")
            }
            Llamacpp => {
                let all = body["logprobs"] == true && has("tools") && body["stream"] == true;
                require(!all, "logprobs is not supported with tools + stream")
            }
            Sglang => {
                let wants_ids = has("return_token_ids") || has("return_prompt_token_ids");
                require(!(wants_ids && body["stream"] == true), "no ids in a chat stream")?;
                require(body["top_k"] != 0, "top_k must be -1 or at least 1")
            }
            Trtllm => check_for_trtllm(body),
            Edgellm => {
                let mut kwargs = body["chat_template_kwargs"].as_object().into_iter().flatten();
                let is_known = |key: &str| ["enable_thinking", "reasoning_effort"].contains(&key);
                require(kwargs.all(|(key, _)| is_known(key)), "unknown template variable")?;
                require(!has("n") || body["n"] == 1, "n must be 1")
            }
            Vllm => Ok(()),
        }
    }

    fn render(&self, body: &Value) -> String {
        let mut messages = body["messages"].as_array().unwrap().clone();
        let ends_with_assistant = messages.last().is_some_and(|last| last["role"] == "assistant");
        let asked = &body["continue_final_message"];
        let continues = match self.dialect {
            _ if self.ignores_prefill => false,
            Vllm | Sglang => *asked == true,
            Trtllm => body["chat_template_kwargs"]["continue_final_message"] == true,
            Llamacpp => *asked != false,
            Edgellm => false,
        };
        let prefill = messages.pop_if(|_| ends_with_assistant && continues);

        let mut text = String::new();
        if let Some(tools) = body["tools"].as_array() {
            let tools: Value = tools.iter().map(|tool| self.dump(tool)).collect();
            text += &format!("<|im_start|>tools\n{tools}<|im_end|>\n");
        }
        for (at, message) in messages.iter().enumerate() {
            let (role, mut said) = (message["role"].as_str().unwrap(), self.flatten(message));
            let is_last_answer = role == "assistant" && at + 1 == messages.len();
            if self.closes_thoughts && is_last_answer && message["reasoning"].is_null() {
                said.insert_str(0, NO_THOUGHT);
            }
            text += &format!("<|im_start|>{role}\n{said}<|im_end|>\n{}", self.after_message);
        }
        if prefill.is_some() || self.ignores_prefill || body["add_generation_prompt"] != false {
            text += ASSISTANT;
        }
        text + &prefill.map_or_else(String::new, |message| match self.dialect {
            Llamacpp if *asked == "reasoning_content" => {
                format!("<think>\n{}", message["reasoning_content"].as_str().unwrap().trim_start())
            }
            Llamacpp => self.flatten(&message),
            _ if self.closes_thoughts && message["reasoning"].is_null() => {
                format!("{NO_THOUGHT}{}", self.flatten(&message))
            }
            _ if self.closes_thoughts => self.flatten(&message),
            Sglang => message["content"].as_str().unwrap().to_owned(),
            // As the templates of Llama 3.1 and Gemma 3 do.
            _ => self.flatten(&message).trim_end().to_owned(),
        })
    }

    fn flatten(&self, message: &Value) -> String {
        let reasoning = (self.reads_reasoning_as.iter().find_map(|name| message[name].as_str()))
            .map_or_else(String::new, |text| format!("<think>\n{}\n</think>\n\n", text.trim()));
        let Some(parts) = message["content"].as_array() else {
            return reasoning + message["content"].as_str().unwrap_or_default();
        };
        let texts: Vec<&str> = parts.iter().filter_map(|part| part["text"].as_str()).collect();
        reasoning
            + &match self.dialect {
                Vllm if message["role"] == "tool" => texts.join("\n"),
                Trtllm => IMAGE.repeat(parts.len() - texts.len()) + &texts.join("\n"),
                _ => {
                    let all = parts.iter().map(|part| part["text"].as_str().unwrap_or(IMAGE));
                    all.collect::<Vec<_>>().join(self.between_parts)
                }
            }
    }

    /// A tool after its way through the server's own types.
    fn dump(&self, tool: &Value) -> Value {
        let given = &tool["function"];
        let mut function = json!({"name": given["name"], "description": given["description"], "parameters": given["parameters"]});
        match self.dialect {
            Trtllm => function["strict"] = given["strict"].clone(),
            Llamacpp if given["description"].is_null() => function["description"] = json!(""),
            Sglang => {
                function = given.clone();
                for key in ["description", "parameters", "strict"] {
                    function[key] = given[key].clone();
                }
            }
            _ => {}
        }
        json!({"type": "function", "function": function})
    }

    fn expand(&self, ids: &[u32], images: &[usize]) -> Result<Vec<u32>, Refusal> {
        if images.is_empty() {
            return Ok(ids.to_vec());
        }
        let pads = ["<|image_pad|>", "<img>"].map(|pad| self.model.encode(pad));
        let is_pad = |id: &u32| pads.iter().any(|pad| pad[..] == [*id]);
        require(ids.iter().filter(|id| is_pad(id)).count() == images.len(), "placeholders")?;
        let mut sizes = images.iter();
        let copies =
            ids.iter().map(|id| vec![*id; if is_pad(id) { *sizes.next().unwrap() } else { 1 }]);
        Ok(copies.flatten().collect())
    }

    pub(super) fn read_back(&self, path: &str, body: &Value) -> Result<Value, Refusal> {
        let ids = match (self.dialect, path) {
            (Llamacpp, "/apply-template") => return Ok(json!({"prompt": self.render(body)})),
            (Llamacpp, "/tokenize") => self.model.encode(body["content"].as_str().unwrap()),
            (Trtllm, "/_internal/tokenize") => self.model.encode(body["prompt"].as_str().unwrap()),
            (Vllm | Sglang, "/tokenize") => match body["prompt"].as_str() {
                Some(text) => self.model.encode(text),
                None if self.dialect == Sglang => self.model.encode(&self.render(body)),
                None => self.expand(&self.model.encode(&self.render(body)), &images(body)?)?,
            },
            _ => return Err((404, "Not Found".into())),
        };
        Ok(json!({"count": ids.len(), "tokens": ids}))
    }
}

fn check_for_trtllm(body: &Value) -> Result<(), Refusal> {
    let keys_of = |object: &Value| {
        Vec::from_iter(object.as_object().into_iter().flatten().map(|it| it.0.clone()))
    };
    let are_among = |object, known: &str| {
        keys_of(object).iter().all(|key| known.split(' ').any(|it| it == key))
    };
    for field in ["top_k", "min_p", "repetition_penalty", "n", "tool_choice"] {
        require(body.get(field) != Some(&Value::Null), &format!("{field} is null"))?;
    }
    for tool in body["tools"].as_array().into_iter().flatten() {
        require(
            are_among(&tool["function"], "name description parameters strict"),
            "extra key in a tool",
        )?;
    }
    let is_chosen = body["tool_choice"].is_object() || body["tool_choice"] == "required";
    require(
        !is_chosen || body["prompt_token_ids"].is_null(),
        "tool_choice excludes prompt_token_ids",
    )?;
    require(body["reasoning_effort"] != "minimal", "unknown reasoning_effort")?;
    require(
        are_among(&body["stream_options"], "include_usage continuous_usage_stats"),
        "extra stream option",
    )?;
    require(body["top_k"].as_i64().is_none_or(|k| k >= 0), "top_k is negative")
}

/// How many tokens each image takes.
fn images(body: &Value) -> Result<Vec<usize>, Refusal> {
    let messages = body["messages"].as_array().into_iter().flatten();
    let parts = messages.filter_map(|message| message["content"].as_array()).flatten();
    let sizes = parts.filter_map(|part| part["image_url"]["url"].as_str()).map(image_tokens);
    sizes.collect::<Option<_>>().ok_or((400, "cannot decode an image".into()))
}
