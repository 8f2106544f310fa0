//! `/v1/completions`. With a list of prompts, each has `n` choices, numbered one after another.

pub(super) mod stream;

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use serde::Serialize;
use serde_json::value::RawValue;

use super::asked::MAX_CHOICES;
use super::chat::Completion;
use super::chunks::{self, Choices, Chunks};
use super::{Api, Asked, Choice, Content, Format, Reader, Resume, Understood, Whole, Writer, bulk};
use crate::backend::Backend;
use crate::chat::ChatRequest;
use crate::dialect::Ways;
use crate::exchange::Exchange;
use stream::{Echo, TextReader, TextWriter};

/// With any of these a longer prompt doesn't mean the same prompt and then the answer.
const RESHAPING: [&str; 3] =
    ["truncate_prompt_tokens", "kv_transfer_params", "disaggregated_params"];

pub struct Completions;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

impl Prompt {
    /// A request's prompts, of which there is at least one.
    pub fn all_of(request: &ChatRequest) -> Option<Vec<Self>> {
        let read = |raw: &RawValue| {
            let text = serde_json::from_str(raw.get()).map(Self::Text);
            text.or_else(|_| serde_json::from_str(raw.get()).map(Self::Ids)).ok()
        };
        let raw: &RawValue = request.get("prompt")?;
        if let Some(one) = read(raw) {
            return Some(vec![one]);
        }
        let many: Vec<&RawValue> = request.get("prompt")?;
        (many.len() <= MAX_CHOICES).then(|| many.into_iter().map(read).collect())?
    }

    fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Ids(_) => None,
        }
    }
}

impl Completions {
    pub const PATH: &str = "/v1/completions";

    /// Reads the response to a request without `echo`.
    pub fn plain_reader() -> impl Reader {
        TextReader::default()
    }
}

impl Api for Completions {
    fn label(&self) -> &'static str {
        "completions"
    }

    fn read(&self, _: &HeaderMap, body: Bytes) -> Option<Understood> {
        let request =
            bulk::parse(body, bulk::MAX_VALUES).filter(|request| !request.uses("prompt_embeds"))?;
        let prompts = Prompt::all_of(&request)?;
        let mut asked = Asked::from_settings(&request);
        asked.choices = asked.choices.checked_mul(prompts.len()).filter(|&n| n <= MAX_CHOICES)?;
        asked.has_many_prompts = prompts.len() > 1;
        if !RESHAPING.iter().any(|field| request.uses(field)) {
            asked.resume = Resume::ByPrompt;
        }
        let suffix: Option<String> = request.get("suffix");
        let texts: Vec<&str> =
            prompts.iter().filter_map(Prompt::text).chain(suffix.as_deref()).collect();
        Some(Understood { asked, text: texts.join("\n"), request, original: None })
    }

    fn format(&self) -> &'static dyn Format {
        &Self
    }

    fn takes_penalties(&self) -> bool {
        true
    }

    fn narrow(&self, exchange: &Exchange, request: &mut ChatRequest, choice: Choice) {
        let each = choices_per_prompt(request);
        if let Some(prompt) = Prompt::all_of(request).unwrap_or_default().get(choice.index / each) {
            request.set("prompt", prompt);
        }
        chunks::ask_one_choice(request, choice.index % each);
        if choice.has_begun {
            request.remove("echo");
        }
        // The limit covers the whole answer, also where the client left it to the server.
        if request.names().all(|field| field != "max_tokens")
            && let Some(tokens) = exchange.shared.fleet.home().dialect().default_completion_tokens()
        {
            request.set_max_tokens(tokens);
        }
    }
}

impl Format for Completions {
    fn reader(&self, _: &Arc<Exchange>, _: &Backend, sent: &Content) -> Box<dyn Reader> {
        Box::new(TextReader { echoes: sent.json().map(echoes).unwrap_or_default() })
    }

    fn writer(&self, exchange: &Arc<Exchange>) -> Box<dyn Writer> {
        let request = &exchange.request;
        let is_counted = request.raw("logprobs").is_some() || request.uses("return_token_ids");
        let lengths = vec![0; if is_counted { exchange.asked.choices } else { 0 }];
        Box::new(Chunks::new(exchange, TextWriter { lengths }))
    }

    fn whole(&self, exchange: &Arc<Exchange>, body: Option<&[u8]>) -> Box<dyn Whole> {
        let lengths = echoes(&exchange.request).iter().map(Echo::code_points).collect();
        Box::new(Completion::new(TextWriter::OBJECT, body, lengths))
    }
}

fn choices_per_prompt(request: &ChatRequest) -> usize {
    request.get("n").unwrap_or(1).max(1)
}

/// What each choice will begin with. Empty without `echo`.
fn echoes(request: &ChatRequest) -> Vec<Echo> {
    let prompts = request.uses("echo").then(|| Prompt::all_of(request)).flatten();
    let echo = |prompt| match prompt {
        Prompt::Text(text) => Echo::Awaited { prompt: text.into(), seen: 0 },
        Prompt::Ids(_) => Echo::Unknown,
    };
    let each = choices_per_prompt(request);
    prompts
        .into_iter()
        .flatten()
        .flat_map(|prompt| std::iter::repeat_n(echo(prompt), each))
        .collect()
}
