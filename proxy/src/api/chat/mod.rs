//! `/v1/chat/completions`.

mod mould;
mod read;
mod whole;
mod write;

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;

pub use mould::Moulded;
pub use whole::Completion;

use super::chunks::{self, Chunks};
use super::{Api, Asked, Choice, Content, Format, Reader, Understood, Whole, Writer, bulk};
use crate::backend::Backend;
use crate::chat::ChatRequest;
use crate::exchange::Exchange;

pub struct Chat;

impl Api for Chat {
    fn label(&self) -> &'static str {
        "chat"
    }

    fn read(&self, _: &HeaderMap, body: Bytes) -> Option<Understood> {
        let request = bulk::parse(body, bulk::MAX_VALUES)?;
        let (asked, text) = Asked::from_chat(&request)?;
        Some(Understood { asked, text, request, original: None })
    }

    fn takes_penalties(&self) -> bool {
        true
    }

    fn narrow(&self, _: &Exchange, request: &mut ChatRequest, choice: Choice) {
        chunks::ask_one_choice(request, choice.index);
    }
}

impl Format for Chat {
    fn reader(&self, _: &Arc<Exchange>, _: &Backend, _: &Content) -> Box<dyn Reader> {
        Box::<Moulded>::default()
    }

    fn writer(&self, exchange: &Arc<Exchange>) -> Box<dyn Writer> {
        Box::new(Chunks::new(exchange, Self))
    }

    fn whole(&self, _: &Arc<Exchange>, body: Option<&[u8]>) -> Box<dyn Whole> {
        Box::new(Completion::new("chat.completion", body, Vec::new()))
    }
}
