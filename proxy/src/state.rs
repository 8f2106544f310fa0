//! The proxy's state, by how long it lives. What lasts as long as one backend is in that backend.

use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};
use plumbline_audit::auditor::Auditor;
use plumbline_audit::context::{Audit, LatestAudit};
use plumbline_config::{Config, Limits, Shutdown};
use plumbline_fleet::generation::Generation;
use plumbline_fleet::model::Model;
use plumbline_fleet::orders::Orders;
use plumbline_net::error::Error;
use plumbline_net::listener::Settings;
use plumbline_net::tls::Acceptor;
use plumbline_relay::Relay;
use plumbline_request::process::Process;
use tokio::sync::{Mutex, MutexGuard, watch};

/// What lives as long as the process.
pub struct App {
    pub process: Arc<Process>,
    pub auditor: Arc<Auditor>,
    pub orders: Orders,
    /// While the file holds something that was refused.
    pub refused_reload: ArcSwapOption<RefusedReload>,
    latest: ArcSwap<Configured>,
    /// Follows `latest`, for tasks that wait for a reload.
    latest_audit: watch::Sender<Arc<Audit>>,
    changing: Mutex<()>,
}

pub struct RefusedReload {
    pub time: String,
    pub error: String,
}

/// Each layer's part of one generation of the configuration. A request keeps it to its end.
pub struct Configured {
    pub generation: Arc<Generation>,
    pub audit: Arc<Audit>,
    pub relay: Relay,
    /// Whether a deferred model has been tried in vain.
    pub model_failed: watch::Sender<bool>,
    tls: Option<Acceptor>,
}

impl Configured {
    /// It keeps all of `before` that the new configuration leaves as it was.
    fn new(
        process: &Process,
        config: Arc<Config>,
        model: Option<Arc<Model>>,
        before: Option<&Self>,
    ) -> Result<Self, Error> {
        let generation =
            Arc::new(Generation::new(config, model, before.map(|old| &*old.generation))?);
        let audit = Audit::new(
            Arc::clone(&generation),
            Arc::clone(&process.metrics),
            before.map(|old| &*old.audit),
        )?;
        Ok(Self {
            audit: Arc::new(audit),
            relay: Relay::new(&generation.config, before.map(|old| &old.relay)),
            model_failed: watch::Sender::default(),
            tls: Acceptor::of(&generation.config, before.and_then(|old| old.tls.as_ref()))?,
            generation,
        })
    }
}

impl App {
    /// Loads the model's tokenizer files, and contacts no backend.
    pub async fn new(config: Config) -> Result<Self, Error> {
        let (process, model) = (Arc::new(Process::new()?), model_for_now(&config, None).await?);
        process.metrics.config_valid.set([], 1);
        let (auditor, orders) = (Arc::new(Auditor::new(&config)), Orders::new(&config));
        let first = Configured::new(&process, Arc::new(config), model, None)?;
        orders.lock().adopt(&first.generation.fleet);
        auditor.rollout.adopt(&first.audit);
        let latest_audit = watch::Sender::new(Arc::clone(&first.audit));
        Ok(Self {
            process,
            auditor,
            orders,
            refused_reload: ArcSwapOption::empty(),
            latest: ArcSwap::from_pointee(first),
            latest_audit,
            changing: Mutex::new(()),
        })
    }

    pub fn latest(&self) -> Arc<Configured> {
        self.latest.load_full()
    }

    pub fn latest_audit(&self) -> LatestAudit {
        self.latest_audit.subscribe()
    }

    /// Held from reading the latest to setting its successor, so that no change undoes another.
    pub async fn turn_to_change(&self) -> MutexGuard<'_, ()> {
        self.changing.lock().await
    }

    /// Puts the next generation in force.
    pub fn advance(&self, config: Arc<Config>, model: Option<Arc<Model>>) -> Result<(), Error> {
        let mut orders = self.orders.lock();
        let next = Configured::new(&self.process, config, model, Some(&self.latest()))?;
        orders.adopt(&next.generation.fleet);
        self.auditor.rollout.adopt(&next.audit);
        let audit = Arc::clone(&next.audit);
        self.latest.store(Arc::new(next));
        self.latest_audit.send_replace(audit);
        Ok(())
    }

    /// Returns once `configured` is no longer the latest.
    pub async fn replaced(&self, configured: &Arc<Configured>) {
        let _ =
            self.latest_audit().wait_for(|_| !Arc::ptr_eq(configured, &self.latest.load())).await;
    }

    pub fn is_ready(&self) -> bool {
        self.latest.load().generation.fleet.is_ready() && !self.process.lifecycle.is_stopping()
    }
}

impl Settings for App {
    fn limits(&self) -> Limits {
        self.latest.load().generation.config.limits
    }

    fn acceptor(&self) -> Option<Acceptor> {
        self.latest.load().tls.clone()
    }

    fn shutdown(&self) -> Shutdown {
        self.latest.load().generation.config.shutdown
    }

    fn count_refusal(&self, limit: &str) {
        self.process.metrics.refusals.count([limit]);
    }
}

/// Leaves the first reading of a deferred model to its task.
pub async fn model_for_now(
    config: &Config,
    loaded: Option<Arc<Model>>,
) -> Result<Option<Arc<Model>>, Error> {
    let waits = loaded.is_none() && config.model.as_ref().is_some_and(|model| model.deferred);
    if waits { Ok(None) } else { Model::load(config, loaded).await }
}
