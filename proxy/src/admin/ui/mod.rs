//! The pages at `/ui`. They only read, and have no scripts and no outside files.
//!
//! Every link is relative, so that they also work below a prefix, as behind `kubectl proxy`.

mod fleet;
pub mod incident;
mod marks;

use std::sync::LazyLock;

use http::header::{CONTENT_SECURITY_POLICY, REFERRER_POLICY, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use minijinja::Environment;
use minijinja::value::Serde;
use plumbline_audit::incidents::KINDS;
use plumbline_net::body::{ApiError, Response, reply};
use serde_json::{Value, json};

use super::incidents::{self, Query};
use super::{TEXT, access};
use crate::state::App;

const HTML: HeaderValue = HeaderValue::from_static("text/html; charset=utf-8");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const ROWS_ON_A_PAGE: usize = 100;

/// The names' ending turns on escaping, for everything that a template prints.
static PAGES: LazyLock<Environment> = LazyLock::new(|| {
    let mut pages = Environment::new();
    pages.set_loader(|name| {
        Ok(Some(String::from(match name {
            "base.html" => include_str!("base.html"),
            "fleet.html" => include_str!("fleet.html"),
            "incidents.html" => include_str!("incidents.html"),
            "incident.html" => include_str!("incident.html"),
            _ => return Ok(None),
        })))
    });
    pages
});

/// `path` is what follows `/ui/`.
pub async fn page(app: &App, request: &Parts, path: &str) -> Response {
    let mut query = incidents::query(request);
    let denial = access::may_read_text(&app.latest().generation.config, request).err();
    let must_sign_in = query.remove("sign_in").is_some()
        && denial.as_ref().is_some_and(|it| it.status == StatusCode::UNAUTHORIZED);
    let shown = match (incidents::only_reads(request), path.split_once('/')) {
        (Err(refusal), _) => Err(refusal),
        _ if must_sign_in => Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "sign_in",
            "Give the admin token as the password, with any name.",
        )),
        _ if path.is_empty() => Ok(("fleet.html", fleet::view(app, denial.is_none()).await)),
        _ if path == "incidents" => Ok(("incidents.html", list(app, query).await)),
        (_, Some(("incidents", id))) => {
            incident::view(app, request, id, &query).await.map(|it| ("incident.html", it))
        }
        _ => Err(ApiError::new(StatusCode::NOT_FOUND, "no_page", "there is no such page")),
    };
    let (status, (name, mut values)) = match shown {
        Ok(shown) if shown.1["error"].is_string() => (StatusCode::BAD_REQUEST, shown),
        Ok(shown) => (StatusCode::OK, shown),
        Err(error) => (error.status, ("base.html", json!({"error": error.message}))),
    };
    values["root"] =
        format!("{}ui", "../".repeat(request.uri.path().matches('/').count() - 1)).into();
    let render = move || PAGES.get_template(name)?.render(Serde(&values));
    let mut response = match tokio::task::spawn_blocking(render).await {
        Ok(Ok(html)) => reply(status, HTML, html),
        _ => reply(StatusCode::INTERNAL_SERVER_ERROR, TEXT, "cannot show this page\n"),
    };
    let headers = response.headers_mut();
    headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
    headers.insert(REFERRER_POLICY, HeaderValue::from_static("no-referrer"));
    if must_sign_in {
        headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"Plumbline\""));
    }
    incidents::private(response)
}

async fn list(app: &App, mut query: Query) -> Value {
    query.insert("limit".into(), ROWS_ON_A_PAGE.to_string());
    let listed = incidents::list(app, &query).await;
    query.retain(|key, value| key != "limit" && !value.is_empty());
    let offset: usize = query.remove("offset").and_then(|it| it.parse().ok()).unwrap_or(0);
    let config = &app.latest().generation.config;
    json!({
        "error": listed.as_ref().err().map(|error| &error.message),
        "listing": listed.as_ref().ok(),
        "link": form_urlencoded::Serializer::new(String::new()).extend_pairs(&query).finish(),
        "query": query,
        "offset": offset.min(u32::MAX as usize),
        "page_size": ROWS_ON_A_PAGE,
        "kinds": KINDS,
        "backends": Vec::from_iter(config.backends.iter().map(|it| it.name())),
        "is_saved": config.state_dir.is_some(),
    })
}
