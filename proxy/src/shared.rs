//! What all requests and background tasks of one proxy have in common.

use plumbline_config::Config;

use crate::backend::Fleet;
use crate::canonical::{Model, Verifier};
use crate::failover::RetryBudget;
use crate::metrics::Metrics;
use crate::shadow::Shadow;

pub struct Shared {
    pub config: Config,
    pub fleet: Fleet,
    pub model: Option<Model>,
    pub metrics: Metrics,
    pub budget: RetryBudget,
    pub verifier: Verifier,
    pub shadow: Shadow,
}

impl Shared {
    /// Whether `name` means the configured model, rather than an adapter or another model.
    pub fn is_our_model(&self, name: &str) -> bool {
        let declared = self.config.model.as_ref().is_some_and(|model| {
            model.source == name || model.names.iter().any(|other| other == name)
        });
        declared || self.fleet.home().is_base_name(name)
    }
}
