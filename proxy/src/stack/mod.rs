//! A request's way through the proxy, as a stack of tower layers.
//!
//! ```text
//! access → pool ─┬─ a guarded API: limits → policy → canonicalize → relay
//!                └─ anything else: relayed → passthrough
//! ```
//!
//! Both ways get their plan from `rules`.

mod access;
mod limits;
mod policy;
mod pool;
mod relayed;
mod rules;
mod stage;
mod traced;

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt};
use http::{HeaderValue, Request};
use hyper::body::Incoming;
use plumbline_config::Mode;
use plumbline_fleet::backend::pool::Marker;
use plumbline_net::body::{self, Response};
use plumbline_net::headers;
use plumbline_protocol::api::{self, Api};
use plumbline_protocol::routes;
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::Observer;
use plumbline_request::span::Span;
use tokio::time::Instant;
use tower::{Service, ServiceBuilder, ServiceExt};

pub use rules::{Explanation, explain};

use crate::state::{App, Configured};
use stage::{Stage, StageLayer};

/// A request, with the configuration that it keeps to its end.
struct Arrival<B> {
    app: Arc<App>,
    configured: Arc<Configured>,
    request: Request<B>,
    /// `None` unless its route is guarded.
    api: Option<&'static dyn Api>,
    /// Set by the `pool` stage, if it says that it came through a pool.
    marker: Option<Marker>,
    /// When its head had been read.
    at: Instant,
    span: Span,
}

impl<B> Arrival<B> {
    fn map<C>(self, convert: impl FnOnce(B) -> C) -> Arrival<C> {
        let Self { app, configured, request, api, marker, at, span } = self;
        Arrival { app, configured, request: request.map(convert), api, marker, at, span }
    }
}

/// A guarded request that has its plan.
struct Planned {
    configured: Arc<Configured>,
    /// Boxed, since it is large and each stage moves it.
    exchange: Box<Exchange>,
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
            let id = HeaderValue::try_from(&exchange.id);
            let mut response = configured.relay.answer(exchange.into(), observer).await;
            if let Ok(id) = id {
                response.headers_mut().entry(headers::REQUEST_ID).or_insert_with(|| id.clone());
                response.headers_mut().insert(headers::OUR_REQUEST_ID, id);
            }
            Ok(response)
        });
    let route = move |arrival: Arrival<Incoming>| {
        let Arrival { app, configured, api, marker, .. } = &arrival;
        // A peer guards and counts its own request.
        if !marker.is_some_and(|marker| marker.is_proven) {
            app.process.metrics.of_process().requests.count(api.map_or("other", |api| api.label()));
            if api.is_some() && configured.generation.config.mode != Mode::Bypass {
                return guarded.clone().oneshot(arrival).left_future();
            }
        }
        relayed::answer(arrival.map(body::boxed), None).map(Ok).boxed().right_future()
    };
    let routed = ServiceBuilder::new()
        .layer(StageLayer(access::Access))
        .layer(StageLayer(pool::Pool))
        .service_fn(route);
    tower::service_fn(move |request: Request<Incoming>| {
        let api = routes::api_of(request.method(), request.uri().path());
        let span = traced::begin(&request, api.is_some());
        let arrival = Arrival {
            app: Arc::clone(&app),
            configured: app.latest(),
            request,
            api,
            marker: None,
            at: Instant::now(),
            span: span.clone(),
        };
        routed
            .clone()
            .oneshot(arrival)
            .map_ok(move |response| traced::finish(span, api::reword(api, response)))
    })
}
