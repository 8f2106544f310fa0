//! Reads chat chunks. A whole response has the same shape.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, SeqAccess, Visitor};
use serde_json::Value;

use super::Chat;
use crate::chunks;
use crate::event::{CallDelta, Delta, Finish, Payload, Reader, ReasoningField, Silence};
use crate::extras::Extras;

impl Reader for Chat {
    fn event(&mut self, data: &[u8]) -> Payload {
        chunks::read(data, |slot, choice| (Delta::from_wire(slot, choice), true))
    }

    fn whole(&mut self, body: &[u8]) -> Payload {
        self.event(body)
    }
}

impl Delta {
    fn from_wire(slot: usize, choice: WireChoice) -> Self {
        let text = choice.delta.unwrap_or_default();
        let names_text =
            text.content.is_some() || text.reasoning.is_some() || text.reasoning_content.is_some();
        let said = |field: Option<String>| field.filter(|text| !text.is_empty());
        let (reasoning, reasoning_field) =
            match (said(text.reasoning), said(text.reasoning_content)) {
                (Some(text), Some(_)) => (text, ReasoningField::Both),
                (Some(text), None) => (text, ReasoningField::Reasoning),
                (None, text) => (text.unwrap_or_default(), ReasoningField::ReasoningContent),
            };
        let calls = text.tool_calls.into_iter().flatten().enumerate().map(|(position, call)| {
            let function = call.function.unwrap_or_default();
            let mut extras = call.extras;
            extras.nest("function", function.extras);
            CallDelta {
                index: call.index.unwrap_or(position),
                id: call.id.unwrap_or_default(),
                name: function.name.unwrap_or_default(),
                arguments: function.arguments.unwrap_or_default(),
                kind: call.kind.filter(|kind| !kind.is_empty() && kind != "function"),
                extras,
            }
        });
        let mut delta = Self {
            choice: choice.index,
            slot,
            has_role: text.role.is_some(),
            reasoning,
            reasoning_field,
            names_text,
            content: text.content.unwrap_or_default(),
            calls: calls.collect(),
            extras: text.extras,
            claims_calls: choice.finish_reason.as_deref() == Some("tool_calls"),
            finish: choice.finish_reason.as_deref().and_then(Finish::from_reason),
            stop_string: [choice.stop_reason, choice.matched_stop]
                .into_iter()
                .find_map(|stop| Some(stop?.as_str()?.to_owned())),
            ..Self::default()
        };

        let ids = choice.token_ids.unwrap_or_default();
        let logprobs = choice.logprobs.and_then(|logprobs| logprobs.content).unwrap_or_default();
        let listed = ids.len().max(logprobs.count) as u64;
        delta.silence = if delta.has_text() || (delta.has_role && listed == 0) {
            Silence::None
        } else if logprobs.has_nan {
            Silence::NanLogprob
        } else if names_text {
            Silence::EmptyText
        } else if listed > 0 {
            Silence::Withheld { id: ids.last().copied() }
        } else {
            Silence::None
        };
        let is_token =
            delta.has_text() || (delta.silence != Silence::None && delta.finish.is_none());
        delta.tokens = listed.max(is_token.into());
        delta.ids = ids;
        delta
    }
}

#[derive(Deserialize)]
struct WireChoice {
    #[serde(default)]
    index: usize,
    #[serde(alias = "message")]
    delta: Option<WireText>,
    finish_reason: Option<String>,
    /// A stop string or a token's id. SGLang calls it `matched_stop`.
    stop_reason: Option<Value>,
    matched_stop: Option<Value>,
    token_ids: Option<Vec<u32>>,
    logprobs: Option<WireLogprobs>,
}

#[derive(Default, Deserialize)]
struct WireText {
    role: Option<IgnoredAny>,
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<WireCall>>,
    #[serde(flatten)]
    extras: Extras,
}

#[derive(Deserialize)]
struct WireCall {
    index: Option<usize>,
    id: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    function: Option<WireFunction>,
    #[serde(flatten)]
    extras: Extras,
}

#[derive(Default, Deserialize)]
struct WireFunction {
    name: Option<String>,
    arguments: Option<String>,
    #[serde(flatten)]
    extras: Extras,
}

#[derive(Deserialize)]
struct WireLogprobs {
    content: Option<LogprobSummary>,
}

#[derive(Deserialize)]
struct WireLogprob {
    logprob: Option<IgnoredAny>,
    top_logprobs: Option<LogprobSummary>,
}

/// What is needed of a list of logprobs. It is read in constant memory.
#[derive(Default)]
struct LogprobSummary {
    count: usize,
    has_number: bool,
    has_nan: bool,
}

impl<'de> Deserialize<'de> for LogprobSummary {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for LogprobSummary {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of logprobs")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(WireLogprob { logprob, top_logprobs }) = list.next_element()? {
            self.count += 1;
            self.has_number |= logprob.is_some();
            // A null alone proves nothing: TensorRT-Edge-LLM gives one to a token outside the top few.
            self.has_nan |= logprob.is_none() && !top_logprobs.is_some_and(|top| top.has_number);
        }
        Ok(self)
    }
}
