//! `/v1/audio/speech`. Its audio is measured as it passes, and never written anew.

mod bound;
mod limiter;

use bytes::Bytes;
use http::HeaderMap;
use serde::Deserialize;
use serde_json::Value;

pub use bound::{longest_for, longest_speech};
pub use limiter::{SpeechLimiter, State};

use crate::api::Api;
use crate::bulk;
use crate::event::{Chunk, Delta, Finish, Frame, Payload, Reader};
use crate::format::{AnswerContext, Format, Whole, Writer};
use crate::prompt_text::PromptText;
use crate::request::{Content, Medium, ParsedRequest, RequestInfo};
use crate::transcript::Transcriptions;

pub const PATH: &str = "/v1/audio/speech";
const DELTA: &str = "speech.audio.delta";
const DONE: &str = "speech.audio.done";

pub struct Speech;

impl Api for Speech {
    fn label(&self) -> &'static str {
        "speech"
    }

    fn read(&self, _: &HeaderMap, body: Bytes) -> Option<ParsedRequest> {
        let request = bulk::parse(body, bulk::MAX_VALUES)?;
        let text: String = request.get("input")?;
        let info = RequestInfo {
            medium: Medium::Speech,
            model: request.get("model").unwrap_or_default(),
            stream: request.uses("stream") || request.uses("stream_format"),
            choices: 1,
            may_be_empty: !text.contains(char::is_alphanumeric),
            ..RequestInfo::default()
        };
        let original = Some(Content::Json(request));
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
}

/// All that is ever written for speech is an error, which looks as a transcript's does.
impl Format for Speech {
    fn reader(&self, _: &RequestInfo, _: &Content) -> Box<dyn Reader> {
        Box::<SpeechReader>::default()
    }

    fn writer(&self, context: AnswerContext) -> Box<dyn Writer> {
        Transcriptions.writer(context)
    }

    fn whole(&self, context: AnswerContext, body: Option<&Bytes>) -> Box<dyn Whole> {
        Transcriptions.whole(context, body)
    }
}

#[derive(Default)]
struct SpeechReader {
    /// It has events of a kind that we don't know, so we can't tell its last.
    is_unknown: bool,
}

#[derive(Deserialize)]
struct WireEvent {
    #[serde(default, rename = "type")]
    kind: String,
    error: Option<Value>,
}

impl Reader for SpeechReader {
    fn event(&mut self, data: &[u8]) -> Payload {
        match serde_json::from_slice(data) {
            Ok(WireEvent { error: Some(error), .. }) => Payload::error(&error),
            Ok(WireEvent { kind, .. }) if kind == DELTA => {
                Payload::Chunk(Chunk::opaque(Frame::None))
            }
            Ok(WireEvent { kind, .. }) if kind == DONE => Payload::Chunk(Chunk {
                frame: Frame::Last,
                ..Chunk::of(Delta::finished(Finish::Stop, 0))
            }),
            _ => {
                self.is_unknown = true;
                Payload::Unreadable
            }
        }
    }

    fn whole(&mut self, body: &[u8]) -> Payload {
        Payload::error_or_unreadable(body)
    }

    fn may_end(&self) -> bool {
        self.is_unknown
    }
}
