//! What all requests and background tasks of one proxy have in common.

use std::sync::Arc;

use arc_swap::ArcSwap;
use plumbline_config::{Config, Mode};
use tokio::sync::{Mutex, MutexGuard, Notify, watch};

use crate::api::Stored;
use crate::backend::{self, Backend, Fleet};
use crate::canonical::{Model, Verifier};
use crate::failover::RetryBudget;
use crate::incidents::Incidents;
use crate::listener::{Budget, Lifecycle};
use crate::metrics::Metrics;
use crate::rollout::Rollout;
use crate::shadow::Shadow;
use crate::tls::Acceptor;

/// Why the proxy or a check could not start.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

impl Error {
    pub(crate) fn from_cause(cause: impl std::error::Error) -> Self {
        Self(backend::describe(&cause))
    }
}

/// The latest [`Shared`].
#[derive(Clone)]
pub struct Current(Arc<(ArcSwap<Shared>, Notify, Mutex<()>)>);

impl Current {
    pub fn new(shared: Shared) -> Self {
        shared.rollout.adopt(&shared);
        Self(Arc::new((ArcSwap::from_pointee(shared), Notify::new(), Mutex::new(()))))
    }

    pub fn get(&self) -> Arc<Shared> {
        self.0.0.load_full()
    }

    /// Held from reading the latest to setting its successor, so that no change undoes another.
    pub async fn turn_to_change(&self) -> MutexGuard<'_, ()> {
        self.0.2.lock().await
    }

    pub fn set(&self, shared: Shared) {
        shared.rollout.adopt(&shared);
        self.0.0.store(Arc::new(shared));
        self.0.1.notify_waiters();
    }

    /// Returns once `shared` is no longer the latest.
    pub async fn replaced(&self, shared: &Arc<Shared>) {
        let notified = self.0.1.notified();
        if Arc::ptr_eq(shared, &self.get()) {
            notified.await;
        }
    }

    /// A backend as it is configured now. `None` once a reload has removed it.
    pub fn backend(&self, id: usize) -> Option<(Arc<Shared>, Arc<Backend>)> {
        let shared = self.get();
        let backend = Arc::clone(shared.fleet.all().iter().find(|backend| backend.id == id)?);
        Some((shared, backend))
    }
}

/// One configuration, with all that serves it. What is in an `Arc` can outlive a reload.
pub struct Shared {
    pub config: Arc<Config>,
    pub fleet: Fleet,
    pub model: Option<Arc<Model>>,
    /// Whether a deferred model has been tried in vain.
    pub model_failed: watch::Sender<bool>,
    pub metrics: Arc<Metrics>,
    pub budget: Arc<RetryBudget>,
    pub verifier: Arc<Verifier>,
    pub shadow: Arc<Shadow>,
    pub incidents: Arc<Incidents>,
    pub rollout: Arc<Rollout>,
    pub lifecycle: Arc<Lifecycle>,
    pub buffered: Arc<Budget>,
    pub tls: Option<Acceptor>,
    pub stored: Arc<Stored>,
}

impl Shared {
    /// Loads the model's tokenizer files, and contacts no backend.
    pub async fn new(config: Config) -> Result<Self, Error> {
        let model = model_for_now(&config, None).await?;
        let metrics = Metrics::new().map_err(Error::from_cause)?;
        metrics.config_valid.set([], 1);
        Ok(Self {
            fleet: Fleet::new(&config, None)?,
            metrics: Arc::new(metrics),
            budget: Arc::new(RetryBudget::new(&config.guard)),
            verifier: Arc::new(Verifier::new()),
            shadow: Arc::new(Shadow::new(&config)?),
            incidents: Arc::new(Incidents::new(&config)),
            rollout: Arc::new(Rollout::new(&config)),
            lifecycle: Arc::default(),
            buffered: Arc::default(),
            tls: Acceptor::of(&config, None)?,
            stored: Arc::default(),
            model,
            model_failed: watch::Sender::default(),
            config: Arc::new(config),
        })
    }

    /// What takes over at a reload. It keeps all that the new configuration leaves as it was.
    pub async fn successor(&self, config: Arc<Config>) -> Result<Self, Error> {
        let budget = |config: &Config| (config.guard.retry_budget, config.guard.retry_burst);
        Ok(Self {
            model: model_for_now(&config, self.model.clone()).await?,
            model_failed: watch::Sender::default(),
            fleet: Fleet::new(&config, Some(&self.fleet))?,
            metrics: Arc::clone(&self.metrics),
            budget: if budget(&config) == budget(&self.config) {
                Arc::clone(&self.budget)
            } else {
                Arc::new(RetryBudget::new(&config.guard))
            },
            verifier: Arc::clone(&self.verifier),
            shadow: if Shadow::is_same(&self.config, &config) {
                Arc::clone(&self.shadow)
            } else {
                Arc::new(Shadow::new(&config)?)
            },
            incidents: Arc::clone(&self.incidents),
            rollout: Arc::clone(&self.rollout),
            lifecycle: Arc::clone(&self.lifecycle),
            buffered: Arc::clone(&self.buffered),
            tls: Acceptor::of(&config, self.tls.as_ref())?,
            stored: Arc::clone(&self.stored),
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

/// Leaves the first reading of a deferred model to [`crate::deferred`].
async fn model_for_now(
    config: &Config,
    loaded: Option<Arc<Model>>,
) -> Result<Option<Arc<Model>>, Error> {
    let waits = loaded.is_none() && config.model.as_ref().is_some_and(|model| model.deferred);
    if waits { Ok(None) } else { load_model(config, loaded).await }
}

pub async fn load_model(
    config: &Config,
    loaded: Option<Arc<Model>>,
) -> Result<Option<Arc<Model>>, Error> {
    let Some(model) = config.model.clone().filter(|_| config.mode != Mode::Bypass) else {
        return Ok(None);
    };
    let loading = tokio::task::spawn_blocking(move || Model::load(model, loaded));
    let model = loading.await.map_err(Error::from_cause)?;
    model.map(Some).map_err(|error| Error::from_cause(&*error))
}
