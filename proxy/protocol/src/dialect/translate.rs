//! Rewrites a request that was meant for one server, so that another gives it the same meaning.

use plumbline_config::Dialect::{self, Edgellm, Llamacpp, Plumbline, Sglang, Trtllm, Vllm};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::json::RequestJson;

/// Fields whose loss would change the answer or weaken isolation, with the servers that honour them.
const BINDING: &[(&str, &[Dialect])] = &[
    ("cache_salt", &[Vllm, Trtllm, Sglang]),
    ("lora_request", &[Trtllm]),
    ("lora_path", &[Sglang]),
    ("lora", &[Llamacpp]),
    ("structured_outputs", &[Vllm]),
    ("guided_json", &[Vllm]),
    ("guided_regex", &[Vllm]),
    ("guided_choice", &[Vllm]),
    ("guided_grammar", &[Vllm]),
    ("structural_tag", &[Vllm]),
    ("regex", &[Sglang]),
    ("ebnf", &[Sglang]),
    ("extra_key", &[Sglang]),
    ("stop_regex", &[Sglang]),
    ("no_stop_trim", &[Sglang]),
    ("custom_logit_processor", &[Sglang]),
    ("grammar", &[Llamacpp]),
    ("json_schema", &[Llamacpp]),
    ("allowed_token_ids", &[Vllm]),
    ("bad_words", &[Vllm]),
    ("stop_token_ids", &[Vllm, Trtllm, Sglang, Plumbline]),
    ("min_tokens", &[Vllm, Trtllm, Sglang]),
    ("ignore_eos", &[Vllm, Trtllm, Sglang, Llamacpp]),
    ("use_beam_search", &[Vllm, Trtllm]),
    ("prompt_token_ids", &[Trtllm, Plumbline]),
    ("input_ids", &[Sglang]),
    ("kv_transfer_params", &[Vllm]),
    ("disaggregated_params", &[Trtllm]),
    ("chat_template", &[Vllm]),
    ("documents", &[Vllm, Trtllm]),
    ("echo", &[Vllm, Trtllm]),
    ("suffix", &[Vllm]),
    ("truncate_prompt_tokens", &[Vllm, Trtllm]),
    ("mm_processor_kwargs", &[Vllm, Trtllm]),
    ("continue_final_message", &[Vllm, Sglang, Llamacpp, Plumbline]),
    ("include_stop_str_in_output", &[Vllm, Trtllm]),
    ("return_token_ids", &[Vllm, Plumbline]),
    ("prompt_logprobs", &[Vllm]),
];

/// The same for switches that are on unless a request turns them off.
const BINDING_WHEN_OFF: &[(&str, &[Dialect])] = &[
    ("include_reasoning", &[Vllm]),
    ("separate_reasoning", &[Sglang]),
    ("skip_special_tokens", &[Vllm, Trtllm, Sglang]),
    ("apply_chat_template", &[Edgellm]),
];

/// Fields that some server refuses in a stream, or answers only in a whole response.
const WHOLE_ONLY: [&str; 8] = [
    "echo",
    "prompt_logprobs",
    "use_beam_search",
    "best_of",
    "kv_transfer_params",
    "modalities",
    "return_token_ids",
    "return_prompt_token_ids",
];

/// Where a request can name itself. A server may refuse a name that is still in use.
pub const REQUEST_ID_FIELDS: [&str; 2] = ["request_id", "rid"];

/// What both servers that refuse unknown fields accept.
const COMMON: &str = "model messages prompt frequency_penalty presence_penalty logit_bias logprobs \
    top_logprobs max_tokens n seed stop stream stream_options temperature top_p top_k tools \
    tool_choice response_format chat_template_kwargs add_generation_prompt";
const TRTLLM_ONLY: &str = "user reasoning_effort thinking_token_budget prompt_ignore_length \
    best_of top_p_min min_p repetition_penalty length_penalty early_stopping \
    spaces_between_special_tokens \
    add_special_tokens media_io_kwargs";
const EDGELLM_ONLY: &str = "parallel_tool_calls modalities audio enable_thinking";

/// Whether a stream would have everything that the whole response has, on any server.
pub fn can_stream(request: &RequestJson) -> bool {
    let is_set = |field: &&str| {
        // Here 0 asks for the logprobs of the prompt's own tokens.
        request.uses(field) || (*field == "prompt_logprobs" && request.get::<u64>(field).is_some())
    };
    // llama-server refuses these two together in a stream.
    !(WHOLE_ONLY.iter().any(is_set) || (request.uses("logprobs") && request.uses("tools")))
}

/// Translates `request` for `target`, or names the field that keeps it from moving there.
pub fn translate(request: &mut RequestJson, target: Dialect) -> Result<(), &'static str> {
    let honoured = |field: &str| {
        BINDING
            .iter()
            .chain(BINDING_WHEN_OFF)
            .any(|(binding, servers)| *binding == field && servers.contains(&target))
    };
    let used = BINDING.iter().filter(|(field, _)| request.uses(field));
    let turned_off = BINDING_WHEN_OFF.iter().filter(|(field, _)| request.get(field) == Some(false));
    if let Some((field, _)) = used.chain(turned_off).find(|(field, _)| !honoured(field)) {
        return Err(field);
    }
    if target == Edgellm && request.get::<u64>("n").is_some_and(|choices| choices > 1) {
        return Err("n");
    }
    let is_completion = request.raw("messages").is_none() && request.raw("prompt").is_some();
    if is_completion && matches!(target, Edgellm | Plumbline) {
        return Err("prompt");
    }
    if is_completion && target == Trtllm && request.uses("cache_salt") {
        return Err("cache_salt");
    }
    // llama-server gives a completion's logprobs in chat's shape.
    if is_completion && target == Llamacpp && request.raw("logprobs").is_some() {
        return Err("logprobs");
    }

    // llama-server takes its default in place of a number in quotes.
    request.respell();
    if let Some(tokens) = request.max_tokens().filter(|_| request.uses("max_completion_tokens")) {
        request.set_max_tokens(tokens);
    }
    if target == Llamacpp {
        request.rename("repetition_penalty", "repeat_penalty");
    } else {
        request.rename("repeat_penalty", "repetition_penalty");
    }
    if request.get::<i64>("top_k").is_some_and(|top_k| top_k <= 0) {
        // "No limit" is -1 to one server and 0 to the next; TensorRT-Edge-LLM has no word for it.
        match target {
            Sglang => request.set("top_k", -1),
            Edgellm => request.remove("top_k"),
            _ => request.set("top_k", 0),
        }
    }
    if !request.uses("logprobs") {
        request.remove("top_logprobs");
    }
    let accepted = match target {
        Trtllm => TRTLLM_ONLY,
        Edgellm => EDGELLM_ONLY,
        _ => return Ok(()),
    };
    request.retain(|field| {
        honoured(field) || COMMON.split(' ').chain(accepted.split(' ')).any(|known| known == field)
    });
    if is_completion {
        request.remove("cache_salt");
    }
    drop_unknown_values(request);
    Ok(())
}

/// What a server that refuses unknown fields refuses within known ones.
fn drop_unknown_values(request: &mut RequestJson) {
    let given = request.clone();
    request.retain(|field| given.raw(field).is_some());
    if let Some(mut options) = request.get::<Map<String, Value>>("stream_options") {
        options.retain(|key, _| key == "include_usage" || key == "continuous_usage_stats");
        request.set("stream_options", options);
    }
    match request.get::<String>("reasoning_effort").as_deref() {
        Some("minimal") => request.set("reasoning_effort", "low"),
        Some("xhigh" | "max") => request.set("reasoning_effort", "high"),
        _ => {}
    }
}

/// A prefill server frees its blocks once they are read, so a second server has to prefill by itself.
pub fn drop_remote_blocks(request: &mut RequestJson) {
    const FIELD: &str = "kv_transfer_params";
    let Some(given) = request.raw(FIELD).cloned().and_then(RequestJson::parse) else { return };
    if given.uses("remote_block_ids") || given.uses("do_remote_prefill") {
        request.remove(FIELD);
        if let Some(ids) = given.get::<&RawValue>("prompt_token_ids") {
            request.set_within(FIELD, "prompt_token_ids", ids);
        }
    }
}
