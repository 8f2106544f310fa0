//! Backends that are really a Service, with sidecars like this one behind it.
//!
//! The Service may lead back here. So a request to it names its origin: that instance refuses it,
//! and any other only relays it. The origin guards the answer and counts it, once.

use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request};
use plumbline_net::body::{self};
use plumbline_net::client::{NewConnection, Received, SendError};

use super::Backend;

pub const ORIGIN: HeaderName = HeaderName::from_static("x-plumbline-rescue");
/// For health checks and probes, which any pod may answer, this one included.
pub const NOBODY: HeaderValue = HeaderValue::from_static("probe");
/// With two pods picked at random, one rescue in 65,536 finds no other than its own.
const MAX_TRIES: usize = 16;

pub static THIS_INSTANCE: LazyLock<HeaderValue> = LazyLock::new(|| fastrand::u64(..).into());

impl Backend {
    /// Sends a client's request whose body is at hand, so that a pool can be asked again.
    pub async fn forward_whole(
        &self,
        mut request: Request<Bytes>,
    ) -> Result<http::Response<Received>, SendError> {
        if !self.config.pool {
            return self.forward(request.map(body::full)).await;
        }
        request.headers_mut().insert(ORIGIN, THIS_INSTANCE.clone());
        for _ in 0..MAX_TRIES {
            let response = self.forward(request.clone().map(body::full)).await?;
            if !response.headers().contains_key(ORIGIN) {
                return Ok(response);
            }
            request.extensions_mut().insert(NewConnection);
        }
        Err(SendError::Refused("the pool has no other ready pod".into()))
    }

    pub(super) fn mark_own_call(&self, headers: &mut http::HeaderMap) {
        if self.config.pool {
            headers.insert(ORIGIN, NOBODY);
        }
    }
}
