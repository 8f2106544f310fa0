//! Finds the backends for a request that is not guarded. The rules confine it all the same.

use std::sync::Arc;

use http::Request;
use http::header::UPGRADE;
use http_body::Body as _;
use plumbline_config::{Mode, Plan};
use plumbline_fleet::backend::Backend;
use plumbline_fleet::backend::pool::Origin;
use plumbline_fleet::generation::Generation;
use plumbline_net::body::{Body, Response};
use plumbline_net::client::SendError;
use plumbline_net::offload::offload;
use plumbline_protocol::facts::BodyFacts;
use plumbline_protocol::routes::{Affinity, Route};
use plumbline_relay::passthrough::{Failure, Passthrough};

use super::rules::{self, Forbidden, Reading};
use super::{Arrival, pool};

/// It may have its `plan` already.
pub async fn answer(arrival: Arrival<Body>, plan: Option<Plan>) -> Response {
    let (origin, generation) =
        (arrival.marker.map(|marker| marker.origin), Arc::clone(&arrival.configured.generation));
    let metrics = Arc::clone(&arrival.app.process.metrics);
    match relay(arrival, plan).await {
        Ok(response) => response,
        // Nothing was sent, so the pool's next pod can have it.
        Err(Failure::Backend(SendError::Refused(_))) if origin == Some(Origin::OtherInstance) => {
            pool::try_another_pod()
        }
        Err(failure) => failure.into_response(&generation.config.limits, &metrics),
    }
}

async fn relay(arrival: Arrival<Body>, plan: Option<Plan>) -> Result<Response, Failure> {
    let Arrival { app, configured, mut request, marker, .. } = arrival;
    let (generation, store) = (&*configured.generation, &configured.relay.store);
    let route = Route::new(request.method(), request.uri().path());
    let (memory, metrics, mode) =
        (&app.process.memory, &*app.process.metrics, generation.config.mode);
    let passthrough = Passthrough { memory, metrics, generation, route: &route, mode };

    let planned = match plan {
        Some(plan) => Ok(plan),
        None => {
            let reading = read(&passthrough, &mut request).await?;
            rules::plan(generation, metrics, route.path(), request.headers(), &reading, marker)
        }
    };
    let plan = match planned {
        Ok(plan) => plan,
        Err(forbidden) => return Ok(forbidden.into_response()),
    };
    let passthrough = Passthrough { mode: plan.mode, ..passthrough };
    let Some((id, rest)) = route.stored_response() else {
        return passthrough.forward(&backends_for(generation, &plan, &route), request).await;
    };

    let backend = store.backend_with(&generation.fleet, id);
    let backend = backend.or_else(|| generation.fleet.state_holder(&plan)).filter(|backend| {
        // Without a body, nothing shows which rules the request that made the response met.
        plan.allows(backend.name())
            || (marker.is_none()
                && is_bodiless(&request)
                && generation.config.may_allow(route.path(), request.headers(), backend.name()))
    });
    let forward = async |request| match backend {
        Some(backend) => passthrough.forward(std::slice::from_ref(backend), request).await,
        None => Ok(Forbidden::StoredElsewhere.into_response()),
    };
    let Some(kept) = store.answer(request.method(), request.headers(), id, rest) else {
        return forward(request).await;
    };
    // The backend may have its own version, of the answer before it was cut.
    if !request.method().is_safe() {
        let _ = forward(request).await;
    }
    Ok(kept)
}

/// What follows an upgrade may hold anything.
fn is_bodiless(request: &Request<Body>) -> bool {
    request.body().is_end_stream() && !request.headers().contains_key(UPGRADE)
}

/// Reads the body only if a rule needs it.
async fn read(
    passthrough: &Passthrough<'_>,
    request: &mut Request<Body>,
) -> Result<Reading, Failure> {
    if is_bodiless(request) {
        return Ok(Reading::Full(BodyFacts::none()));
    }
    let is_needed = passthrough.generation.config.confines_by_body()
        && passthrough.route.has_known_body()
        && !request.headers().contains_key(UPGRADE);
    if !is_needed {
        return Ok(Reading::Unread);
    }
    let Some(body) = passthrough.hold(request.body_mut()).await? else {
        return Ok(Reading::Unread);
    };
    let (route, headers) = (passthrough.route.clone(), request.headers().clone());
    Ok(offload(body.len(), move || Reading::of_relayed(&route, &headers, body)).await)
}

/// In the order in which they are tried.
fn backends_for(generation: &Generation, plan: &Plan, route: &Route) -> Vec<Arc<Backend>> {
    let (fleet, affinity) = (&generation.fleet, route.affinity());
    if plan.mode == Mode::Guard {
        return fleet.for_relaying(plan, affinity);
    }
    // These modes retry nothing, and leave generating to the backend that would have it without us.
    let chosen = match (route.api(), affinity) {
        (Some(_), Affinity::None) => fleet.for_observing(plan, None),
        (Some(_), _) => fleet.state_holder(plan).cloned(),
        (None, _) => fleet.for_relaying(plan, affinity).into_iter().next(),
    };
    // A pool that seems up may have no pod but this one, and then it was never a choice.
    let is_pool = chosen.as_ref().is_some_and(|backend| backend.config.pool);
    let is_usable = |it: &&Arc<Backend>| is_pool && !it.config.pool && it.health().is_up();
    let own = fleet.serving().filter(is_usable).find(|backend| plan.allows(backend.name()));
    chosen.into_iter().chain(own.cloned()).collect()
}
