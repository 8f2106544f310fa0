//! A request's way through the proxy, as a stack of tower layers.
//!
//! ```text
//! access ─┬─ chat completions: limits → policy → canonicalize → failover
//!         └─ anything else:    passthrough
//! ```

mod access;
mod limits;
pub mod passthrough;
mod policy;
mod stage;

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::future::Either;
use http::{Method, Request};
use hyper::body::Incoming;
use plumbline_config::Mode;
use tower::{Service, ServiceBuilder, ServiceExt};

pub use stage::Stage;

use crate::body::{self, Response};
use crate::canonical::Canonicalize;
use crate::failover;
use crate::shared::Shared;
use stage::StageLayer;

pub fn service(
    shared: Arc<Shared>,
) -> impl Service<Request<Incoming>, Response = Response, Error = Infallible, Future: Send> + Clone
{
    let chat = ServiceBuilder::new()
        .layer(StageLayer(limits::Limits))
        .layer(StageLayer(policy::Policy(Arc::clone(&shared))))
        .layer(StageLayer(Canonicalize))
        .service_fn(|exchange| async { Ok(failover::answer(exchange).await) });

    ServiceBuilder::new().layer(StageLayer(access::Access(Arc::clone(&shared)))).service_fn(
        move |request: Request<Incoming>| {
            let is_chat = is_chat(&request);
            shared.metrics.requests.count([if is_chat { "chat" } else { "other" }]);
            if is_chat && shared.config.mode != Mode::Bypass {
                return Either::Left(chat.clone().oneshot(request));
            }
            let shared = Arc::clone(&shared);
            Either::Right(async move {
                Ok(passthrough::forward(&shared, request.map(body::boxed)).await)
            })
        },
    )
}

fn is_chat<B>(request: &Request<B>) -> bool {
    request.method() == Method::POST
        && matches!(request.uri().path(), "/v1/chat/completions" | "/chat/completions")
}
