//! `/v1/responses`.

mod items;
mod output;
pub(super) mod read;
mod request;
pub mod stored;
mod write;

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;

use super::{Api, Choice, Chunk, Content, Format, Reader, Understood, Whole, Writer, bulk};
use crate::backend::Backend;
use crate::chat::ChatRequest;
use crate::exchange::Exchange;
use crate::shared::Shared;
use write::Answer;

pub struct Responses;

impl Api for Responses {
    fn label(&self) -> &'static str {
        "responses"
    }

    fn read(&self, _: &HeaderMap, body: Bytes) -> Option<Understood> {
        request::read(bulk::parse(body, bulk::MAX_VALUES_WITH_TWIN)?)
    }

    fn resolve(
        &self,
        shared: &Shared,
        headers: &HeaderMap,
        read: Understood,
    ) -> Option<Understood> {
        let mut original = read.original.as_ref()?.json()?.clone();
        let pinned_to = stored::resolve(shared, headers, &mut original);
        let is_watched_only = original.uses("background") || original.uses("conversation");
        let mut understood = if original.is_edited() { request::read(original)? } else { read };
        understood.asked.pinned_to = pinned_to;
        understood.asked.is_watched_only = is_watched_only;
        Some(understood)
    }

    fn format(&self) -> &'static dyn Format {
        &Self
    }

    fn takes_penalties(&self) -> bool {
        true
    }

    fn ask_one_token(&self, request: &mut ChatRequest) {
        request.remove("stream");
        request.set("max_output_tokens", 1);
        request.set("store", false);
    }

    fn narrow(&self, _: &Exchange, request: &mut ChatRequest, _: Choice) {
        // The client never learns this response's id, so it could never delete it.
        request.set("store", false);
    }
}

impl Format for Responses {
    fn reader(
        &self,
        exchange: &Arc<Exchange>,
        backend: &Backend,
        sent: &Content,
    ) -> Box<dyn Reader> {
        Box::new(read::ResponseReader::new(stored::Registrar::new(exchange, backend, sent)))
    }

    fn writer(&self, exchange: &Arc<Exchange>) -> Box<dyn Writer> {
        Box::new(Answer::new(exchange))
    }

    fn whole(&self, exchange: &Arc<Exchange>, body: Option<&[u8]>) -> Box<dyn Whole> {
        Box::new(Answer::new(exchange).holding(body))
    }

    fn retell(&self, exchange: &Arc<Exchange>, answer: &Chunk) -> Option<Vec<u8>> {
        super::format::retell(Answer::new(exchange), answer)
    }
}
