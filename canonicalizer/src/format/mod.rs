//! Prompt formats that a model's maker defines in code, where no Jinja template gives the prompt.
//!
//! A maker's encoder takes a conversation of its own types. How an OpenAI request becomes one is
//! each server's choice, and vLLM's is followed here.
//!
//! The makers' crates were turned down. `openai-harmony` encodes only with a vocabulary that it
//! downloads itself. `deepseek-recipe-encoding` has no V3.2, and writes tools, calls and results
//! in other ways than vLLM does, so a healthy server would differ from it.

mod choice;
mod conversation;
mod deepseek;
mod harmony;
mod mistral;
mod writer;

use std::fmt;

use crate::request::Request;
use crate::{Error, LocalTime, Prompt, Tokenizer};
pub use choice::{Choice, choose, own_tekken};
use mistral::Mistral;
use writer::Writer;

pub enum Format {
    Harmony,
    Mistral(Mistral),
    DeepSeek(deepseek::Version),
}

/// A maker's format, whatever its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FormatName {
    /// gpt-oss's. Its prompts hold the date.
    Harmony,
    /// That of `mistral_common` and `tekken.json`.
    Mistral,
    /// DeepSeek's, from V3.2 on.
    DeepSeek,
}

impl fmt::Display for FormatName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Which of a format's healthy forms to write.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// What vLLM 0.32 writes by default.
    Usual,
    /// What the maker's first encoder writes, where that is something else.
    Original,
    /// Harmony with the client's instructions in the system message, where vLLM puts them under
    /// `VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS`.
    SystemInstructions,
}

impl Format {
    pub fn name(&self) -> FormatName {
        match self {
            Self::Harmony => FormatName::Harmony,
            Self::Mistral(_) => FormatName::Mistral,
            Self::DeepSeek(_) => FormatName::DeepSeek,
        }
    }

    pub fn stop_tokens(&self) -> &'static [&'static str] {
        match self {
            Self::Harmony => &harmony::STOP_TOKENS,
            Self::Mistral(_) => &[mistral::END],
            Self::DeepSeek(_) => &[deepseek::END],
        }
    }

    pub fn other_forms(&self) -> &'static [Form] {
        match self {
            Self::Harmony => &[Form::Original, Form::SystemInstructions],
            Self::Mistral(_) | Self::DeepSeek(deepseek::Version::V41) => &[],
            Self::DeepSeek(_) => &[Form::Original],
        }
    }

    /// The day that a server wrote into its prompt. Its zone, or its operator, may choose another.
    pub fn date_in(&self, prompt: &[u32], tokenizer: &Tokenizer) -> Option<LocalTime> {
        let Self::Harmony = self else { return None };
        harmony::date_in(&tokenizer.decode(prompt, false).ok()?)
    }

    pub fn prompt(
        &self,
        request: &Request,
        form: Form,
        now: Option<LocalTime>,
        tokenizer: &Tokenizer,
    ) -> Result<Prompt, Error> {
        let messages = conversation::read(request);
        let prompt = messages.map_err(Error::from).and_then(|messages| match self {
            Self::Harmony => {
                let (mut out, now) = (Writer::new(tokenizer), now.unwrap_or_else(LocalTime::now));
                harmony::write(request, &messages, form, now, &mut out)?;
                let (text, ids) = out.finish();
                Ok(request.unexpanded(text, ids, None))
            }
            Self::Mistral(mistral) => mistral.prompt(request, &messages, tokenizer),
            Self::DeepSeek(version) => {
                let text = version.text(request, &messages, form)?;
                let ids = tokenizer.encode_prompt(&text, request.add_special_tokens)?;
                Ok(request.unexpanded(text, ids, None))
            }
        });
        // The request has been read by now, so what is left is this format's refusal of it.
        prompt.map_err(|error| match error {
            Error::Request(reason) => Error::Format { format: self.name(), reason },
            other => other,
        })
    }
}
