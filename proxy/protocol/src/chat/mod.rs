//! `/v1/chat/completions`.

mod chunk_template;
mod message;
mod read;
mod whole;
mod write;

use bytes::Bytes;
use http::HeaderMap;
use plumbline_config::Dialect;

pub use chunk_template::TemplateReader;
pub use whole::Completion;

use crate::api::{Api, Choice};
use crate::bulk;
use crate::chunks::{self, Chunks};
use crate::event::Reader;
use crate::format::{AnswerContext, Format, Whole, Writer};
use crate::json::RequestJson;
use crate::request::{Content, ParsedRequest, RequestInfo};

/// Every server has this route, so probes and most rescues go there.
pub const PATH: &str = "/v1/chat/completions";

pub struct Chat;

impl Api for Chat {
    fn label(&self) -> &'static str {
        "chat"
    }

    fn read(&self, _: &HeaderMap, body: Bytes) -> Option<ParsedRequest> {
        let request = bulk::parse(body, bulk::MAX_VALUES)?;
        let (info, text) = RequestInfo::from_chat(&request)?;
        Some(ParsedRequest { info, text, chat: request, original: None })
    }

    fn format(&self) -> &'static dyn Format {
        &Self
    }

    fn takes_penalties(&self) -> bool {
        true
    }

    fn narrow(&self, _: Dialect, request: &mut RequestJson, choice: Choice) {
        chunks::ask_one_choice(request, choice.index);
    }
}

impl Format for Chat {
    fn reader(&self, _: &RequestInfo, _: &Content) -> Box<dyn Reader> {
        Box::<TemplateReader>::default()
    }

    fn writer(&self, context: AnswerContext) -> Box<dyn Writer> {
        Box::new(Chunks::new(context, Self))
    }

    fn whole(&self, _: AnswerContext, body: Option<&Bytes>) -> Box<dyn Whole> {
        Box::new(Completion::new("chat.completion", body.map(|body| &body[..]), Vec::new()))
    }
}
