//! The requests for transcripts and for speech. Their answers are relayed by `crate::audio`.

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderMap;

use super::{Api, Asked, Content, Relay, Understood, bulk};
use crate::audio::{Form, speech, transcript};

/// Translations too.
pub struct Transcriptions;

impl Api for Transcriptions {
    fn label(&self) -> &'static str {
        "transcriptions"
    }

    fn read(&self, headers: &HeaderMap, body: Bytes) -> Option<Understood> {
        let form = Form::parse(headers, body.clone())?;
        let text = |name| form.get(name).unwrap_or_default();
        let asked = Asked {
            model: text("model").to_owned(),
            stream: ["true", "1"].iter().any(|yes| text("stream").eq_ignore_ascii_case(yes)),
            choices: 1,
            temperature: Some(text("temperature").parse().unwrap_or(0.0)),
            ..Asked::default()
        };
        let (text, original) = (text("prompt").to_owned(), Some(Content::Raw(body)));
        Some(Understood { asked, text, original, ..Understood::default() })
    }

    fn own_relay(&self, _: &Asked) -> Option<Relay> {
        Some(|exchange| transcript::answer(exchange).boxed())
    }

    fn with_model(&self, headers: &HeaderMap, body: &Bytes, name: &str) -> Option<Bytes> {
        Some(Form::parse(headers, body.clone())?.with("model", name))
    }
}

pub struct Speech;

impl Api for Speech {
    fn label(&self) -> &'static str {
        "speech"
    }

    fn read(&self, _: &HeaderMap, body: Bytes) -> Option<Understood> {
        let request = bulk::parse(body, bulk::MAX_VALUES)?;
        let asked = Asked {
            model: request.get("model").unwrap_or_default(),
            stream: request.uses("stream") || request.uses("stream_format"),
            choices: 1,
            ..Asked::default()
        };
        let (text, original) = (request.get("input")?, Some(Content::Json(request)));
        Some(Understood { asked, text, original, ..Understood::default() })
    }

    fn own_relay(&self, _: &Asked) -> Option<Relay> {
        Some(|exchange| speech::answer(exchange).boxed())
    }
}
