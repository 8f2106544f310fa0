//! Reads what a request asks for, and makes its plan from the operator's rules.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method, Request};
use plumbline_config::{CanonicalizeMode, Config, Mode, OnLoop, Plan, RequestFacts};
use plumbline_fleet::backend::Backend;
use plumbline_net::body::{self, Response};
use plumbline_net::offload::{is_large, offload};
use plumbline_protocol::api::Api;
use plumbline_protocol::request::ParsedRequest;
use plumbline_protocol::routes;
use plumbline_relay::passthrough;
use plumbline_request::exchange::{Exchange, Placement};
use tokio::time::Instant;

use super::{Arrival, Planned, Stage};
use crate::state::Configured;

#[derive(Clone)]
pub struct Policy;

impl Stage<Arrival<Bytes>> for Policy {
    type Out = Planned;

    async fn run(&self, arrival: Arrival<Bytes>) -> Result<Planned, Response> {
        let (Arrival { app, configured, request, api, .. }, arrived) = (arrival, Instant::now());
        let generation = Arc::clone(&configured.generation);
        let read = match api {
            Some(api) => read(api, &configured, &request).await,
            None => None,
        };
        // The backend is the judge of a body that we can't read.
        let Some((api, (parsed, pinned_to))) = api.zip(read) else {
            return Err(passthrough::forward(
                &generation,
                &app.process.metrics,
                request.map(body::full),
            )
            .await);
        };
        let plan =
            plan(&generation.config, &facts(request.uri().path(), request.headers(), &parsed));
        let (process, head) = (Arc::clone(&app.process), request.into_parts().0);
        let mut exchange = Exchange::new(process, generation, arrived, head, api, parsed, plan);
        exchange.placement = pinned_to.map_or(Placement::Any, Placement::Pinned);
        let observer = app.auditor.observe(&configured.audit, &mut exchange);
        Ok(Planned { configured, exchange, observer })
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
    let parsed =
        routes::api_of(&Method::POST, route)?.read(headers, Bytes::copy_from_slice(body))?;
    let facts = facts(route, headers, &parsed);
    Some((config.rules_met(&facts), plan(config, &facts)))
}

fn facts<'a>(
    route: &'a str,
    headers: &'a HeaderMap,
    ParsedRequest { info, text, .. }: &'a ParsedRequest,
) -> RequestFacts<'a> {
    RequestFacts {
        model: &info.model,
        route,
        headers: Some(headers),
        stream: info.stream,
        images: info.images,
        tools: info.tools,
        temperature: info.temperature.unwrap_or(1.0),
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

/// Also gives the backend that has the stored state that the request refers to.
async fn read(
    api: &'static dyn Api,
    configured: &Arc<Configured>,
    request: &Request<Bytes>,
) -> Option<(ParsedRequest, Option<Arc<Backend>>)> {
    let read = move |configured: &Configured, headers: &HeaderMap, body| {
        let parsed = api.read(headers, body)?;
        if api.refers_to_stored_responses() {
            configured.relay.store.resolve(&configured.generation, headers, parsed)
        } else {
            Some((parsed, None))
        }
    };
    let body = request.body().clone();
    if !is_large(body.len()) {
        return read(configured, request.headers(), body);
    }
    let (configured, headers) = (Arc::clone(configured), request.headers().clone());
    offload(body.len(), move || read(&configured, &headers, body)).await
}
