//! Reads and writes the choices of a completion.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use crate::chunks::{self, Choices};
use crate::event::{Delta, Finish, Payload, Reader, Silence};
use crate::format::Piece;

#[derive(Default)]
pub struct TextReader {
    /// One for each choice, if the request has `echo`.
    pub echoes: Vec<Echo>,
}

/// The copy of the prompt that a choice begins with. It may repeat itself, and no backend is to blame.
#[derive(Clone)]
pub enum Echo {
    Awaited {
        prompt: Arc<str>,
        seen: usize,
    },
    /// There is no telling where it ends, so none of the choice is judged.
    Unknown,
}

impl Echo {
    pub fn code_points(&self) -> usize {
        match self {
            Self::Awaited { prompt, .. } => prompt.chars().count(),
            Self::Unknown => 0,
        }
    }

    /// Moves the echo out of a delta's content. False if the answer can't be taken up after it.
    fn separate(&mut self, delta: &mut Delta) -> bool {
        if let Self::Awaited { prompt, seen } = self {
            let rest = &prompt[*seen..];
            let length = rest.len().min(delta.content.len());
            if rest.as_bytes()[..length] == delta.content.as_bytes()[..length] {
                delta.echo = delta.content.drain(..length).collect();
                *seen += length;
                return *seen == prompt.len();
            }
            *self = Self::Unknown;
        }
        delta.echo = std::mem::take(&mut delta.content);
        false
    }
}

impl Reader for TextReader {
    fn event(&mut self, data: &[u8]) -> Payload {
        chunks::read(data, |slot, choice| self.read(slot, choice))
    }

    fn whole(&mut self, body: &[u8]) -> Payload {
        self.event(body)
    }
}

impl TextReader {
    fn read(&mut self, slot: usize, choice: WireChoice) -> (Delta, bool) {
        let mut delta = Delta {
            choice: choice.index,
            slot,
            content: choice.text.unwrap_or_default(),
            finish: choice.finish_reason.as_deref().and_then(Finish::from_reason),
            ..Delta::default()
        };
        let is_clear =
            self.echoes.get_mut(delta.choice).is_none_or(|echo| echo.separate(&mut delta));
        // The first chunk's logprobs and ids cover the echo too.
        if !is_clear || !delta.echo.is_empty() {
            delta.has_role = true;
            delta.tokens = delta.has_text().into();
            if !delta.has_text() {
                delta.silence = Silence::Withheld { id: None };
            }
            return (delta, is_clear);
        }
        delta.ids = choice.token_ids.unwrap_or_default();
        let logprobs =
            choice.logprobs.and_then(|logprobs| logprobs.token_logprobs).unwrap_or_default();
        // With `detokenize: false` the ids are the answer.
        delta.names_text = delta.ids.is_empty() || delta.has_text();
        delta.silence = match delta.ids.last() {
            _ if delta.has_text() => Silence::None,
            _ if logprobs.iter().any(Option::is_none) => Silence::NanLogprob,
            Some(&id) => Silence::Withheld { id: Some(id) },
            None => Silence::EmptyText,
        };
        let is_token = delta.has_text() || delta.finish.is_none();
        delta.tokens = (delta.ids.len().max(logprobs.len()) as u64).max(is_token.into());
        (delta, true)
    }
}

pub struct TextWriter {
    /// Code points that the client has of each choice, if it asked for logprobs or ids.
    pub lengths: Vec<usize>,
}

impl Choices for TextWriter {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";

    fn follow(&mut self, delta: &Delta) {
        if let Some(length) = self.lengths.get_mut(delta.choice) {
            *length += delta.echo.chars().count() + delta.content.chars().count();
        }
    }

    fn write(&mut self, piece: &Piece, is_moved: bool) -> Map<String, Value> {
        let Piece { delta, source, .. } = piece;
        let mut choice = source["choices"][delta.slot].as_object().cloned().unwrap_or_default();
        choice.insert("index".into(), json!(delta.choice));
        choice.insert("text".into(), json!([&*delta.echo, &*delta.content].concat()));
        let so_far = self.lengths.get(delta.choice).map_or(0, |&length| length as u64);
        let logprobs = choice.entry("logprobs").or_insert(Value::Null);
        // A continuation counts from its own first token.
        if let Some(Value::Array(offsets)) = logprobs.get_mut("text_offset").filter(|_| is_moved) {
            let first = offsets.first().and_then(Value::as_u64).unwrap_or(0);
            for offset in offsets {
                let within = offset.as_u64().unwrap_or(0).saturating_sub(first);
                *offset = json!(so_far.saturating_add(within));
            }
        }
        if is_moved && so_far > 0 {
            choice.get_mut("prompt_token_ids").map(Value::take);
        }
        self.follow(delta);
        choice
    }
}

#[derive(Deserialize)]
struct WireChoice {
    #[serde(default)]
    index: usize,
    text: Option<String>,
    finish_reason: Option<String>,
    token_ids: Option<Vec<u32>>,
    logprobs: Option<WireLogprobs>,
}

#[derive(Deserialize)]
struct WireLogprobs {
    token_logprobs: Option<Vec<Option<IgnoredAny>>>,
}
