//! The backends together: which one is next.

use std::sync::Arc;

use plumbline_config::{Config, Role};

use super::{Backend, HttpClient, State};

pub struct Fleet {
    backends: Vec<Arc<Backend>>,
    home: Arc<Backend>,
}

impl Fleet {
    /// `None` if no backend serves.
    pub fn new(config: &Config, client: &HttpClient) -> Option<Self> {
        let backends: Vec<_> = (config.backends.iter().cloned().enumerate())
            .map(|(index, config)| Arc::new(Backend::new(index, config, client.clone())))
            .collect();
        let home = Arc::clone(backends.iter().find(|backend| backend.config.role == Role::Serve)?);
        Some(Self { backends, home })
    }

    pub fn all(&self) -> &[Arc<Backend>] {
        &self.backends
    }

    /// The first serving backend. Clients are taken to have written their requests for it.
    pub fn home(&self) -> &Arc<Backend> {
        &self.home
    }

    pub fn least_busy(&self) -> &Arc<Backend> {
        self.serving().min_by_key(|backend| rank(backend)).unwrap_or(&self.home)
    }

    /// Every backend, best first. One that seems down comes last: it may be back already.
    pub fn by_preference(&self) -> Vec<Arc<Backend>> {
        let mut backends = self.backends.clone();
        backends.sort_by_cached_key(|backend| rank(backend));
        backends
    }

    pub fn is_ready(&self) -> bool {
        self.serving().any(|backend| backend.state() == State::Healthy)
    }

    /// The share of new requests that a backend gets now, if they are equally long.
    pub fn share_of(&self, backend: &Backend) -> f64 {
        let tier = |backend: &Backend| {
            let (is_down, is_fallback, _) = rank(backend);
            (is_down, is_fallback.then_some(backend.index))
        };
        let best = self.backends.iter().map(|other| tier(other)).min();
        let peers = self.backends.iter().filter(|other| Some(tier(other)) == best).count();
        if Some(tier(backend)) == best { 1.0 / peers as f64 } else { 0.0 }
    }

    pub fn serving(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.backends.iter().filter(|backend| backend.config.role == Role::Serve)
    }
}

/// Serving backends share the load. Fallbacks keep the operator's order.
fn rank(backend: &Backend) -> (bool, bool, usize) {
    let is_fallback = backend.config.role != Role::Serve;
    (backend.state() == State::Down, is_fallback, if is_fallback { 0 } else { backend.in_flight() })
}
