//! A request's way through the proxy, as a stack of tower layers.
//!
//! ```text
//! access ─┬─ a guarded API: limits → policy → canonicalize → failover
//!         └─ anything else: passthrough
//! ```

mod access;
pub mod limits;
pub mod passthrough;
mod policy;
mod stage;

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt};
use http::Request;
use hyper::body::Incoming;
use plumbline_config::Mode;
use tokio::time::Instant;
use tower::{Service, ServiceBuilder, ServiceExt};

pub use policy::explain;
pub use stage::Stage;

use crate::api::{self, stored};
use crate::backend::pool;
use crate::body::{self, Response};
use crate::canonical::Canonicalize;
use crate::failover;
use crate::shared::{Current, Shared};
use stage::StageLayer;

/// A request, with the configuration that it keeps to its end.
pub struct Arrival<B> {
    pub shared: Arc<Shared>,
    pub request: Request<B>,
    /// When its head had been read.
    pub at: Instant,
}

pub fn service(
    current: Current,
) -> impl Service<Request<Incoming>, Response = Response, Error = Infallible, Future: Send> + Clone
{
    let guarded = ServiceBuilder::new()
        .layer(StageLayer(limits::Limits))
        .layer(StageLayer(policy::Policy))
        .layer(StageLayer(Canonicalize))
        .service_fn(|exchange| async { Ok(failover::answer(exchange).await) });

    let routed = ServiceBuilder::new()
        .map_request(move |request| Arrival { shared: current.get(), request, at: Instant::now() })
        .layer(StageLayer(access::Access))
        .service_fn(move |arrival: Arrival<Incoming>| {
            let Arrival { shared, request, .. } = &arrival;
            let is_from_pool = pool::is_from_pool(shared, request);
            if !is_from_pool {
                let api = api::of(request.method(), request.uri().path());
                shared.metrics.of_process().requests.count(api.map_or("other", |api| api.label()));
                if api.is_some() && shared.config.mode != Mode::Bypass {
                    return guarded.clone().oneshot(arrival).left_future();
                }
            }
            Box::pin(relay(arrival, is_from_pool)).right_future()
        });

    tower::service_fn(move |request: Request<Incoming>| {
        let api = api::of(request.method(), request.uri().path());
        routed.clone().oneshot(request).map_ok(move |response| api::reword(api, response))
    })
}

async fn relay(arrival: Arrival<Incoming>, is_from_pool: bool) -> Result<Response, Infallible> {
    let (shared, request) = (&arrival.shared, arrival.request.map(body::boxed));
    Ok(if is_from_pool {
        pool::receive(shared, request).await
    } else if stored::named_in(request.uri().path()).is_some() {
        stored::answer(shared, request).await
    } else {
        passthrough::forward(shared, request).await
    })
}
