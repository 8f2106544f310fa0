//! Gives a canary a growing share of the requests, and promotes it or rolls it back.

use plumbline_config::{Config, Plan};

use crate::shared::{Current, Shared};

/// What one backend made of a request, before any rescue.
#[derive(Clone, Copy, Default)]
pub struct FirstAttempt {
    pub looped: bool,
    pub failed: bool,
    pub hit_length: bool,
}

impl FirstAttempt {
    /// The worst that happened.
    pub fn name(self) -> &'static str {
        match self {
            Self { looped: true, .. } => "loop",
            Self { failed: true, .. } => "error",
            Self { hit_length: true, .. } => "length",
            _ => "ok",
        }
    }
}

/// One request's part in the comparison.
pub struct Ticket;

impl Ticket {
    pub fn draw(_shared: &Shared, _plan: &Plan) -> Self {
        Self
    }

    pub fn first_attempt(&self, _attempt: FirstAttempt) {}
}

/// The rollout's state, which outlives reloads.
pub struct Rollout;

impl Rollout {
    pub fn new(_config: &Config) -> Self {
        Self
    }

    /// Takes in a configuration, before any request sees it.
    pub fn adopt(&self, _shared: &Shared) {}
}

/// Moves the rollout along, for ever.
pub async fn run(_current: Current) {}
