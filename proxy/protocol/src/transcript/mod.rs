//! `/v1/audio/transcriptions`, and translations too.

mod stream;
mod text;

use bytes::Bytes;
use http::HeaderMap;

pub use text::words;

use crate::api::Api;
use crate::event::Reader;
use crate::form::Form;
use crate::format::{AnswerContext, Format, Whole, Writer};
use crate::prompt_text::PromptText;
use crate::request::{Content, Medium, ParsedRequest, RequestInfo};
use stream::{Transcript, TranscriptReader};

pub const PATH: &str = "/v1/audio/transcriptions";

pub struct Transcriptions;

impl Api for Transcriptions {
    fn label(&self) -> &'static str {
        "transcriptions"
    }

    fn read(&self, headers: &HeaderMap, body: Bytes) -> Option<ParsedRequest> {
        let form = Form::parse(headers, body.clone())?;
        let text = |name| form.get(name).unwrap_or_default();
        let info = RequestInfo {
            medium: Medium::Transcript,
            model: text("model").to_owned(),
            stream: crate::lax::boolean_word(text("stream")) == Some(true),
            choices: 1,
            temperature: Some(text("temperature").parse().unwrap_or(0.0)),
            may_be_empty: ["text", "srt", "vtt"].contains(&text("response_format")),
            ..RequestInfo::default()
        };
        let (text, original) = (text("prompt").to_owned(), Some(Content::Raw(body)));
        Some(ParsedRequest {
            info,
            text: PromptText::Plain(text),
            original,
            ..ParsedRequest::default()
        })
    }

    fn format(&self) -> &'static dyn Format {
        &Self
    }

    fn with_model(&self, headers: &HeaderMap, body: &Bytes, name: &str) -> Option<Bytes> {
        Some(Form::parse(headers, body.clone())?.with("model", name))
    }
}

impl Format for Transcriptions {
    fn reader(&self, _: &RequestInfo, _: &Content) -> Box<dyn Reader> {
        Box::<TranscriptReader>::default()
    }

    fn writer(&self, _: AnswerContext) -> Box<dyn Writer> {
        Box::new(Transcript::new(None))
    }

    fn whole(&self, _: AnswerContext, body: Option<&Bytes>) -> Box<dyn Whole> {
        Box::new(Transcript::new(body.cloned()))
    }
}
