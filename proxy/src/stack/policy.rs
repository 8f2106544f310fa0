//! Reads what a request asks for, and makes its plan from the operator's rules.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method, Request};
use plumbline_config::{CanonicalizeMode, Config, Mode, OnLoop, Plan, RequestFacts};
use tokio::time::Instant;

use super::{Arrival, Stage, passthrough};
use crate::api::{self, Api, Understood};
use crate::body::{self, Response};
use crate::exchange::Exchange;
use crate::shared::Shared;

/// A larger body takes over a millisecond to scan, which other streams would feel.
const LARGEST_BODY_READ_INLINE: usize = 1 << 20;

#[derive(Clone)]
pub struct Policy;

impl Stage<Arrival<Bytes>> for Policy {
    type Out = Exchange;

    async fn run(&self, arrival: Arrival<Bytes>) -> Result<Exchange, Response> {
        let (Arrival { shared, request, .. }, arrived) = (arrival, Instant::now());
        let api = api::of(request.method(), request.uri().path());
        let understood = match api {
            Some(api) => read(api, &shared, &request).await,
            None => None,
        };
        // The backend is the judge of a body that we can't read.
        let Some((api, understood)) = api.zip(understood) else {
            return Err(passthrough::forward(&shared, request.map(body::full)).await);
        };
        let plan =
            plan(&shared.config, &facts(request.uri().path(), request.headers(), &understood));
        Ok(Exchange::new(shared, arrived, request.into_parts().0, api, understood, plan))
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
    let understood = api::of(&Method::POST, route)?.read(headers, Bytes::copy_from_slice(body))?;
    let facts = facts(route, headers, &understood);
    Some((config.rules_met(&facts), plan(config, &facts)))
}

fn facts<'a>(
    route: &'a str,
    headers: &'a HeaderMap,
    Understood { asked, text, .. }: &'a Understood,
) -> RequestFacts<'a> {
    RequestFacts {
        model: &asked.model,
        route,
        headers: Some(headers),
        stream: asked.stream,
        images: asked.images,
        tools: asked.tools,
        temperature: asked.temperature.unwrap_or(1.0),
        prompt_bytes: text.len(),
    }
}

fn plan(config: &Config, facts: &RequestFacts) -> Plan {
    let mut plan = config.plan(facts);
    if config.mode == Mode::Observe {
        if plan.guard.on_loop != OnLoop::Off {
            plan.guard.on_loop = OnLoop::Observe;
        }
        (plan.guard.first_token_timeout, plan.guard.stall_timeout) = (None, None);
        if plan.canonicalize != CanonicalizeMode::Off {
            plan.canonicalize = CanonicalizeMode::Verify;
        }
    }
    plan
}

async fn read(
    api: &'static dyn Api,
    shared: &Arc<Shared>,
    request: &Request<Bytes>,
) -> Option<Understood> {
    let read = move |shared: &Shared, headers: &HeaderMap, body| {
        api.resolve(shared, headers, api.read(headers, body)?)
    };
    let body = request.body().clone();
    if body.len() <= LARGEST_BODY_READ_INLINE {
        return read(shared, request.headers(), body);
    }
    let (shared, headers) = (Arc::clone(shared), request.headers().clone());
    tokio::task::spawn_blocking(move || read(&shared, &headers, body)).await.ok()?
}
