//! Makes the client's response of a buffer.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use plumbline_guard::Channel;
use plumbline_net::body::{self, Response};
use plumbline_net::offload::{is_large, offload};
use plumbline_protocol::event::{Payload, Reader, Usage};
use plumbline_protocol::format::{Piece, Whole};
use plumbline_protocol::request::Medium;
use plumbline_protocol::responses::Outline;
use plumbline_protocol::sse;
use plumbline_request::exchange::Exchange;
use plumbline_request::fault::Fault;
use plumbline_request::observer::{Generated, Outcome};
use serde_json::Value;

use super::{Body, Buffer};
use crate::log::AnswerLog;
use crate::{onset, usage};

impl Buffer {
    /// The answer as it came, or up to where each loop that is to be ended began.
    pub async fn respond(mut self, log: &mut AnswerLog) -> Response {
        let mut head = std::mem::replace(
            &mut self.source.upstream.head,
            Response::new(body::full("")).into_parts().0,
        );
        let is_foreign = self.source.upstream.overrides.as_chat && log.outcome != Outcome::Refused;
        let bytes = match &self.body {
            Body::Whole(bytes) if !is_foreign && self.cuts.is_empty() => bytes.clone(),
            Body::Refusal(event) => {
                let error = event.to_json();
                let code = error["error"]["code"].as_u64().and_then(|code| code.try_into().ok());
                head.status = code
                    .and_then(|code| StatusCode::from_u16(code).ok())
                    .unwrap_or(StatusCode::BAD_REQUEST);
                head.headers.insert(CONTENT_TYPE, body::JSON);
                head.headers.remove(CONTENT_LENGTH);
                error.to_string().into()
            }
            body => {
                if matches!(body, Body::Assembled(..)) {
                    head.headers.insert(CONTENT_TYPE, body::JSON);
                }
                head.headers.remove(CONTENT_LENGTH);
                match Box::pin(self.write_anew(log)).await {
                    Some(bytes) => bytes,
                    None => return self.fail(log, Fault::Error),
                }
            }
        };
        log.note_delivered(|log| self.delivered(log));
        log.conclude(self.source.prompt_tokens());
        log.mark(&mut head.headers);
        Response::from_parts(head, body::full(bytes))
    }

    /// The first choice as it goes out.
    fn delivered(&self, log: &AnswerLog) -> Option<Generated> {
        let Some((alarm, rest)) = self.cuts.iter().find(|(alarm, _)| alarm.choice == 0) else {
            return log.text_of(self.source.part);
        };
        let whole = self.texts.get(&0)?;
        let mut kept = match alarm.channel {
            Channel::ToolArguments => whole.clone(),
            channel => whole.up_to(channel, onset::byte_of(whole.prose(channel), alarm.onset)),
        };
        if let Some(call) = kept.calls.last_mut() {
            call.arguments.truncate(onset::byte_of(&call.arguments, alarm.onset));
        }
        rest.iter().for_each(|rest| kept.record(rest));
        Some(kept.to_generated())
    }

    /// Tells the client that it broke, in the backend's own words if there are any.
    pub fn fail(mut self, log: &mut AnswerLog, fault: Fault) -> Response {
        log.outcome = Outcome::Failed;
        log.conclude(None);
        let ours = fault.to_api_error();
        let is_native = fault == Fault::Error && !self.source.upstream.overrides.as_chat;
        let theirs = self.source.upstream.take_error().filter(|_| is_native);
        let json = theirs.as_ref().map(|raw| sse::data(raw).unwrap_or(raw[..].into()));
        match json.filter(|json| {
            json.starts_with(b"{") && memchr::memmem::find(json, b"\"error\"").is_some()
        }) {
            Some(json) => body::reply(ours.status, body::JSON, json.into_owned()),
            None => ours.into_response(),
        }
    }

    /// Its body in the client's API, with its loops ended. `None` if it can't be put so.
    pub async fn write_anew(&mut self, log: &mut AnswerLog) -> Option<Bytes> {
        let (exchange, overrides, size) =
            (Arc::clone(&log.exchange), self.source.upstream.overrides, self.size);
        let (format, context) = (exchange.format_of(overrides), exchange.answer_context());
        let memory = &exchange.process.memory;
        let (mut whole, mut reservation) =
            match std::mem::replace(&mut self.body, Body::Whole(Bytes::new())) {
                Body::Whole(bytes) => {
                    let mut reservation = memory.reserve();
                    reservation.force(size);
                    (offload(size, move || format.whole(context, Some(&bytes))).await, reservation)
                }
                Body::Assembled(whole, reservation) => (whole, reservation),
                Body::Refusal(_) | Body::Audio(_) => return None,
            };
        let lost_usage = overrides.as_stream
            && self.source.usage.is_none()
            && matches!(self.source.upstream.closed(), Some(Err(_)));
        if lost_usage || !self.cuts.is_empty() {
            self.end_loops(log, &mut *whole).await;
        }
        let is_unknown_to_backends = overrides.as_chat || !self.cuts.is_empty();
        let store = Arc::clone(&log.store);
        let writing = offload(size, move || {
            if whole.has_gaps() {
                return None;
            }
            // The answer is held twice while it is written.
            reservation.force(size);
            let bytes = whole.into_bytes();
            let bytes = if overrides.as_chat { retell(&exchange, &bytes)? } else { bytes };
            if is_unknown_to_backends && exchange.request.info.is_stored {
                store.keep(&exchange, &to_keep(&bytes)?);
            }
            Some(exchange.process.memory.count(bytes.into()))
        });
        writing.await
    }

    async fn end_loops(&mut self, log: &AnswerLog, whole: &mut dyn Whole) {
        let (exchange, backend) = (&log.exchange, self.source.backend());
        let has_usage = exchange.request.info.medium == Medium::Text;
        for (alarm, rest) in &mut self.cuts {
            let (kept, before) = whole.end_loop(alarm.choice, alarm.channel, alarm.onset);
            if has_usage {
                let read = self.tokens.entry(alarm.choice).or_default();
                let in_proportion = read.saturating_mul(kept.len() as u64) / before.max(1) as u64;
                let delivered =
                    usage::tokens_in(exchange, backend, &kept).await.unwrap_or(in_proportion);
                log.discarded(backend, read.saturating_sub(delivered));
                *read = delivered;
                if let Some(rest) = rest {
                    let text = self.texts.get(&alarm.choice);
                    rest.reasoning_field =
                        text.and_then(|it| it.reasoning_field).unwrap_or_default();
                    whole.go_on(&Piece::ours(rest));
                    let all = [&*kept, &rest.reasoning, &rest.content].concat();
                    let counted = usage::tokens_in(exchange, backend, &all).await;
                    let by_chunks = delivered.saturating_add(rest.tokens);
                    *read = counted.filter(|_| rest.calls.is_empty()).unwrap_or(by_chunks);
                }
            }
        }
        if has_usage {
            let prompt_tokens = match self.source.prompt_tokens() {
                Some(tokens) => tokens,
                None => usage::prompt_tokens(exchange, backend).await.unwrap_or(0),
            };
            whole.set_usage(Usage::new(prompt_tokens, self.tokens.values().sum()));
        }
    }
}

/// A large response is kept without its logprobs, which no later turn needs.
fn to_keep(response: &[u8]) -> Option<Value> {
    match is_large(response.len()) {
        true => serde_json::from_slice(response).ok().map(|Outline(response)| response),
        false => serde_json::from_slice(response).ok(),
    }
}

/// An answer from the chat route, in the client's API.
fn retell(exchange: &Exchange, chat: &[u8]) -> Option<Vec<u8>> {
    let Payload::Chunk(chunk) = exchange.chat_reader().whole(chat) else { return None };
    exchange.api.format().retell(exchange.answer_context(), &chunk)
}
