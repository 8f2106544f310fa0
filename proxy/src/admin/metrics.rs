//! The body of `/metrics`, with the gauges that only mirror some state set just before.

use plumbline_audit::context::Audit;
use plumbline_audit::ejection;
use plumbline_config::{Mode, Role};
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::State;
use plumbline_net::tls;

use crate::state::App;

/// A server's account of itself is shown up to this length.
const MAX_ENGINE_BYTES: usize = 64;

pub fn page(app: &App) -> String {
    let (metrics, audit) = (&app.process.metrics, &app.latest().audit);
    let backends = audit.generation.fleet.all();
    let names: Vec<&str> = backends.iter().map(|backend| backend.name()).collect();
    metrics.page(&names, || {
        metrics.backend_info.clear();
        metrics.backend_verdict.clear();
        metrics.backend_verdict_since.clear();
        backends.iter().for_each(|backend| describe_backend(audit, backend));
        metrics.reference_doubted.set([], ejection::doubts_reference(audit));
        metrics.ready.set([], app.is_ready());
        describe_proxy(audit);
        app.auditor.rollout.publish(audit);
    })
}

fn describe_proxy(audit: &Audit) {
    let (metrics, config, reference) = (&audit.metrics, &audit.generation.config, &audit.reference);
    let mode = match config.mode {
        Mode::Guard => "guard",
        Mode::Observe => "observe",
        Mode::Bypass => "bypass",
    };
    metrics.build_info.set([env!("CARGO_PKG_VERSION")], 1);
    metrics.config_info.clear();
    metrics.config_info.set([mode, config.model.as_ref().map_or("", |model| &model.source)], 1);

    (0..config.rule_names().count())
        .for_each(|it| metrics.rule_hits.add([&config.rule_label(it)], 0));
    metrics.certificates_valid.set([], tls::unusable() == 0);
    if reference.is_on() {
        metrics.reference_up.set([], reference.is_up());
    } else {
        metrics.reference_up.clear();
    }
}

fn describe_backend(audit: &Audit, backend: &Backend) {
    let (metrics, name, profile) = (&audit.metrics, backend.name(), backend.profile());
    let role = match audit.generation.fleet.role_of(backend) {
        Role::Fallback => "fallback",
        Role::Canary => "canary",
        _ => "serve",
    };
    let engine = &profile.engine[..profile.engine.floor_char_boundary(MAX_ENGINE_BYTES)];
    metrics.backend_info.set([name, role, engine], 1);
    metrics.backend_in_flight.set([name], backend.in_flight() as f64);
    metrics.suspicion.set([name], audit.evidence(backend).detector.suspicion());

    let current = backend.state();
    for state in State::ALL {
        metrics.backend_state.set([name, state.name()], state == current);
    }
    // Each of a pool's answers may come from another server.
    if backend.config.pool {
        return;
    }
    // A gauge, because a backend that is broken from the start is convicted before the first scrape,
    // and then no counter is ever seen to rise.
    let current = ejection::verdict(audit, backend);
    for verdict in ["sound", "unverified", "suspect", "wrong"] {
        metrics.backend_verdict.set([name, verdict], verdict == current.word);
    }
    let since = current.since.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    metrics.backend_verdict_since.set([name, current.word, current.reason], since.as_secs() as f64);
}
