//! How much the proxy takes in, and how it stops.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::values;

/// How much the proxy takes in, and how long it waits for a client.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// The most client connections at once. Each open HTTP/2 stream counts as one more.
    pub connections: usize,
    /// The largest body of a guarded request.
    #[serde(deserialize_with = "values::size")]
    #[schemars(with = "values::Size")]
    pub body_size: u64,
    /// The most that requests' bodies, and whole answers on their way out, hold in memory together.
    #[serde(deserialize_with = "values::size")]
    #[schemars(with = "values::Size")]
    pub buffered_size: u64,
    /// How deep the JSON of a guarded request may nest.
    pub json_depth: usize,
    /// The largest event in a backend's stream.
    #[serde(deserialize_with = "values::size")]
    #[schemars(with = "values::Size")]
    pub event_size: u64,
    /// How long a TLS handshake may take, and a request's headers from their first byte.
    #[serde(deserialize_with = "values::duration")]
    #[schemars(with = "values::Time")]
    pub header_timeout: Duration,
    /// How long a body that is held in memory may take, and how long any other may pause.
    #[serde(deserialize_with = "values::duration")]
    #[schemars(with = "values::Time")]
    pub body_timeout: Duration,
    /// How long a client may leave a response unread.
    #[serde(deserialize_with = "values::duration")]
    #[schemars(with = "values::Time")]
    pub send_timeout: Duration,
    /// How long a client's connection is kept with no request on it. Keep it above your load
    /// balancer's.
    #[serde(deserialize_with = "values::duration")]
    #[schemars(with = "values::Time")]
    pub idle_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 50_000,
            body_size: 256 << 20,
            buffered_size: 2 << 30,
            json_depth: 512,
            event_size: 16 << 20,
            header_timeout: Duration::from_secs(30),
            body_timeout: Duration::from_secs(300),
            send_timeout: Duration::from_secs(300),
            idle_timeout: Duration::from_secs(90),
        }
    }
}

impl Limits {
    pub(crate) fn validate(&self) -> Result<(), String> {
        let zeros = [
            ("connections", self.connections == 0),
            ("body_size", self.body_size == 0),
            ("buffered_size", self.buffered_size == 0),
            ("json_depth", self.json_depth == 0),
            ("event_size", self.event_size == 0),
            ("header_timeout", self.header_timeout.is_zero()),
            ("body_timeout", self.body_timeout.is_zero()),
            ("send_timeout", self.send_timeout.is_zero()),
            ("idle_timeout", self.idle_timeout.is_zero()),
        ];
        match zeros.iter().find(|(_, is_zero)| *is_zero) {
            Some((key, _)) => {
                Err(format!("limits.{key} must be above 0, which doesn't mean unlimited"))
            }
            None => Ok(()),
        }
    }
}

/// What follows SIGTERM.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Shutdown {
    /// How long new requests are still taken after `/readyz` has begun to fail. SIGINT skips it.
    #[serde(deserialize_with = "values::duration")]
    #[schemars(with = "values::Time")]
    pub delay: Duration,
    /// How long open requests then get to finish.
    #[serde(deserialize_with = "values::duration")]
    #[schemars(with = "values::Time")]
    pub timeout: Duration,
}

impl Default for Shutdown {
    /// Together, within the 30 s that Kubernetes allows by default.
    fn default() -> Self {
        Self { delay: Duration::from_secs(5), timeout: Duration::from_secs(24) }
    }
}
