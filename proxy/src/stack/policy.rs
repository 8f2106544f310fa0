//! Reads what a chat request asks for, and makes its plan from the operator's rules.

use bytes::Bytes;
use http::HeaderMap;
use plumbline_config::{CanonicalizeMode, Config, Mode, OnLoop, Plan, RequestFacts};

use super::{Arrival, Stage, passthrough};
use crate::body::{self, Response};
use crate::chat::{Asked, ChatRequest};
use crate::exchange::Exchange;

/// A larger body takes over a millisecond to scan, which other streams would feel.
const LARGEST_BODY_READ_INLINE: usize = 1 << 20;

#[derive(Clone)]
pub struct Policy;

impl Stage<Arrival<Bytes>> for Policy {
    type Out = Exchange;

    async fn run(&self, arrival: Arrival<Bytes>) -> Result<Exchange, Response> {
        let Arrival { shared, request, .. } = arrival;
        // The backend is the judge of a body that we can't read.
        let Some((chat, asked, text)) = read(request.body().clone()).await else {
            return Err(passthrough::forward(&shared, request.map(body::full)).await);
        };
        let facts = facts(request.uri().path(), request.headers(), &chat, &asked, &text);
        let plan = plan(&shared.config, &facts);
        Ok(Exchange::new(shared, request.into_parts().0, chat, asked, text, plan))
    }
}

/// The rules that a request meets, by their places in the file, and the settings that it gets.
/// `None` if the proxy would relay it unread.
pub fn explain(
    config: &Config,
    route: &str,
    headers: &HeaderMap,
    body: &[u8],
) -> Option<(Vec<usize>, Plan)> {
    let chat = ChatRequest::parse(Bytes::copy_from_slice(body))?;
    let (asked, text) = Asked::read(&chat)?;
    let facts = facts(route, headers, &chat, &asked, &text);
    Some((config.rules_met(&facts), plan(config, &facts)))
}

fn facts<'a>(
    route: &'a str,
    headers: &'a HeaderMap,
    chat: &ChatRequest,
    asked: &'a Asked,
    text: &str,
) -> RequestFacts<'a> {
    RequestFacts {
        model: &asked.model,
        route,
        headers: Some(headers),
        stream: asked.stream,
        images: asked.images,
        tools: asked.tools,
        temperature: chat.get("temperature").unwrap_or(1.0),
        prompt_bytes: text.len(),
    }
}

fn plan(config: &Config, facts: &RequestFacts) -> Plan {
    let mut plan = config.plan(facts);
    if config.mode == Mode::Observe {
        if plan.guard.on_loop != OnLoop::Off {
            plan.guard.on_loop = OnLoop::Observe;
        }
        if plan.canonicalize != CanonicalizeMode::Off {
            plan.canonicalize = CanonicalizeMode::Verify;
        }
    }
    plan
}

async fn read(body: Bytes) -> Option<(ChatRequest, Asked, String)> {
    let is_small = body.len() <= LARGEST_BODY_READ_INLINE;
    let parse = move || {
        let request = ChatRequest::parse(body)?;
        let (asked, text) = Asked::read(&request)?;
        Some((request, asked, text))
    };
    if is_small { parse() } else { tokio::task::spawn_blocking(parse).await.ok()? }
}
