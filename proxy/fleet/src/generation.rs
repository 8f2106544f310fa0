//! One generation of the configuration. A request keeps the one that it began with.

use std::sync::Arc;

use plumbline_config::Config;
use plumbline_net::error::Error;

use crate::backend::Backend;
use crate::model::Model;
use crate::ranking::Fleet;

pub struct Generation {
    pub config: Arc<Config>,
    pub fleet: Fleet,
    pub model: Option<Arc<Model>>,
}

impl Generation {
    /// Its backends keep what is known of them in `before`. It contacts none.
    pub fn new(
        config: Arc<Config>,
        model: Option<Arc<Model>>,
        before: Option<&Self>,
    ) -> Result<Self, Error> {
        Ok(Self { fleet: Fleet::new(&config, before.map(|before| &before.fleet))?, model, config })
    }

    /// Whether `name` means the configured model, rather than an adapter or another model.
    pub fn is_our_model(&self, name: &str) -> bool {
        let declared = self.config.model.as_ref().is_some_and(|model| {
            model.source == name || model.names.iter().any(|other| other == name)
        });
        declared
            || self.fleet.written_for().is_base_name(name)
            || self.fleet.primary().is_base_name(name)
    }

    /// Whether a backend's alias may replace `name`. An alias names the guarded model, so a request
    /// for another model keeps its name, and its 404.
    pub fn may_use_alias(&self, name: &str) -> bool {
        let first = self.fleet.written_for();
        let profile = first.profile();
        let name_is_unknown = self.config.model.is_none()
            && (first.config.model.is_some() || profile.base_names.is_empty());
        !profile.adapters.iter().any(|adapter| adapter == name)
            && (name_is_unknown || name.is_empty() || self.is_our_model(name))
    }

    /// What to call the model in a request of our own to `backend`.
    pub fn name_at(&self, backend: &Backend) -> String {
        let profile = backend.profile();
        let source = self.config.model.as_ref().map(|model| &model.source);
        let name = backend.config.model.as_ref().or(profile.base_names.first()).or(source);
        name.cloned().unwrap_or_default()
    }

    pub fn model_revision(&self) -> Option<&str> {
        self.model.as_ref()?.revision.as_deref()
    }
}
