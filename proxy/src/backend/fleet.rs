//! The backends together: which one is next.

use std::sync::Arc;

use plumbline_config::{Config, Mode, Plan, Role};

use super::{Backend, State};
use crate::rollout::Ticket;
use crate::shared::Error;

pub struct Fleet {
    backends: Vec<Arc<Backend>>,
    home: Arc<Backend>,
    /// Whether a backend has to pass an exam before it gets traffic.
    has_admission: bool,
    divergence_fails_readiness: bool,
}

impl Fleet {
    /// `before` is the fleet that it replaces at a reload.
    pub fn new(config: &Config, before: Option<&Self>) -> Result<Self, Error> {
        let before = before.map(Self::all).unwrap_or_default();
        let backends = config.backends.iter().map(|entry| Backend::new(entry.clone(), before));
        let backends =
            backends.map(|backend| backend.map(Arc::new)).collect::<Result<Vec<_>, _>>()?;
        let home = backends.iter().find(|backend| backend.config.role == Role::Serve);
        let home = Arc::clone(home.ok_or(Error("no backend serves".into()))?);
        let has_admission = config.admission.enabled && config.mode == Mode::Guard;
        let divergence_fails_readiness = config.admission.divergence_fails_readiness;
        Ok(Self { backends, home, has_admission, divergence_fails_readiness })
    }

    pub fn all(&self) -> &[Arc<Backend>] {
        &self.backends
    }

    /// The first serving backend. Clients are taken to have written their requests for it.
    pub fn home(&self) -> &Arc<Backend> {
        &self.home
    }

    pub fn least_busy(&self) -> &Arc<Backend> {
        self.serving().min_by_key(|backend| self.rank(backend)).unwrap_or(&self.home)
    }

    /// The one backend for a request that is only observed, and so never moves to a fallback.
    pub fn for_observing(&self, plan: &Plan) -> Arc<Backend> {
        let allowed = self.backends.iter().filter(|backend| plan.allows(backend.name()));
        let best =
            allowed.min_by_key(|backend| (backend.config.role != Role::Serve, self.rank(backend)));
        Arc::clone(best.unwrap_or(&self.home))
    }

    /// The backends to try for a new request, in order.
    pub fn for_request(&self, plan: &Plan, _ticket: &Ticket) -> Vec<Arc<Backend>> {
        self.for_rescue(plan)
    }

    /// The backends that the plan allows, best first. None is left out for its state: the last
    /// that can serve still gets requests.
    pub fn for_rescue(&self, plan: &Plan) -> Vec<Arc<Backend>> {
        let mut backends = self.backends.clone();
        backends.retain(|backend| plan.allows(backend.name()));
        backends.sort_by_cached_key(|backend| self.rank(backend));
        backends
    }

    /// The backend that a request counts as meant for, given the first that it is sent to. They
    /// differ if a fallback stands in for a serving backend that the plan allows.
    pub fn meant_for<'a>(&'a self, first: &'a Arc<Backend>, plan: &Plan) -> &'a Arc<Backend> {
        let stood_in_for = self.serving().find(|backend| plan.allows(backend.name()));
        stood_in_for.filter(|_| first.config.role == Role::Fallback).unwrap_or(first)
    }

    pub fn is_ready(&self) -> bool {
        self.serving().any(|backend| match backend.state() {
            State::Healthy => true,
            // A wrong reference would otherwise take every pod of a fleet out at once.
            State::Ejected => {
                !self.divergence_fails_readiness
                    && backend.record().ejection.is_some_and(|(charge, _)| !charge.is_garbage())
            }
            State::Probing | State::Down => false,
        })
    }

    /// The share of new requests that a backend gets now, if they are equally long.
    pub fn share_of(&self, backend: &Backend) -> f64 {
        let tier = |backend: &Backend| {
            let (standing, is_fallback, _) = self.rank(backend);
            let place = self.backends.iter().position(|other| other.id == backend.id);
            (standing, place.filter(|_| is_fallback))
        };
        let best = self.backends.iter().map(|other| tier(other)).min();
        let peers = self.backends.iter().filter(|other| Some(tier(other)) == best).count();
        if Some(tier(backend)) == best { 1.0 / peers as f64 } else { 0.0 }
    }

    pub fn serving(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.backends.iter().filter(|backend| backend.config.role == Role::Serve)
    }

    /// Serving backends share the load. Fallbacks keep the operator's order.
    fn rank(&self, backend: &Backend) -> (u8, bool, usize) {
        let standing = match backend.state() {
            State::Healthy => 0,
            State::Probing => self.has_admission.into(),
            State::Ejected => 2,
            // It may be back already.
            State::Down => 3,
        };
        let is_fallback = backend.config.role != Role::Serve;
        (standing, is_fallback, if is_fallback { 0 } else { backend.in_flight() })
    }
}
