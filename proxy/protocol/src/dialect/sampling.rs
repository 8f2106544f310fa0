//! How each server samples: its defaults, and the order and scope of its steps.

use plumbline_config::{Dialect, Sampling};
use plumbline_verdict::{PenaltyScope, Sampler};

use crate::json::RequestJson;

/// Fields that leave the choice of tokens to the settings that [`sampler`] reads.
///
/// An allow-list, since servers keep gaining samplers, and one that we didn't model would look
/// like a fault.
const MODELLED: &str = "model messages prompt stream stream_options n seed stop stop_token_ids max_tokens \
    max_completion_tokens temperature top_p top_k min_p repetition_penalty repeat_penalty \
    repeat_last_n presence_penalty frequency_penalty logprobs top_logprobs tools tool_choice \
    parallel_tool_calls response_format user metadata store service_tier safety_identifier \
    prompt_cache_key cache_salt cache_prompt priority request_id chat_template_kwargs \
    add_generation_prompt continue_final_message reasoning_effort include_reasoning documents \
    return_token_ids return_tokens_as_token_ids include_stop_str_in_output repetition_detection \
    prompt_token_ids input_ids kv_transfer_params bot_task";

/// Above it nearly any token is likely, and special tokens drop out of the text unseen.
const HOTTEST: f64 = 2.0;

/// What a server does with a setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Support {
    #[default]
    Unknown,
    Honoured,
    Ignored,
    Refused,
}

/// What probes have shown of one server's sampler.
#[derive(Clone, Copy, Default)]
pub struct SamplerSupport {
    pub penalties: Support,
    pub min_p: Support,
    pub seed: Support,
    /// For the defaults in `generation_config.json`, of which the presence and frequency penalties
    /// are apart.
    pub shipped: Support,
    pub shipped_penalties: Support,
}

impl Support {
    pub fn is_lacking(self) -> bool {
        matches!(self, Self::Ignored | Self::Refused)
    }
}

pub fn is_modelled(field: &str) -> bool {
    MODELLED.split(' ').any(|known| known == field)
}

/// The sampler that `request` gets on this server, unless it steers in a way that we can't model.
///
/// `shipped` is the model's `generation_config.json`, and `declared` the operator's word on the
/// server's defaults.
pub fn sampler(
    (dialect, support): (Dialect, SamplerSupport),
    request: &RequestJson,
    shipped: &Sampling,
    declared: &Sampling,
) -> Option<Sampler> {
    let mut fields = request.names();
    if fields
        .any(|field| !is_modelled(field) && (request.uses(field) || field == "skip_special_tokens"))
    {
        return None;
    }

    let mut sampler = Sampler::default();
    match dialect {
        Dialect::Sglang => sampler.repetition_scope = PenaltyScope::Answer,
        Dialect::Trtllm => sampler.count_scope = PenaltyScope::All,
        Dialect::Llamacpp => {
            (sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p) =
                (0.8, 40, 0.95, 0.05);
            sampler.truncates_first = true;
            let last = request.get::<i64>("repeat_last_n").unwrap_or(64);
            let scope = usize::try_from(last).map_or(PenaltyScope::All, PenaltyScope::Last);
            (sampler.repetition_scope, sampler.count_scope) = (scope, scope);
        }
        Dialect::Edgellm => (sampler.temperature, sampler.top_k, sampler.top_p) = (0.7, 50, 0.9),
        Dialect::Vllm | Dialect::Plumbline | Dialect::Openai => {}
    }
    let mut shipped = *shipped;
    let penalties = (shipped.presence_penalty.take(), shipped.frequency_penalty.take());
    let takes_shipped = match support.shipped {
        Support::Unknown => matches!(dialect, Dialect::Vllm | Dialect::Sglang | Dialect::Plumbline),
        probed => probed == Support::Honoured,
    };
    if takes_shipped {
        apply(&mut sampler, &shipped);
    }
    let (presence, frequency) = (penalties.0.unwrap_or(0.0), penalties.1.unwrap_or(0.0));
    match support.shipped_penalties {
        Support::Honoured => {
            (sampler.presence_penalty, sampler.frequency_penalty) = (presence, frequency);
        }
        // Its releases differ. Unless someone sets them, that leaves no number.
        Support::Unknown if dialect == Dialect::Vllm && takes_shipped => {
            let unknown = |shipped: f64| if shipped == 0.0 { 0.0 } else { f64::NAN };
            (sampler.presence_penalty, sampler.frequency_penalty) =
                (unknown(presence), unknown(frequency));
        }
        _ => {}
    }
    apply(&mut sampler, declared);

    // Servers read "0.7" or true as numbers, each in its own way.
    let mut is_readable = true;
    let mut number = |field: &str| {
        let value = request.get_exact::<f64>(field);
        is_readable &= value.is_some() || request.raw(field).is_none();
        value
    };
    let mut asked = Sampling::default();
    asked.temperature = number("temperature");
    asked.top_p = number("top_p");
    asked.top_k = number("top_k").map(|top_k| top_k as i64);
    asked.presence_penalty = number("presence_penalty");
    asked.frequency_penalty = number("frequency_penalty");
    if dialect != Dialect::Edgellm {
        asked.min_p = number("min_p");
        let field =
            if dialect == Dialect::Llamacpp { "repeat_penalty" } else { "repetition_penalty" };
        asked.repetition_penalty = number(field);
    }
    apply(&mut sampler, &asked);
    // Releases of trtllm-serve differ in these.
    let is_in_doubt = |support| dialect == Dialect::Trtllm && support == Support::Unknown;
    let penalties =
        [sampler.repetition_penalty, sampler.presence_penalty, sampler.frequency_penalty];
    is_readable &= !is_in_doubt(support.penalties) || penalties == [1.0, 0.0, 0.0];
    is_readable &= !is_in_doubt(support.min_p) || sampler.min_p == 0.0;
    if support.penalties == Support::Ignored {
        (sampler.repetition_penalty, sampler.presence_penalty) = (1.0, 0.0);
        sampler.frequency_penalty = 0.0;
    }
    if support.min_p == Support::Ignored {
        sampler.min_p = 0.0;
    }
    sampler.is_seeded = request.raw("seed").is_some();
    let is_sane = sampler.temperature <= HOTTEST
        && sampler.top_p > 0.0
        && sampler.min_p <= 1.0
        && (0.5..=2.0).contains(&sampler.repetition_penalty)
        && sampler.presence_penalty.abs() <= 2.0
        && sampler.frequency_penalty.abs() <= 2.0;
    (is_readable && is_sane).then_some(sampler)
}

fn apply(sampler: &mut Sampler, set: &Sampling) {
    sampler.temperature = set.temperature.unwrap_or(sampler.temperature);
    sampler.top_k = set.top_k.map_or(sampler.top_k, |top_k| usize::try_from(top_k).unwrap_or(0));
    sampler.top_p = set.top_p.unwrap_or(sampler.top_p);
    sampler.min_p = set.min_p.unwrap_or(sampler.min_p);
    sampler.repetition_penalty = set.repetition_penalty.unwrap_or(sampler.repetition_penalty);
    sampler.presence_penalty = set.presence_penalty.unwrap_or(sampler.presence_penalty);
    sampler.frequency_penalty = set.frequency_penalty.unwrap_or(sampler.frequency_penalty);
}
