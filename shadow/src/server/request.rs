//! A chat request's settings, checked. The canonicalizer reads its messages.

use std::ops::RangeInclusive;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::generate::{GenerationParams, Sampling};
use crate::scoring::{Limits, at_most};
use crate::{Error, Result};

/// vLLM's limit.
const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// Fields that would change the answer and aren't implemented, unless left empty, 0 or false.
const UNSUPPORTED: &[&str] = &[
    "allowed_token_ids",
    "audio",
    "bad_words",
    "chat_template",
    "echo",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "logit_bias",
    "logits_processors",
    "min_tokens",
    "structured_outputs",
    "truncate_prompt_tokens",
    "use_beam_search",
];

pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| Error::Request(format!("bad JSON body: {error}")))
}

/// A JSON object in which `null` is the same as absent.
#[derive(Default, Deserialize)]
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        Deserialize::deserialize(self.value(name))
            .map_err(|e| Error::Request(format!("{name}: {e}")))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    fn value(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }

    pub fn refuse_unsupported(&self) -> Result<()> {
        let unset = [json!(false), json!(0), json!(""), json!([]), json!({})];
        let limited = [
            ("n", vec![json!(1)]),
            ("best_of", vec![json!(1)]),
            ("tool_choice", vec![json!("none"), json!("auto")]),
            ("function_call", vec![json!("none"), json!("auto")]),
            ("response_format", vec![json!({"type": "text"})]),
            ("modalities", vec![json!(["text"])]),
            ("prompt_logprobs", vec![]),
        ];
        let all = limited.iter().map(|(name, fine)| (name, &fine[..]));
        for (name, fine) in all.chain(UNSUPPORTED.iter().map(|name| (name, &unset[..]))) {
            let value = self.value(name);
            if !value.is_null() && !fine.contains(value) {
                return Err(Error::Request(format!(
                    "the reference does not support this `{name}`"
                )));
            }
        }
        let messages = self.value("messages").as_array().into_iter().flatten();
        let parts = messages.filter_map(|message| message["content"].as_array()).flatten();
        let mut kinds = parts.filter_map(|part| part["type"].as_str());
        match kinds
            .find(|kind| ["image", "video", "audio", "file"].iter().any(|m| kind.contains(m)))
        {
            Some(kind) => Err(Error::Request(format!(
                "the reference generates from text only, not from `{kind}`"
            ))),
            None => Ok(()),
        }
    }

    /// `defaults` is the model's `generation_config.json`, which vLLM follows too.
    pub fn params(
        &self,
        prompt: Vec<u32>,
        eos_ids: &[u32],
        defaults: &Self,
        limits: Limits,
    ) -> Result<GenerationParams> {
        let max_tokens = self.get("max_completion_tokens")?.or(self.get("max_tokens")?);
        if max_tokens == Some(0) {
            return Err(Error::Request("max_tokens must be at least 1".into()));
        }
        limits.check_prompt(&prompt, max_tokens.unwrap_or(1))?;

        let top_logprobs = self.get("top_logprobs")?.unwrap_or(0);
        at_most("top_logprobs", top_logprobs, MAX_TOP_LOGPROBS)?;
        let logprobs = self.flag("logprobs")?;
        if top_logprobs > 0 && !logprobs {
            return Err(Error::Request("top_logprobs needs `logprobs` to be true".into()));
        }

        let stop_token_ids: Vec<u32> = self.get("stop_token_ids")?.unwrap_or_default();
        at_most("the number of stop_token_ids", stop_token_ids.len(), limits.vocab)?;
        Ok(GenerationParams {
            max_tokens: max_tokens.unwrap_or(limits.context - prompt.len()),
            prompt,
            sampling: self.sampling(defaults)?,
            top_logprobs: logprobs.then_some(top_logprobs),
            eos_ids: if self.flag("ignore_eos")? { Vec::new() } else { eos_ids.to_vec() },
            stop_token_ids,
            stop: self.stop()?,
            include_stop: self.flag("include_stop_str_in_output")?,
            skip_special_tokens: self.get("skip_special_tokens")?.unwrap_or(true),
        })
    }

    fn sampling(&self, defaults: &Self) -> Result<Sampling> {
        let number = |name, default: f32, range: RangeInclusive<f32>| {
            let value = self.get(name)?.or(defaults.get(name)?).unwrap_or(default);
            if range.contains(&value) {
                return Ok(value);
            }
            let (min, max) = range.into_inner();
            Err(Error::Request(format!("{name} is {value}, but must be from {min} to {max}")))
        };
        let top_k: i64 = self.get("top_k")?.or(defaults.get("top_k")?).unwrap_or(0);
        if top_k < -1 {
            return Err(Error::Request(format!("top_k is {top_k}, but must be at least -1")));
        }
        Ok(Sampling {
            temperature: number("temperature", 1.0, 0.0..=100.0)?,
            top_p: number("top_p", 1.0, 0.0..=1.0)?,
            top_k: usize::try_from(top_k).unwrap_or(0),
            min_p: number("min_p", 0.0, 0.0..=1.0)?,
            repetition_penalty: number("repetition_penalty", 1.0, 0.01..=100.0)?,
            presence_penalty: number("presence_penalty", 0.0, -2.0..=2.0)?,
            frequency_penalty: number("frequency_penalty", 0.0, -2.0..=2.0)?,
            seed: self.get::<i128>("seed")?.map_or_else(|| fastrand::u64(..), |seed| seed as u64),
        })
    }

    fn stop(&self) -> Result<Vec<String>> {
        let stops = match self.value("stop") {
            Value::String(stop) => vec![stop.clone()],
            _ => self.get("stop")?.unwrap_or_default(),
        };
        at_most("the number of stop strings", stops.len(), MAX_STOPS)?;
        for stop in &stops {
            at_most("a stop string's length", stop.len(), MAX_STOP_BYTES)?;
            if stop.is_empty() {
                return Err(Error::Request("stop cannot hold an empty string".into()));
            }
        }
        Ok(stops)
    }
}
