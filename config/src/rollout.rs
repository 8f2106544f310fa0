//! How a canary earns its promotion.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::values::{self, Fraction};

/// How a canary earns its promotion.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Rollout {
    /// The canary's share of the requests at each step.
    pub steps: Vec<Fraction>,
    /// The least that a step lasts.
    #[serde(deserialize_with = "values::duration")]
    #[schemars(with = "String")]
    pub min_step: Duration,
}

impl Default for Rollout {
    fn default() -> Self {
        Self { steps: [0.01, 0.1, 0.5].map(Fraction).into(), min_step: Duration::from_secs(300) }
    }
}
