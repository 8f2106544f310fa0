//! Reads what a chat request asks for, and makes its plan from the operator's rules.

use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use plumbline_config::{CanonicalizeMode, Mode, OnLoop, RequestFacts};

use super::{Stage, passthrough};
use crate::body::{self, Response};
use crate::chat::{Asked, ChatRequest};
use crate::exchange::Exchange;
use crate::shared::Shared;

/// A larger body takes over a millisecond to scan, which other streams would feel.
const LARGEST_BODY_READ_INLINE: usize = 1 << 20;

#[derive(Clone)]
pub struct Policy(pub Arc<Shared>);

impl Stage<Request<Bytes>> for Policy {
    type Out = Exchange;

    async fn run(&self, request: Request<Bytes>) -> Result<Exchange, Response> {
        let shared = &self.0;
        // The backend is the judge of a body that we can't read.
        let Some((chat, asked, text)) = read(request.body().clone()).await else {
            return Err(passthrough::forward(shared, request.map(body::full)).await);
        };
        let mut plan = shared.config.plan(&RequestFacts {
            model: &asked.model,
            route: request.uri().path(),
            headers: Some(request.headers()),
            stream: asked.stream,
            images: asked.images,
            tools: asked.tools,
            temperature: chat.get("temperature").unwrap_or(1.0),
            prompt_bytes: text.len(),
        });
        if shared.config.mode == Mode::Observe {
            if plan.guard.on_loop != OnLoop::Off {
                plan.guard.on_loop = OnLoop::Observe;
            }
            if plan.canonicalize != CanonicalizeMode::Off {
                plan.canonicalize = CanonicalizeMode::Verify;
            }
        }
        Ok(Exchange::new(Arc::clone(shared), request.into_parts().0, chat, asked, text, plan))
    }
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
