//! The admin listener's routes. Those that only read are open. Orders, and users' text in an
//! incident, have to get past `access`.

mod access;
mod drained;
mod incidents;
mod metrics;
mod orders;
mod status;
pub mod ui;

use std::convert::Infallible;
use std::sync::Arc;

use http::header::{ALLOW, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, Method, Request, StatusCode};
use plumbline_net::body::{ApiError, JSON, Response, reply};
use tower::Service;

use crate::state::App;
use orders::Command;

const TEXT: HeaderValue = HeaderValue::from_static("text/plain; charset=utf-8");
const METRICS: HeaderValue = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");

pub fn service<B>(
    app: Arc<App>,
) -> impl Service<Request<B>, Response = Response, Error = Infallible, Future: Send> + Clone {
    tower::service_fn(move |request: Request<B>| route(Arc::clone(&app), request.into_parts().0))
}

async fn route(app: Arc<App>, request: Parts) -> Result<Response, Infallible> {
    Ok(match request.uri.path() {
        "/healthz" => reply(StatusCode::OK, TEXT, "ok\n"),
        "/readyz" if app.process.lifecycle.is_stopping() => {
            reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "stopping\n")
        }
        "/readyz" if app.is_ready() => reply(StatusCode::OK, TEXT, "ready\n"),
        "/readyz" => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "no serving backend is up\n"),
        "/drained" => drained::wait(&app).await,
        "/metrics" => scrape(app).await,
        "/status" => status(&app).await,
        path if let Some(rest) = below(path, "/ui") => ui::page(&app, &request, rest).await,
        path if let Some(rest) = below(path, "/incidents") => {
            incidents::json(&app, &request, rest).await
        }
        path => match Command::at(path) {
            Some(command) => obey(&app, &request, command).await,
            None => reply(
                StatusCode::NOT_FOUND,
                TEXT,
                "try /ui, /status, /incidents, /metrics, /healthz or /readyz\n",
            ),
        },
    })
}

/// What follows `root` in `path`, without the slashes around it.
fn below<'a>(path: &'a str, root: &str) -> Option<&'a str> {
    path.strip_prefix(root)
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))
        .map(|it| it.trim_matches('/'))
}

/// Off the threads that carry streams: counting the open files takes longer with each connection.
async fn scrape(app: Arc<App>) -> Response {
    match tokio::task::spawn_blocking(move || metrics::page(&app)).await {
        Ok(page) => reply(StatusCode::OK, METRICS, page),
        Err(_) => reply(StatusCode::INTERNAL_SERVER_ERROR, TEXT, "cannot gather the metrics\n"),
    }
}

async fn status(app: &App) -> Response {
    reply(StatusCode::OK, JSON, status::status(app).await.to_string())
}

async fn obey(app: &App, request: &Parts, command: Command) -> Response {
    let result = if request.method == Method::POST {
        match access::may_order(&app.latest().generation.config, request) {
            Ok(()) => command.carry_out(app).await,
            refused => refused,
        }
    } else {
        Err(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "not_a_post", "an order must be a POST"))
    };
    let mut refusal = match result {
        Ok(()) => return status(app).await,
        Err(error) => error.into_response(),
    };
    let (name, value) = match refusal.status() {
        StatusCode::METHOD_NOT_ALLOWED => (ALLOW, "POST"),
        StatusCode::UNAUTHORIZED => (WWW_AUTHENTICATE, "Bearer"),
        _ => return refusal,
    };
    refusal.headers_mut().insert(name, HeaderValue::from_static(value));
    refusal
}
