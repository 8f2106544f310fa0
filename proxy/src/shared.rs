//! What all requests and background tasks of one proxy have in common.

use plumbline_config::{Config, Mode};

use crate::backend::{self, Backend, Fleet, HttpClient};
use crate::canonical::{Model, Verifier};
use crate::failover::RetryBudget;
use crate::incidents::Incidents;
use crate::metrics::Metrics;
use crate::shadow::Shadow;

/// Why the proxy or a check could not start.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

impl Error {
    pub(crate) fn from_cause(cause: impl std::error::Error) -> Self {
        Self(backend::describe(&cause))
    }
}

pub struct Shared {
    pub config: Config,
    pub fleet: Fleet,
    pub model: Option<Model>,
    pub metrics: Metrics,
    pub budget: RetryBudget,
    pub verifier: Verifier,
    pub shadow: Shadow,
    pub incidents: Incidents,
}

impl Shared {
    /// Loads the model's tokenizer files, and contacts no backend.
    pub async fn new(config: Config) -> Result<Self, Error> {
        let model = match config.model.clone().filter(|_| config.mode != Mode::Bypass) {
            Some(model) => {
                let loading = tokio::task::spawn_blocking(move || Model::load(&model));
                let loaded = loading.await.map_err(Error::from_cause)?;
                Some(loaded.map_err(|error| Error::from_cause(&*error))?)
            }
            None => None,
        };
        let client = HttpClient::new().map_err(Error::from_cause)?;
        Ok(Self {
            fleet: Fleet::new(&config, &client).ok_or(Error("no backend serves".into()))?,
            metrics: Metrics::new().map_err(Error::from_cause)?,
            budget: RetryBudget::new(&config.guard),
            verifier: Verifier::new(),
            shadow: Shadow::new(&config, client, model.is_some()),
            incidents: Incidents::new(&config),
            model,
            config,
        })
    }

    /// Whether `name` means the configured model, rather than an adapter or another model.
    pub fn is_our_model(&self, name: &str) -> bool {
        let declared = self.config.model.as_ref().is_some_and(|model| {
            model.source == name || model.names.iter().any(|other| other == name)
        });
        declared || self.fleet.home().is_base_name(name)
    }

    /// What to call the model in a request of our own to `backend`.
    pub fn name_at(&self, backend: &Backend) -> String {
        let profile = backend.profile();
        let source = self.config.model.as_ref().map(|model| &model.source);
        backend
            .config
            .model
            .as_ref()
            .or(profile.base_names.first())
            .or(source)
            .cloned()
            .unwrap_or_default()
    }

    pub fn model_revision(&self) -> Option<&str> {
        self.model.as_ref()?.revision.as_deref()
    }
}
