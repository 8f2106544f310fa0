//! What the audit has at hand under one generation of the configuration.

use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use plumbline_config::Config;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::generation::Generation;
use plumbline_fleet::model::Model;
use plumbline_fleet::probe;
use plumbline_fleet::ranking::Fleet;
use plumbline_metrics::Metrics;
use plumbline_net::error::Error;
use plumbline_request::exchange::KeptExchange;
use tokio::sync::watch;

use crate::baseline::Baseline;
use crate::evidence::{Counts, Evidence};
use crate::failed_requests::FailedRequests;
use crate::history::{self, History, Tallies};
use crate::incidents::Incidents;
use crate::reference::Reference;

const WITHOUT_LOGITS: &str = "Prompts, loops and broken answers are still checked; to compare logits \
    too, give --reference the address of a vLLM that you trust";

/// The latest generation's, for tasks that outlive a reload.
pub type LatestAudit = watch::Receiver<Arc<Audit>>;

pub struct Audit {
    pub generation: Arc<Generation>,
    pub metrics: Arc<Metrics>,
    pub reference: Arc<Reference>,
    pub incidents: Arc<Incidents>,
    pub(crate) failed_requests: Arc<FailedRequests<KeptExchange>>,
    /// By each backend's id, which lasts through reloads.
    backends: Vec<(usize, Arc<BackendAudit>)>,
    /// Likewise, for those that have one.
    baselines: Vec<(usize, Arc<Baseline>)>,
    /// For a backend of another generation, as a task may meet during a reload.
    unlisted: BackendAudit,
}

#[derive(Default)]
struct BackendAudit {
    evidence: Mutex<Evidence>,
    counts: Mutex<Counts>,
    history: Mutex<History>,
}

impl Audit {
    /// It keeps all of `before` that the new configuration leaves as it was.
    pub fn new(
        generation: Arc<Generation>,
        metrics: Arc<Metrics>,
        before: Option<&Self>,
    ) -> Result<Self, Error> {
        let config = &generation.config;
        let reference =
            match before.filter(|old| Reference::is_same(&old.generation.config, config)) {
                Some(old) => Arc::clone(&old.reference),
                None => Arc::new(Reference::new(config)?),
            };
        let incidents = match before {
            Some(old) => Arc::clone(&old.incidents),
            None => Arc::new(Incidents::new(config, Arc::clone(&metrics))),
        };
        let failed_requests = before.map_or_else(
            || Arc::new(FailedRequests::new()),
            |old| Arc::clone(&old.failed_requests),
        );
        let kept = |id| before.and_then(|old| old.listed(id)).cloned().unwrap_or_default();
        let backends = generation.fleet.all().iter().map(|it| (it.id, kept(it.id))).collect();
        let mut baselines = Vec::new();
        for backend in generation.fleet.all() {
            let Some(path) = &backend.config.baseline else { continue };
            baselines.push((backend.id, Arc::new(Baseline::read(path).map_err(Error)?)));
        }
        Ok(Self {
            baselines,
            generation,
            metrics,
            reference,
            incidents,
            failed_requests,
            backends,
            unlisted: BackendAudit::default(),
        })
    }

    /// For a command that runs no proxy: checks that the first backend is up, and probes it. It
    /// shares the model and the reference of `other`.
    pub(crate) async fn connect(config: Config, other: Option<&Self>) -> Result<Self, Error> {
        config.validate().map_err(Error::from_cause)?;
        let model = Model::load(&config, other.and_then(|it| it.generation.model.clone())).await?;
        let generation = Arc::new(Generation::new(Arc::new(config), model, None)?);
        let audit =
            Self::new(generation, Arc::new(Metrics::new().map_err(Error::from_cause)?), other)?;
        let backend = audit.fleet().primary();
        if let Err(error) = backend.check().await {
            return Err(Error(format!("the backend at {} is not up: {error}", backend.config.url)));
        }
        tracing::info!("asking what the server at {} can do", backend.config.url);
        probe::learn(&audit.generation, backend).await;
        Ok(audit)
    }

    /// Keeps the reference up for as long as `work` takes. It loads, or refuses, while that begins.
    pub(crate) async fn with_reference<T>(
        &self,
        program: &Path,
        work: impl Future<Output = T>,
    ) -> T {
        let keep_up = async {
            if self.generation.model.is_some() {
                self.reference.run_once(self.config(), program).await;
            }
            if let Some(problem) = self.reference.problem() {
                tracing::error!("{problem}. {WITHOUT_LOGITS}");
            }
            std::future::pending().await
        };
        tokio::select! {
            done = work => done,
            never = keep_up => never,
        }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.generation.config
    }

    pub(crate) fn fleet(&self) -> &Fleet {
        &self.generation.fleet
    }

    pub fn evidence(&self, backend: &Backend) -> MutexGuard<'_, Evidence> {
        self.of(backend).evidence.lock()
    }

    pub fn counts(&self, backend: &Backend) -> MutexGuard<'_, Counts> {
        self.of(backend).counts.lock()
    }

    /// Its counts in each of the last hours' periods.
    pub fn history(&self, backend: &Backend) -> Vec<Tallies> {
        let totals = history::totals(&self.counts(backend), backend.attempts());
        self.of(backend).history.lock().periods(totals)
    }

    pub(crate) fn begin_period(&self) {
        for backend in self.fleet().all() {
            let totals = history::totals(&self.counts(backend), backend.attempts());
            self.of(backend).history.lock().begin_period(totals);
        }
    }

    pub(crate) fn baseline(&self, backend: &Backend) -> Option<&Arc<Baseline>> {
        self.baselines.iter().find_map(|(id, baseline)| (*id == backend.id).then_some(baseline))
    }

    fn of(&self, backend: &Backend) -> &BackendAudit {
        self.listed(backend.id).map_or(&self.unlisted, Arc::as_ref)
    }

    fn listed(&self, id: usize) -> Option<&Arc<BackendAudit>> {
        self.backends.iter().find_map(|(known, audit)| (*known == id).then_some(audit))
    }
}
