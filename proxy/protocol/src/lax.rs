//! Reads numbers and booleans as the servers do.
//!
//! Most servers validate requests with pydantic, which takes `2.0` and `"2"` for 2, and `1` and
//! `"true"` for true. Reading those any other way would guard another request than the one that runs.

use serde::Deserialize;
use serde_json::Value;

/// Room for a list of several hundred ids. A longer value is only read as it is written.
const MAX_BYTES: usize = 4096;

/// Request fields that hold integers, in any server's spelling.
const INTEGERS: &str = "n best_of max_tokens max_completion_tokens max_output_tokens min_tokens \
    seed top_k repeat_last_n top_logprobs prompt_logprobs truncate_prompt_tokens stop_token_ids";
/// Those that hold any number.
const REALS: &str =
    "temperature top_p min_p presence_penalty frequency_penalty repetition_penalty repeat_penalty";
/// Those that hold booleans.
const SWITCHES: &str = "stream store background echo ignore_eos use_beam_search include_reasoning \
    separate_reasoning add_generation_prompt continue_final_message add_special_tokens \
    skip_special_tokens apply_chat_template include_stop_str_in_output parallel_tool_calls \
    return_token_ids return_prompt_token_ids return_tokens_as_token_ids";
/// A boolean in chat, and a number in completions.
const EITHER: &str = "logprobs";

/// `json` as it is written, or else the number or boolean that it stands for.
pub fn read<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Option<T> {
    serde_json::from_slice(json).ok().or_else(|| convert(&parse(json)?))
}

/// The number or boolean that `value` stands for.
pub fn convert<'a, T: Deserialize<'a>>(value: &Value) -> Option<T> {
    // llama-server cuts the fraction off where it needs an integer. The others refuse it.
    let readings = [number(value, |exact| exact), number(value, f64::trunc), boolean(value)];
    readings.into_iter().flatten().find_map(|reading| T::deserialize(reading).ok())
}

/// The boolean that a word stands for.
pub fn boolean_word(word: &str) -> Option<bool> {
    let is_in = |words: &str| words.split(' ').any(|listed| listed.eq_ignore_ascii_case(word));
    let is_true = is_in("true 1 t yes y on");
    (is_true || is_in("false 0 f no n off")).then_some(is_true)
}

/// Whether a field has another spelling of 0 or false. In a field of text, `"no"` is only a word.
pub(crate) fn is_off(name: &str, json: &[u8]) -> bool {
    matches!(json.first(), Some(b'"' | b'0' | b'-'))
        && [SWITCHES, INTEGERS, REALS, EITHER].iter().any(|fields| is_listed(fields, name))
        && (read(json) == Some(false) || read(json) == Some(0.0))
}

/// The spelling of a field that every server reads alike, if it has another.
pub(crate) fn respelt(name: &str, json: &[u8]) -> Option<Value> {
    let value = || parse(json);
    let plain = if is_listed(SWITCHES, name) {
        boolean(&value()?)
    } else if is_listed(INTEGERS, name) || (is_listed(REALS, name) && json.starts_with(b"\"")) {
        number(&value()?, |exact| exact)
    } else {
        None
    };
    plain.filter(|plain| plain.to_string().as_bytes() != json)
}

fn is_listed(fields: &str, name: &str) -> bool {
    fields.split(' ').any(|field| field == name)
}

fn parse(json: &[u8]) -> Option<Value> {
    (json.len() <= MAX_BYTES).then(|| serde_json::from_slice(json).ok())?
}

/// An integer wherever it is whole.
fn number(value: &Value, round: fn(f64) -> f64) -> Option<Value> {
    let real = match value {
        Value::Array(items) => return items.iter().map(|item| number(item, round)).collect(),
        Value::Bool(is_on) => return Some(u8::from(*is_on).into()),
        Value::Number(number) if !number.is_f64() => return Some(value.clone()),
        Value::Number(number) => number.as_f64()?,
        Value::String(text) => {
            let digits = text.trim().replace('_', "");
            // A seed has more digits than a float holds.
            if let Ok(integer) = digits.parse::<i64>() {
                return Some(integer.into());
            }
            digits.parse().ok().filter(|real: &f64| real.is_finite())?
        }
        Value::Null | Value::Object(_) => return None,
    };
    let real = round(real);
    Some(if real as i64 as f64 == real { (real as i64).into() } else { real.into() })
}

fn boolean(value: &Value) -> Option<Value> {
    let is_on = match value {
        Value::Bool(is_on) => *is_on,
        Value::String(word) => boolean_word(word)?,
        _ => value.as_f64().filter(|number| [0.0, 1.0].contains(number))? == 1.0,
    };
    Some(is_on.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_value() {
        for two in ["2", "2.0", "2e0", "20e-1", r#""2""#, r#"" +2.0 ""#, "2.9"] {
            assert_eq!(read(two.as_bytes()), Some(2u64), "{two}");
        }
        for no_count in ["-1", r#""two""#, r#""inf""#, "1e400", "[2]", "{}"] {
            assert_eq!(read::<u64>(no_count.as_bytes()), None, "{no_count}");
        }
        for (json, is_on) in [("1", true), (r#""True""#, true), ("0.0", false), (r#""no""#, false)]
        {
            assert_eq!(read(json.as_bytes()), Some(is_on), "{json}");
            assert_eq!(is_off("stream", json.as_bytes()), !is_on, "{json}");
        }
        assert_eq!(read::<bool>(b"2"), None);
        assert_eq!(read::<String>(b"2"), None);
        assert_eq!(read(br#""0.7""#), Some(0.7));
        assert_eq!(read(br#""9007199254740993""#), Some(9_007_199_254_740_993i64));
        assert_eq!(read(br#"[1.0, "2"]"#), Some(vec![1u32, 2]));
        assert!(!is_off("cache_salt", br#""no""#));
    }
}
