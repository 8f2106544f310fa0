//! Writes the page, with the gauges that only mirror some state set just before.

use std::sync::MutexGuard;

use plumbline_config::{Mode, Role};
use prometheus::TextEncoder;

use super::{Metrics, process};
use crate::backend::{Backend, State};
use crate::lock::lock;
use crate::shared::Shared;
use crate::{court, tls};

/// A server's account of itself is shown up to this length.
const MAX_ENGINE_BYTES: usize = 64;

/// Prometheus's text format.
///
/// The series follow the configured backends here and not at a reload, because a stream that
/// outlives its backend's entry goes on counting.
pub fn page(shared: &Shared) -> String {
    let metrics = &shared.metrics;
    let _scraping = metrics.pause_scrapes();
    let backends = shared.fleet.all();
    let names: Vec<&str> = backends.iter().map(|backend| backend.name()).collect();
    metrics.resolved.follow(&names);
    metrics.families().iter().for_each(|family| family.follow(&names));

    let doubted = court::doubts_reference(shared);
    metrics.backend_info.clear();
    metrics.backend_verdict.clear();
    backends.iter().for_each(|backend| describe_backend(shared, backend, doubted));
    metrics.reference_doubted.set([], doubted);
    describe_proxy(shared);
    shared.rollout.publish(shared);
    process::measure(metrics);
    TextEncoder::new().encode_to_string(&metrics.registry.gather()).unwrap_or_default()
}

impl Metrics {
    pub(super) fn pause_scrapes(&self) -> MutexGuard<'_, ()> {
        lock(&self.scraping)
    }
}

fn describe_proxy(shared: &Shared) {
    let (metrics, config, reference) = (&shared.metrics, &shared.config, &shared.shadow.reference);
    let mode = match config.mode {
        Mode::Guard => "guard",
        Mode::Observe => "observe",
        Mode::Bypass => "bypass",
    };
    metrics.build_info.set([env!("CARGO_PKG_VERSION")], 1);
    metrics.config_info.clear();
    metrics.config_info.set([mode, config.model.as_ref().map_or("", |model| &model.source)], 1);
    metrics.ready.set([], shared.fleet.is_ready() && !shared.lifecycle.is_stopping());
    metrics.certificates_valid.set([], tls::unusable() == 0);
    if reference.is_on() {
        metrics.reference_up.set([], reference.is_up());
    } else {
        metrics.reference_up.clear();
    }
}

fn describe_backend(shared: &Shared, backend: &Backend, reference_is_doubted: bool) {
    let (metrics, name, profile) = (&shared.metrics, backend.name(), backend.profile());
    let role = match shared.fleet.role_of(backend) {
        Role::Fallback => "fallback",
        Role::Canary => "canary",
        _ => "serve",
    };
    let engine = &profile.engine[..profile.engine.floor_char_boundary(MAX_ENGINE_BYTES)];
    metrics.backend_info.set([name, role, engine], 1);
    metrics.backend_in_flight.set([name], backend.in_flight() as f64);
    metrics.suspicion.set([name], backend.record().detector.suspicion());

    let current = backend.state();
    for state in State::ALL {
        metrics.backend_state.set([name, state.name()], state == current);
    }
    // Each of a pool's answers may come from another server.
    if backend.config.pool {
        return;
    }
    let current = verdict(backend, reference_is_doubted);
    for verdict in ["sound", "unverified", "suspect", "wrong"] {
        metrics.backend_verdict.set([name, verdict], verdict == current);
    }
}

/// A gauge, because a backend that is broken from the start is convicted before the first scrape,
/// and then no counter is ever seen to rise. It rests on exams, which no client has a hand in.
fn verdict(backend: &Backend, reference_is_doubted: bool) -> &'static str {
    let is_judged_fairly = backend.tolerance().is_some() && !reference_is_doubted;
    let record = backend.record();
    match record.grade.name() {
        _ if record.ejection.is_some() => "wrong",
        "garbage" => "wrong",
        "diverges" if is_judged_fairly => "wrong",
        "diverges" => "suspect",
        "sound" => "sound",
        _ => "unverified",
    }
}
