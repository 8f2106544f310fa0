//! The body of `/status`.

use plumbline_audit::ejection;
use plumbline_audit::noise::Allowance;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::Order;
use plumbline_fleet::protection;
use plumbline_protocol::defect::DefectKind;
use plumbline_protocol::dialect::DialectTable;
use serde_json::{Map, Value, json};

use crate::state::{App, Configured};

/// It is also the answer to an order, so it first lets what it reports reach the disk.
pub async fn status(app: &App) -> Value {
    let configured = &*app.latest();
    tokio::join!(app.auditor.rollout.catch_up(&configured.audit), app.orders.file.flush());
    let (rollout, canary_share) = (
        app.auditor.rollout.status(&configured.audit),
        app.auditor.rollout.drawn_share(&configured.audit),
    );
    let backends: Vec<Value> = configured
        .generation
        .fleet
        .all()
        .iter()
        .map(|backend| backend_status(configured, backend, canary_share))
        .collect();
    let config = &configured.generation.config;
    let rules = config.rule_names().enumerate().map(|(index, name)| {
        let hits = app.process.metrics.rule_hits.get([&config.rule_label(index)]);
        json!({"number": index + 1, "name": name, "hits": hits})
    });
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "mode": configured.generation.config.mode,
        "ready": app.is_ready(),
        "model": configured.generation.config.model.as_ref().map(|model| &model.source),
        "reference": configured.audit.reference.status(),
        "reference_problem": configured.audit.reference.problem(),
        "reference_doubted": ejection::doubts_reference(&configured.audit),
        "backends": backends,
        "orders": {"saved": app.orders.are_saved(), "error": app.orders.error()},
        "rollout": rollout,
        "rules": Vec::from_iter(rules),
        "reload_refused_at": app.refused_reload.load().as_ref().map(|refused| &refused.time),
    })
}

fn backend_status(configured: &Configured, backend: &Backend, canary_share: f64) -> Value {
    let (state, ejected_for) = (backend.state(), ejection::ejected_for(&configured.audit, backend));
    let weight = configured.generation.fleet.share_of(backend, canary_share);
    // A pool's answers may each come from another server.
    let verdict = (!backend.config.pool).then(|| ejection::verdict(&configured.audit, backend));
    let noise = configured.audit.reference.allowed_noise(Allowance::of(&backend.config));
    let (counts, evidence) = (configured.audit.counts(backend), configured.audit.evidence(backend));
    json!({
        "name": backend.name(),
        "url": backend.config.url.to_string(),
        "role": configured.generation.fleet.role_of(backend),
        "state": state.name(),
        "verdict": verdict.as_ref().map(|it| it.word),
        "reason": verdict.as_ref().map(|it| it.reason),
        "explanation": verdict.as_ref().map(|it| it.explanation),
        "since": verdict.map(|it| humantime::format_rfc3339_seconds(it.since).to_string()),
        "order": backend.health().order.map(Order::name),
        "weight": weight,
        "ejected_for": ejected_for,
        "engine": backend.profile().engine,
        "dialect": backend.profile().dialect.map(DialectTable::name),
        "protections": protection::all(&configured.generation, backend, configured.audit.reference.why_not()),
        "in_flight": backend.in_flight(),
        "attempts": backend.attempts(),
        "answers": counts.answers,
        "loops": counts.loops,
        "broken": Map::from_iter(DefectKind::ALL.map(|kind| (kind.name().into(), counts.defects.total(kind).into()))),
        "inspected": counts.inspected,
        "systematic": counts.defects.warnings().collect::<Vec<_>>(),
        "failures": counts.failures,
        "takeovers": counts.takeovers,
        "prompt_checks": counts.prompt_checks,
        "prompt_mismatches": counts.prompt_mismatches,
        "first_token": {
            "checks": counts.first_token_checks,
            "mismatches": counts.first_token_mismatches,
            "last_noise": counts.last_noise,
        },
        "answer": {"checks": counts.answer_checks, "mismatches": counts.answer_mismatches},
        "tolerance": noise.map(|noise| noise.tolerance),
        "exam": evidence.grade.name(),
        "suspicion": evidence.detector.suspicion(),
        "convictions": evidence.convictions,
    })
}
