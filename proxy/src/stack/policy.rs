//! Reads what a guarded request asks for, and makes its plan.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use plumbline_config::{Mode, Plan};
use plumbline_fleet::generation::Generation;
use plumbline_net::body::{self, Response};
use plumbline_net::listener::Limit;
use plumbline_net::offload::{is_large, offload};
use plumbline_protocol::api::Api;
use plumbline_protocol::request::ParsedRequest;
use plumbline_relay::stored::{History, Needs};
use plumbline_request::exchange::{Exchange, Placement};
use tokio::time::Instant;

use super::rules::{self, Forbidden, Reading};
use super::{Arrival, Planned, Stage, relayed};
use crate::state::Configured;

#[derive(Clone)]
pub struct Policy;

impl Stage<Arrival<Bytes>> for Policy {
    type Out = Planned;

    async fn run(&self, arrival: Arrival<Bytes>) -> Result<Planned, Response> {
        let arrived = Instant::now();
        let read = match arrival.api {
            Some(api) => read(api, &arrival).await?.map(|read| (api, read)),
            None => None,
        };
        // The backend is the judge of a body that we can't read.
        let Some((api, Read { parsed, reading, needs })) = read else {
            return Err(Box::pin(relayed::answer(arrival.map(body::full), None)).await);
        };
        let (generation, request) = (Arc::clone(&arrival.configured.generation), &arrival.request);
        let (metrics, path) = (&arrival.app.process.metrics, request.uri().path());
        let plan =
            rules::plan(&generation, metrics, path, request.headers(), &reading, arrival.marker)
                .map_err(Forbidden::into_response)?;
        if plan.mode == Mode::Bypass {
            return Err(Box::pin(relayed::answer(arrival.map(body::full), Some(plan))).await);
        }
        let Arrival { app, configured, request, span, .. } = arrival;
        let head = request.into_parts().0;
        let placement = place(&configured, &plan, &needs).map_err(Forbidden::into_response)?;
        let process = Arc::clone(&app.process);
        let mut exchange =
            Box::new(Exchange::new(process, generation, arrived, head, api, parsed, plan));
        exchange.placement = placement;
        if span.is_on() {
            exchange.set_span(span);
        }
        let observer = app.auditor.observe(&configured.audit, &mut exchange);
        Ok(Planned { configured, exchange, observer })
    }
}

struct Read {
    parsed: ParsedRequest,
    reading: Reading,
    needs: Needs,
}

impl Read {
    fn new(generation: &Generation, parsed: ParsedRequest, needs: Needs) -> Self {
        Self { reading: Reading::of_guarded(&generation.config, &parsed), parsed, needs }
    }
}

/// Parses a request, with the history that the proxy keeps for it written in.
async fn read(api: &'static dyn Api, arrival: &Arrival<Bytes>) -> Result<Option<Read>, Response> {
    let Arrival { app, configured, request, .. } = arrival;
    let (body, size) = (request.body().clone(), request.body().len());
    let parsed = if is_large(size) {
        let (configured, headers) = (Arc::clone(configured), request.headers().clone());
        offload(size, move || parse(api, &configured, &headers, body)).await
    } else {
        parse(api, configured, request.headers(), body)
    };
    let (read, history) = match parsed {
        Some((read, Some(history))) => (read, history),
        other => return Ok(other.map(|(read, _)| read)),
    };

    let generation = Arc::clone(&configured.generation);
    let (limits, mut reservation) = (generation.config.limits, app.process.memory.reserve());
    if !reservation.grow(history.size() as u64, limits.buffered_size) {
        app.process.metrics.refusals.count([Limit::BufferedSize.name()]);
        return Err(Limit::BufferedSize.response(&limits));
    }
    // The new body takes the place of the client's, whose part of the budget is about to be freed.
    reservation.force(size);
    let total = size + history.size();
    let write = move || {
        let (parsed, needs) = history.write_into(read.parsed, reservation)?;
        Some(Read::new(&generation, parsed, needs))
    };
    Ok(offload(total, write).await)
}

fn parse(
    api: &dyn Api,
    configured: &Configured,
    headers: &HeaderMap,
    body: Bytes,
) -> Option<(Read, Option<History>)> {
    let parsed = api.read(headers, body)?;
    let (needs, history) = match parsed.original_json() {
        Some(json) if api.refers_to_stored_responses() => {
            configured.relay.store.look_up(headers, json)
        }
        _ => (Needs::Nothing, None),
    };
    Some((Read::new(&configured.generation, parsed, needs), history))
}

/// Ties a request to the backend that has the state that it refers to.
fn place(configured: &Configured, plan: &Plan, needs: &Needs) -> Result<Placement, Forbidden> {
    let fleet = &configured.generation.fleet;
    let known = match needs {
        Needs::Nothing => return Ok(Placement::Any),
        Needs::Id(id) => configured.relay.store.backend_with(fleet, id),
        Needs::OtherState => None,
    };
    let backend = known.or_else(|| fleet.state_holder(plan)).filter(|it| plan.allows(it.name()));
    backend.cloned().map(Placement::Pinned).ok_or(Forbidden::StoredElsewhere)
}
