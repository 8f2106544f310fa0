//! A request's way through the proxy, as a stack of tower layers.
//!
//! ```text
//! access ─┬─ a guarded API: limits → policy → canonicalize → relay
//!         └─ anything else: passthrough
//! ```

mod access;
mod limits;
mod policy;
mod pool;
mod stage;

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt};
use http::Request;
use hyper::body::Incoming;
use plumbline_config::Mode;
use plumbline_net::body::{self, Response};
use plumbline_protocol::api::{self, Api};
use plumbline_protocol::routes;
use plumbline_relay::{passthrough, stored};
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::Observer;
use tokio::time::Instant;
use tower::{Service, ServiceBuilder, ServiceExt};

pub use policy::explain;

use crate::state::{App, Configured};
use stage::{Stage, StageLayer};

/// A request, with the configuration that it keeps to its end.
struct Arrival<B> {
    app: Arc<App>,
    configured: Arc<Configured>,
    request: Request<B>,
    /// `None` unless its route is guarded.
    api: Option<&'static dyn Api>,
    /// When its head had been read.
    at: Instant,
}

/// A guarded request that has its plan.
struct Planned {
    configured: Arc<Configured>,
    exchange: Exchange,
    observer: Box<dyn Observer>,
}

#[derive(Clone)]
struct Canonicalize;

impl Stage<Planned> for Canonicalize {
    type Out = Planned;

    async fn run(&self, mut planned: Planned) -> Result<Planned, Response> {
        planned.exchange.canonicalize().await;
        Ok(planned)
    }
}

pub fn service(
    app: Arc<App>,
) -> impl Service<Request<Incoming>, Response = Response, Error = Infallible, Future: Send> + Clone
{
    let guarded = ServiceBuilder::new()
        .layer(StageLayer(limits::Limits))
        .layer(StageLayer(policy::Policy))
        .layer(StageLayer(Canonicalize))
        .service_fn(|Planned { configured, exchange, observer }| async move {
            Ok(configured.relay.answer(exchange, observer).await)
        });
    let routed = ServiceBuilder::new().layer(StageLayer(access::Access)).service_fn(
        move |arrival: Arrival<Incoming>| {
            let Arrival { app, configured, request, api, .. } = &arrival;
            let is_from_pool = pool::is_from_pool(&configured.generation, request);
            if !is_from_pool {
                app.process
                    .metrics
                    .of_process()
                    .requests
                    .count(api.map_or("other", |api| api.label()));
                if api.is_some() && configured.generation.config.mode != Mode::Bypass {
                    return guarded.clone().oneshot(arrival).left_future();
                }
            }
            Box::pin(relay_unread(arrival, is_from_pool)).right_future()
        },
    );
    tower::service_fn(move |request: Request<Incoming>| {
        let api = routes::api_of(request.method(), request.uri().path());
        let arrival = Arrival {
            app: Arc::clone(&app),
            configured: app.latest(),
            request,
            api,
            at: Instant::now(),
        };
        routed.clone().oneshot(arrival).map_ok(move |response| api::reword(api, response))
    })
}

async fn relay_unread(
    arrival: Arrival<Incoming>,
    is_from_pool: bool,
) -> Result<Response, Infallible> {
    let (generation, metrics) = (&arrival.configured.generation, &arrival.app.process.metrics);
    let request = arrival.request.map(body::boxed);
    Ok(if is_from_pool {
        pool::receive(generation, metrics, request).await
    } else if stored::named_in(request.uri().path()).is_some() {
        arrival.configured.relay.store.answer(generation, metrics, request).await
    } else {
        passthrough::forward(generation, metrics, request).await
    })
}
