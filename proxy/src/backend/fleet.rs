//! The backends together: which one is next.

use std::sync::Arc;

use plumbline_config::{Config, Mode, Role};

use super::{Backend, HttpClient, State};

pub struct Fleet {
    backends: Vec<Arc<Backend>>,
    home: Arc<Backend>,
    /// Whether a backend has to pass an exam before it gets traffic.
    has_admission: bool,
    divergence_fails_readiness: bool,
}

impl Fleet {
    /// `None` if no backend serves.
    pub fn new(config: &Config, client: &HttpClient) -> Option<Self> {
        let backends: Vec<_> = (config.backends.iter().cloned().enumerate())
            .map(|(index, config)| Arc::new(Backend::new(index, config, client.clone())))
            .collect();
        let home = Arc::clone(backends.iter().find(|backend| backend.config.role == Role::Serve)?);
        let has_admission = config.admission.enabled && config.mode == Mode::Guard;
        let divergence_fails_readiness = config.admission.divergence_fails_readiness;
        Some(Self { backends, home, has_admission, divergence_fails_readiness })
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

    /// Every backend, best first. None is left out: the last that can serve still gets requests.
    pub fn by_preference(&self) -> Vec<Arc<Backend>> {
        let mut backends = self.backends.clone();
        backends.sort_by_cached_key(|backend| self.rank(backend));
        backends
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
            (standing, is_fallback.then_some(backend.index))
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
