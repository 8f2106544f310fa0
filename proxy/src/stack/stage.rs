//! Makes a tower layer of a step that either hands a request on or answers it.

use std::convert::Infallible;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use plumbline_net::body::Response;
use tower::{Layer, Service, ServiceExt};

/// One step on a request's way.
pub trait Stage<In>: Clone + Send + Sync + 'static {
    type Out: Send;

    /// The input of the next stage, or the response that ends the request here.
    fn run(&self, input: In) -> impl Future<Output = Result<Self::Out, Response>> + Send;
}

pub struct StageLayer<T>(pub T);

impl<T: Clone, S> Layer<S> for StageLayer<T> {
    type Service = Staged<T, S>;

    fn layer(&self, inner: S) -> Self::Service {
        Staged { stage: self.0.clone(), inner }
    }
}

#[derive(Clone)]
pub struct Staged<T, S> {
    stage: T,
    inner: S,
}

impl<T, S, In> Service<In> for Staged<T, S>
where
    In: Send + 'static,
    T: Stage<In>,
    S: Service<T::Out, Response = Response, Error = Infallible> + Clone + Send + 'static,
    S::Future: Send,
{
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    /// Always ready: the inner service is asked only once the stage has let the request through.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, input: In) -> Self::Future {
        let Self { stage, mut inner } = self.clone();
        Box::pin(async move {
            let next = match stage.run(input).await {
                Ok(next) => next,
                Err(response) => return Ok(response),
            };
            // `oneshot` would copy the inner future, which is large.
            inner.ready().await?.call(next).await
        })
    }
}
