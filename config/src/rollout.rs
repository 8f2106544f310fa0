//! How a canary earns its promotion.

use std::time::Duration;

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::values::{self, Fraction};

/// How a canary earns its promotion.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Rollout {
    /// The canary's share of the requests at each step. One above 0.9 is taken as 0.9, since a
    /// comparison needs both groups.
    #[serde(deserialize_with = "steps")]
    pub steps: Vec<Fraction>,
    /// The least that a step lasts. Only time in which the canary can take requests counts.
    #[serde(deserialize_with = "values::duration")]
    #[schemars(with = "values::Time")]
    pub min_step: Duration,
    /// By how much a canary's rates may exceed the stable ones. 0.02 is two percentage points.
    pub margins: Margins,
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            steps: [0.01, 0.1, 0.5].map(Fraction).into(),
            min_step: Duration::from_secs(300),
            margins: Margins::default(),
        }
    }
}

/// By how much a canary's rates may exceed the stable ones. 0.02 is two percentage points.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Margins {
    /// For answers that loop.
    #[serde(deserialize_with = "margin")]
    pub loops: Fraction,
    /// For requests that fail or are refused.
    #[serde(deserialize_with = "margin")]
    pub errors: Fraction,
    /// For answers that hit the length limit.
    #[serde(deserialize_with = "margin")]
    pub length: Fraction,
    /// For prompts that differ from the canonical one.
    #[serde(deserialize_with = "margin")]
    pub prompts: Fraction,
    /// For samples that the reference finds wrong.
    #[serde(deserialize_with = "margin")]
    pub scores: Fraction,
    /// For broken answers, such as bad tool calls.
    #[serde(deserialize_with = "margin")]
    pub broken: Fraction,
    /// For the time to the first token, as a part of the stable one: 0.25 is a quarter longer.
    #[serde(deserialize_with = "slowdown")]
    pub first_token: f64,
    /// For the time between tokens, likewise.
    #[serde(deserialize_with = "slowdown")]
    pub between_tokens: f64,
}

impl Default for Margins {
    fn default() -> Self {
        let (narrow, wide) = (Fraction(0.02), Fraction(0.1));
        Self {
            loops: narrow,
            errors: narrow,
            length: wide,
            prompts: narrow,
            scores: wide,
            broken: narrow,
            first_token: 0.25,
            between_tokens: 0.25,
        }
    }
}

fn steps<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Fraction>, D::Error> {
    let steps = Vec::<Fraction>::deserialize(input)?;
    if steps.first().is_some_and(|first| first.0 > 0.0) && steps.is_sorted_by_key(|step| step.0) {
        Ok(steps)
    } else {
        Err(D::Error::custom("the steps must start above 0 and never fall, as in [0.01, 0.1, 0.5]"))
    }
}

fn margin<'de, D: Deserializer<'de>>(input: D) -> Result<Fraction, D::Error> {
    match Fraction::deserialize(input)? {
        Fraction(0.0) => Err(D::Error::custom("no amount of traffic proves a margin of 0")),
        margin => Ok(margin),
    }
}

fn slowdown<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    match f64::deserialize(input)? {
        part if part >= 0.0 => Ok(part),
        _ => Err(D::Error::custom(
            "a margin for time is 0 or more: 1 allows twice as long, and inf any",
        )),
    }
}
