//! How much the proxy takes in, and how it stops.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::values;

/// How much the proxy takes in.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// The largest body of a guarded request.
    #[serde(deserialize_with = "values::size")]
    #[schemars(with = "String")]
    pub body_size: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { body_size: 256 << 20 }
    }
}

/// What follows SIGTERM.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Shutdown {
    /// How long open requests get to finish.
    #[serde(deserialize_with = "values::duration")]
    #[schemars(with = "String")]
    pub deadline: Duration,
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { deadline: Duration::from_secs(25) }
    }
}
