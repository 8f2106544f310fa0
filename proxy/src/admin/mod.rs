//! The admin listener's routes. None changes anything or shows users' text.

use std::convert::Infallible;
use std::future::{Ready, ready};

use http::{HeaderValue, Request, StatusCode};
use hyper::body::Incoming;
use plumbline_config::{Mode, Role};
use serde_json::{Value, json};
use tower::Service;

use crate::backend::Backend;
use crate::body::{JSON, Response, reply};
use crate::court;
use crate::dialect::Ways;
use crate::metrics;
use crate::shared::{Current, Shared};

const TEXT: HeaderValue = HeaderValue::from_static("text/plain; charset=utf-8");
const METRICS: HeaderValue = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");

pub fn service(
    current: Current,
) -> impl Service<
    Request<Incoming>,
    Response = Response,
    Error = Infallible,
    Future = Ready<Result<Response, Infallible>>,
> + Clone {
    tower::service_fn(move |request: Request<Incoming>| {
        let shared = current.get();
        ready(Ok(match request.uri().path() {
            "/healthz" => reply(StatusCode::OK, TEXT, "ok\n"),
            "/readyz" if shared.lifecycle.is_stopping() => {
                reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "stopping\n")
            }
            "/readyz" if shared.fleet.is_ready() => reply(StatusCode::OK, TEXT, "ready\n"),
            "/readyz" => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "no serving backend is up\n"),
            "/metrics" => reply(StatusCode::OK, METRICS, metrics::page(&shared)),
            "/status" => reply(StatusCode::OK, JSON, status(&shared).to_string()),
            _ => reply(StatusCode::NOT_FOUND, TEXT, "try /status, /metrics, /healthz or /readyz\n"),
        }))
    })
}

fn status(shared: &Shared) -> Value {
    let backends: Vec<Value> =
        shared.fleet.all().iter().map(|backend| backend_status(shared, backend)).collect();
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "mode": match shared.config.mode {
            Mode::Guard => "guard",
            Mode::Observe => "observe",
            Mode::Bypass => "bypass",
        },
        "ready": shared.fleet.is_ready(),
        "model": shared.config.model.as_ref().map(|model| &model.source),
        "reference": shared.shadow.reference.status(),
        "reference_doubted": court::doubts_reference(shared),
        "backends": backends,
    })
}

fn backend_status(shared: &Shared, backend: &Backend) -> Value {
    let weight = shared.fleet.share_of(backend);
    let (tally, record) = (backend.tally(), backend.record());
    json!({
        "name": backend.name(),
        "url": backend.config.url.to_string(),
        "role": if backend.config.role == Role::Serve { "serve" } else { "fallback" },
        "state": backend.state().name(),
        "weight": weight,
        "ejected_for": record.ejection.map(|(charge, _)| charge.name()),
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
