//! The body of `/status`.

use serde_json::{Value, json};

use crate::backend::{Backend, Order};
use crate::court;
use crate::dialect::Ways;
use crate::shared::Shared;

pub async fn status(shared: &Shared) -> Value {
    shared.rollout.catch_up(shared).await;
    let (rollout, canary_share) =
        (shared.rollout.status(shared), shared.rollout.drawn_share(shared));
    let backends: Vec<Value> = shared
        .fleet
        .all()
        .iter()
        .map(|backend| backend_status(shared, backend, canary_share))
        .collect();
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "mode": shared.config.mode,
        "ready": shared.fleet.is_ready() && !shared.lifecycle.is_stopping(),
        "model": shared.config.model.as_ref().map(|model| &model.source),
        "reference": shared.shadow.reference.status(),
        "reference_doubted": court::doubts_reference(shared),
        "backends": backends,
        "rollout": rollout,
    })
}

fn backend_status(shared: &Shared, backend: &Backend, canary_share: f64) -> Value {
    let (state, ejected_for) = (backend.state(), court::ejected_for(backend));
    let weight = shared.fleet.share_of(backend, canary_share);
    let (tally, record) = (backend.tally(), backend.record());
    json!({
        "name": backend.name(),
        "url": backend.config.url.to_string(),
        "role": shared.fleet.role_of(backend),
        "state": state.name(),
        "order": backend.health().order.map(Order::name),
        "weight": weight,
        "ejected_for": ejected_for,
        "engine": backend.profile().engine,
        "dialect": backend.profile().dialect.map(Ways::name),
        "in_flight": backend.in_flight(),
        "answers": tally.answers,
        "loops": tally.loops,
        "failures": tally.failures,
        "takeovers": tally.takeovers,
        "prompt_mismatches": tally.prompt_mismatches,
        "first_token": {
            "checks": tally.first_token_checks,
            "mismatches": tally.first_token_mismatches,
            "last_noise": tally.last_noise,
        },
        "answer": {"checks": tally.answer_checks, "mismatches": tally.answer_mismatches},
        "tolerance": backend.tolerance().map(plumbline_verdict::Tolerance::get),
        "exam": record.grade.name(),
        "suspicion": record.detector.suspicion(),
        "convictions": record.convictions,
    })
}
