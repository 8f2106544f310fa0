//! `/v1/completions`. With a list of prompts, each has `n` choices, numbered one after another.

pub(crate) mod stream;

use bytes::Bytes;
use http::HeaderMap;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::api::{Api, Choice};
use crate::bulk;
use crate::chat::Completion;
use crate::chunks::{self, Choices, Chunks};
use crate::conversation::Conversation;
use crate::dialect::DialectTable;
use crate::event::Reader;
use crate::format::{AnswerContext, Format, Whole, Writer};
use crate::json::RequestJson;
use crate::prompt_text::PromptText;
use crate::request::{Content, MAX_CHOICES, ParsedRequest, RequestInfo, Resume};
use plumbline_config::Dialect;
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
    pub fn all_of(request: &RequestJson) -> Option<Vec<Self>> {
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

    fn read(&self, _: &HeaderMap, body: Bytes) -> Option<ParsedRequest> {
        let request =
            bulk::parse(body, bulk::MAX_VALUES).filter(|request| !request.uses("prompt_embeds"))?;
        let prompts = Prompt::all_of(&request)?;
        let mut info = RequestInfo::from_settings(&request);
        info.choices = info.choices.checked_mul(prompts.len()).filter(|&n| n <= MAX_CHOICES)?;
        info.has_many_prompts = prompts.len() > 1;
        if !RESHAPING.iter().any(|field| request.uses(field)) {
            info.resume = Resume::ByPrompt;
        }
        let suffix: Option<String> = request.get("suffix");
        let texts: Vec<&str> =
            prompts.iter().filter_map(Prompt::text).chain(suffix.as_deref()).collect();
        info.conversation = Conversation::of_prompt(&info.model, texts.first().unwrap_or(&""));
        let text = PromptText::Plain(texts.join("\n"));
        Some(ParsedRequest { info, text, chat: request, original: None })
    }

    fn format(&self) -> &'static dyn Format {
        &Self
    }

    fn takes_penalties(&self) -> bool {
        true
    }

    fn narrow(&self, dialect: Dialect, request: &mut RequestJson, choice: Choice) {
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
            && let Some(tokens) = dialect.default_completion_tokens()
        {
            request.set_max_tokens(tokens);
        }
    }
}

impl Format for Completions {
    fn reader(&self, _: &RequestInfo, sent: &Content) -> Box<dyn Reader> {
        Box::new(TextReader { echoes: sent.json().map(echoes).unwrap_or_default() })
    }

    fn writer(&self, context: AnswerContext) -> Box<dyn Writer> {
        let request = &context.request.chat;
        let is_counted = request.raw("logprobs").is_some() || request.uses("return_token_ids");
        let lengths = vec![0; if is_counted { context.request.info.choices } else { 0 }];
        Box::new(Chunks::new(context, TextWriter { lengths }))
    }

    fn whole(&self, context: AnswerContext, body: Option<&Bytes>) -> Box<dyn Whole> {
        let lengths = echoes(&context.request.chat).iter().map(Echo::code_points).collect();
        Box::new(Completion::new(TextWriter::OBJECT, body.map(|body| &body[..]), lengths))
    }
}

fn choices_per_prompt(request: &RequestJson) -> usize {
    request.get("n").unwrap_or(1).max(1)
}

/// What each choice will begin with. Empty without `echo`.
fn echoes(request: &RequestJson) -> Vec<Echo> {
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
