//! Backends that are really a Service, with sidecars like this one behind it.
//!
//! The Service may lead back here. So a request to it is marked with its origin: that instance
//! refuses it, and no other sends it on to a pool. Anyone can write such a marker, so it lifts the
//! guard and the limits only if the `pool_token` follows it. Both are in one header, which every
//! release removes before its engine could see it.

use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request};
use plumbline_common::key;
use plumbline_config::Secret;
use plumbline_net::body::{self, Body};
use plumbline_net::client::{NewConnection, Received, SendError};

use super::Backend;

/// In a request, `ORIGIN` or `ORIGIN TOKEN`. In a response, it asks the sender to try another pod.
pub const MARKER: HeaderName = HeaderName::from_static("x-plumbline-rescue");
/// For health checks and probes, which any pod may answer, this one included.
const NOBODY: &str = "probe";
/// With two pods picked at random, one rescue in 65,536 finds no other than its own.
const MAX_TRIES: usize = 16;

static THIS_INSTANCE: LazyLock<String> = LazyLock::new(|| fastrand::u64(..).to_string());

/// What a request says of having come through a pool.
#[derive(Clone, Copy)]
pub struct Marker {
    pub origin: Origin,
    /// Whether it came with this proxy's `pool_token`.
    pub is_proven: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Probe,
    ThisInstance,
    OtherInstance,
}

impl Marker {
    /// Removes it from a request, so that no rule, log or backend sees the token.
    pub fn take(headers: &mut HeaderMap, token: Option<&Secret>) -> Option<Self> {
        let value = headers.remove(MARKER)?;
        let mut words = value.as_bytes().splitn(2, |&byte| byte == b' ');
        let origin = match words.next() {
            Some(name) if name == NOBODY.as_bytes() => Origin::Probe,
            Some(name) if name == THIS_INSTANCE.as_bytes() => Origin::ThisInstance,
            _ => Origin::OtherInstance,
        };
        Some(Self { origin, is_proven: key::is_accepted(words.next(), token.map(Secret::expose)) })
    }
}

impl Backend {
    /// Sends a client's request whose body is at hand, so that a pool can be asked again.
    pub async fn forward_whole(
        &self,
        mut request: Request<Bytes>,
    ) -> Result<http::Response<Received>, SendError> {
        if !self.config.pool {
            return self.forward(request.map(body::full)).await;
        }
        self.mark(request.headers_mut(), &THIS_INSTANCE);
        for _ in 0..MAX_TRIES {
            let response = self.forward(request.clone().map(body::full)).await?;
            if !response.headers().contains_key(MARKER) {
                return Ok(response);
            }
            request.extensions_mut().insert(NewConnection);
        }
        Err(no_other_pod())
    }

    /// Sends a client's request whose body is still arriving, so a pool gets one try.
    pub async fn forward_streamed(
        &self,
        mut request: Request<Body>,
    ) -> Result<http::Response<Received>, SendError> {
        self.mark(request.headers_mut(), &THIS_INSTANCE);
        let response = self.forward(request).await?;
        let is_declined = self.config.pool && response.headers().contains_key(MARKER);
        if is_declined { Err(no_other_pod()) } else { Ok(response) }
    }

    pub(super) fn mark_own_call(&self, headers: &mut HeaderMap) {
        self.mark(headers, NOBODY);
    }

    fn mark(&self, headers: &mut HeaderMap, origin: &str) {
        if !self.config.pool {
            return;
        }
        let text = match &self.pool_token {
            Some(token) => format!("{origin} {}", token.expose()),
            None => origin.to_owned(),
        };
        if let Ok(mut value) = HeaderValue::try_from(text) {
            value.set_sensitive(true);
            headers.insert(MARKER, value);
        }
    }
}

fn no_other_pod() -> SendError {
    SendError::Refused("the pool has no other ready pod".into())
}
