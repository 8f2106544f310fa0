//! What differs between inference servers, as tables. They say how to ask a server for something,
//! and what to expect of one that can't be probed.

mod messages;
mod sampling;
mod translate;

use plumbline_config::Dialect;

pub use messages::{adapt, hoist_system, name_reasoning_twice};
pub use sampling::{SamplerSupport, Support, is_modelled, sampler};
pub use translate::{REQUEST_ID_FIELDS, can_stream, drop_remote_blocks, translate};

use crate::json::RequestJson;
use crate::request::RequestInfo;

/// Enough to change the next few tokens. `bench/steering.py` compares it with other ways.
const NUDGE_PENALTY: f64 = 1.3;

/// Where a server wants the reasoning of a message that it is to continue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReasoningPrefill {
    /// In `reasoning_content`, finished or not.
    OwnField,
    /// In `<think>` tags within the content, which it appends to the prompt as it is.
    Tags,
    /// The message goes through the template: in its own field once finished, in tags until then.
    ByTemplate,
}

/// What a server makes of a last assistant message that it isn't told to continue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LastAssistant {
    /// As transformers does.
    FinishedTurn,
    Prefill,
    UserTurn,
}

/// One server's ways.
pub trait DialectTable: Copy {
    fn name(self) -> &'static str;

    /// Has the server use these ids as the prompt. False if its chat route takes none.
    fn force_ids(self, request: &mut RequestJson, ids: &[u32]) -> bool;

    /// Whether it can attach images to forced ids. The others drop one or the other, silently.
    fn may_take_ids_with_images(self) -> bool;

    fn takes_stop_ids(self) -> bool;

    /// Whether it is taken to continue an open message, until a probe shows.
    fn takes_prefill(self) -> bool;

    /// Starts its reasoning parser inside a thought or outside one, where forced ids don't.
    fn start_parser(self, request: &mut RequestJson, in_reasoning: bool);

    /// Asks for the size of the prompt in a stream's first chunk.
    fn ask_early_usage(self, request: &mut RequestJson);

    /// Whether the start of a stop string stays out of a stream.
    fn holds_back_stop_strings(self) -> bool;

    /// Whether `/health` waits for the scheduler, which a long prefill keeps busy.
    fn has_slow_health(self) -> bool;

    /// Whether it answers 400 for its own failures.
    fn refuses_when_dead(self) -> bool;

    /// Whether the `developer` role reaches a template that doesn't know it.
    fn passes_developer_role(self) -> bool;

    /// The fields that its `/v1/responses` accepts and ignores.
    fn ignores_on_responses(self) -> &'static [&'static str];

    /// Its name for the repetition penalty, if it has one.
    fn repetition_penalty(self) -> Option<&'static str>;

    fn last_assistant(self) -> LastAssistant;

    /// Has the server continue the last message, which ends in its reasoning or in its content.
    fn mark_prefill(self, request: &mut RequestJson, in_reasoning: bool);

    fn reasoning_prefill(self) -> ReasoningPrefill;

    /// Whether its reasoning parser starts in the state that a prefill left off in.
    fn parser_sees_prefill(self) -> bool;

    /// Whether it starts in the state that forced ids left off in.
    fn parser_sees_ids(self) -> bool;

    /// Whether a model name that it didn't list could pick an adapter that was loaded since.
    fn may_name_adapter(self, name: &str) -> bool;

    /// Whether it refuses a model name that it doesn't serve. The others answer with what they have.
    fn checks_names(self) -> bool;

    /// Whether a grammar waits for prefilled reasoning to end.
    fn grammar_waits_for_reasoning(self) -> bool;

    /// Whether it joins some of this request's text parts in its own way, before the template sees them.
    fn joins_parts(self, info: &RequestInfo) -> bool;

    /// Whether it moves a message's images in front of the text.
    fn moves_images(self) -> bool;

    /// Whether it gives every tool a `strict` key.
    fn adds_strict_key(self) -> bool;

    /// Whether `tool_choice` changes which tools the template sees.
    fn hides_tools(self) -> bool;

    /// Whether any `stream_options` at all gets a usage chunk.
    fn reports_usage_unasked(self) -> bool;

    /// The limit of a completion that sets none.
    fn default_completion_tokens(self) -> Option<u64>;

    /// Whether logprobs can be asked for without the operator's word.
    fn logprobs_are_safe(self) -> bool;

    /// Whether a seed can be sent to it unasked.
    fn seeds_are_safe(self) -> bool;

    /// Asks for the `top` likeliest tokens, by id where the server can.
    fn ask_logprobs(self, request: &mut RequestJson, top: usize);

    /// Asks for each token's likeliest rivals, and changes nothing of how tokens are chosen.
    fn ask_listed_tokens(self, request: &mut RequestJson, top: usize);

    /// Whether [`Self::ask_ids`] has any effect.
    fn names_tokens(self) -> bool;

    /// Asks for the ids of the prompt and the answer, where the server gives them.
    fn ask_ids(self, request: &mut RequestJson);

    /// Whether it can be sent an `x-request-id` that the client didn't. Others make the answer's id of it.
    fn takes_request_id(self) -> bool;

    /// Penalises repetition. False if the server has no such setting.
    fn nudge(self, request: &mut RequestJson) -> bool;
}

impl DialectTable for Dialect {
    fn name(self) -> &'static str {
        match self {
            Self::Vllm => "vllm",
            Self::Trtllm => "trtllm",
            Self::Sglang => "sglang",
            Self::Llamacpp => "llamacpp",
            Self::Edgellm => "edgellm",
            Self::Plumbline => "plumbline",
            Self::Openai => "openai",
        }
    }

    fn force_ids(self, request: &mut RequestJson, ids: &[u32]) -> bool {
        match self {
            Self::Vllm => request.set_within("kv_transfer_params", "prompt_token_ids", ids),
            Self::Trtllm | Self::Plumbline => request.set("prompt_token_ids", ids),
            Self::Sglang => request.set("input_ids", ids),
            Self::Llamacpp | Self::Edgellm | Self::Openai => return false,
        }
        true
    }

    fn may_take_ids_with_images(self) -> bool {
        self == Self::Trtllm
    }

    fn takes_stop_ids(self) -> bool {
        matches!(self, Self::Vllm | Self::Trtllm | Self::Sglang | Self::Plumbline)
    }

    fn takes_prefill(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang | Self::Llamacpp | Self::Plumbline)
    }

    fn start_parser(self, request: &mut RequestJson, in_reasoning: bool) {
        if self == Self::Trtllm {
            request.set_within("chat_template_kwargs", "enable_thinking", in_reasoning);
        }
    }

    fn ask_early_usage(self, request: &mut RequestJson) {
        if matches!(self, Self::Vllm | Self::Trtllm | Self::Sglang) {
            request.set_within("stream_options", "continuous_usage_stats", true);
        }
    }

    fn holds_back_stop_strings(self) -> bool {
        self != Self::Trtllm
    }

    fn has_slow_health(self) -> bool {
        self == Self::Sglang
    }

    fn refuses_when_dead(self) -> bool {
        self == Self::Trtllm
    }

    fn passes_developer_role(self) -> bool {
        matches!(self, Self::Trtllm | Self::Sglang | Self::Edgellm)
    }

    fn ignores_on_responses(self) -> &'static [&'static str] {
        const TRTLLM: [&str; 7] = [
            "seed",
            "stop",
            "top_k",
            "min_p",
            "presence_penalty",
            "frequency_penalty",
            "repetition_penalty",
        ];
        if self == Self::Trtllm { &TRTLLM } else { &[] }
    }

    fn repetition_penalty(self) -> Option<&'static str> {
        match self {
            Self::Edgellm | Self::Openai => None,
            Self::Llamacpp => Some("repeat_penalty"),
            _ => Some("repetition_penalty"),
        }
    }

    fn last_assistant(self) -> LastAssistant {
        match self {
            Self::Llamacpp => LastAssistant::Prefill,
            Self::Sglang => LastAssistant::UserTurn,
            _ => LastAssistant::FinishedTurn,
        }
    }

    fn mark_prefill(self, request: &mut RequestJson, in_reasoning: bool) {
        const FIELD: &str = "continue_final_message";
        request.set("add_generation_prompt", false);
        match self {
            Self::Trtllm => request.set_within("chat_template_kwargs", FIELD, true),
            Self::Llamacpp if in_reasoning => request.set(FIELD, "reasoning_content"),
            _ => request.set(FIELD, true),
        }
    }

    fn reasoning_prefill(self) -> ReasoningPrefill {
        match self {
            Self::Llamacpp => ReasoningPrefill::OwnField,
            Self::Sglang => ReasoningPrefill::Tags,
            _ => ReasoningPrefill::ByTemplate,
        }
    }

    fn parser_sees_prefill(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang | Self::Llamacpp)
    }

    fn parser_sees_ids(self) -> bool {
        self == Self::Vllm
    }

    fn may_name_adapter(self, name: &str) -> bool {
        match self {
            Self::Vllm => !name.is_empty(),
            Self::Sglang => name.contains(':'),
            _ => false,
        }
    }

    fn checks_names(self) -> bool {
        self == Self::Vllm
    }

    fn grammar_waits_for_reasoning(self) -> bool {
        self == Self::Vllm
    }

    fn joins_parts(self, info: &RequestInfo) -> bool {
        match self {
            Self::Trtllm | Self::Sglang => info.split_text,
            Self::Vllm => info.split_tool_text,
            _ => false,
        }
    }

    fn moves_images(self) -> bool {
        self == Self::Trtllm
    }

    fn adds_strict_key(self) -> bool {
        matches!(self, Self::Trtllm | Self::Sglang)
    }

    fn hides_tools(self) -> bool {
        self == Self::Sglang
    }

    fn reports_usage_unasked(self) -> bool {
        self == Self::Trtllm
    }

    fn default_completion_tokens(self) -> Option<u64> {
        matches!(self, Self::Vllm | Self::Sglang | Self::Openai).then_some(16)
    }

    fn logprobs_are_safe(self) -> bool {
        // With speculative decoding, such a request has crashed trtllm-serve's workers.
        self != Self::Trtllm
    }

    fn seeds_are_safe(self) -> bool {
        // A seeded draw has a kernel of its own there, and a build that lacks it exits.
        self != Self::Sglang
    }

    fn ask_logprobs(self, request: &mut RequestJson, top: usize) {
        self.ask_listed_tokens(request, top);
        // SGLang's logprobs come after temperature and penalties, so those must change nothing.
        request.set("temperature", 0);
        request.retain(|name| !name.ends_with("_penalty"));
        self.ask_ids(request);
        match self {
            Self::Vllm => {
                request.remove("include_reasoning");
                // With `--logprobs-mode processed_logprobs`, its default penalty would show.
                request.set("repetition_penalty", 1);
            }
            Self::Sglang => request.set("repetition_penalty", 1),
            _ => {}
        }
    }

    fn ask_listed_tokens(self, request: &mut RequestJson, top: usize) {
        request.set("logprobs", true);
        request.set("top_logprobs", top);
        if self == Self::Vllm {
            request.set("return_tokens_as_token_ids", true);
        }
    }

    fn names_tokens(self) -> bool {
        matches!(self, Self::Vllm | Self::Plumbline)
    }

    fn ask_ids(self, request: &mut RequestJson) {
        if self.names_tokens() {
            request.set("return_token_ids", true);
        }
    }

    fn takes_request_id(self) -> bool {
        !matches!(self, Self::Vllm | Self::Sglang)
    }

    fn nudge(self, request: &mut RequestJson) -> bool {
        let mut raise = |field: &str, least: f64| {
            let asked = request.get::<f64>(field).unwrap_or(0.0);
            request.set(field, (asked + 0.1).clamp(least, 2.0));
        };
        match self {
            Self::Edgellm => return false,
            Self::Openai => raise("frequency_penalty", 0.5),
            Self::Llamacpp => {
                raise("repeat_penalty", NUDGE_PENALTY);
                // Its default window of 64 tokens is shorter than many a loop's period.
                request.set("repeat_last_n", 1024);
            }
            _ => raise("repetition_penalty", NUDGE_PENALTY),
        }
        true
    }
}
