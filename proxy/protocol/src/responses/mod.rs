//! `/v1/responses`.

pub mod alias_reader;
mod items;
mod outline;
mod output;
pub(crate) mod read;
mod request;
mod tools;
mod write;

use bytes::Bytes;
use http::HeaderMap;

use crate::api::{Api, Choice};
use crate::bulk;
use crate::event::{Chunk, Reader};
use crate::format::{AnswerContext, Format, Whole, Writer};
use crate::json::RequestJson;
use crate::request::{Content, ParsedRequest, RequestInfo};
pub use outline::Outline;
use plumbline_config::Dialect;
pub use request::read as read_request;
use write::Answer;

pub struct Responses;

impl Api for Responses {
    fn label(&self) -> &'static str {
        "responses"
    }

    fn read(&self, _: &HeaderMap, body: Bytes) -> Option<ParsedRequest> {
        request::read(bulk::parse(body, bulk::MAX_VALUES_WITH_EQUIVALENT)?)
    }

    fn format(&self) -> &'static dyn Format {
        &Self
    }

    fn refers_to_stored_responses(&self) -> bool {
        true
    }

    fn takes_penalties(&self) -> bool {
        true
    }

    fn ask_one_token(&self, request: &mut RequestJson) {
        request.remove("stream");
        request.set("max_output_tokens", 1);
        request.set("store", false);
    }

    fn narrow(&self, _: Dialect, request: &mut RequestJson, _: Choice) {
        // The client never learns this response's id, so it could never delete it.
        request.set("store", false);
    }
}

impl Format for Responses {
    fn reader(&self, _: &RequestInfo, sent: &Content) -> Box<dyn Reader> {
        Box::new(read::ResponseReader::new(sent.json().is_some_and(request::is_stored)))
    }

    fn writer(&self, context: AnswerContext) -> Box<dyn Writer> {
        Box::new(Answer::new(context))
    }

    fn whole(&self, context: AnswerContext, body: Option<&Bytes>) -> Box<dyn Whole> {
        Box::new(Answer::new(context).holding(body.map(|body| &body[..])))
    }

    fn retell(&self, context: AnswerContext, answer: &Chunk) -> Option<Vec<u8>> {
        crate::format::retell(Answer::new(context), answer)
    }
}
