//! `GET /incidents` and `/incidents/ID`, as JSON and for the pages.

use std::collections::BTreeMap;
use std::io;

use http::header::{ALLOW, CACHE_CONTROL, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use percent_encoding::percent_decode_str;
use plumbline_audit::incidents::{Filter, Incident, Listing};
use plumbline_net::body::{ApiError, JSON, Response, reply};

use super::access;
use crate::state::App;

pub type Query = BTreeMap<String, String>;

pub async fn json(app: &App, request: &Parts, id: &str) -> Response {
    let body = async {
        only_reads(request)?;
        let json = match id {
            "" => serde_json::to_vec(&list(app, &query(request)).await?),
            id => serde_json::to_vec(&find(app, request, id).await?.0),
        };
        json.map_err(|error| unreadable(error.into()))
    };
    private(
        body.await.map_or_else(ApiError::into_response, |json| reply(StatusCode::OK, JSON, json)),
    )
}

pub fn only_reads(request: &Parts) -> Result<(), ApiError> {
    let refusal =
        || ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "not_a_get", "this route only reads");
    matches!(request.method, Method::GET | Method::HEAD).then_some(()).ok_or_else(refusal)
}

/// Keeps a response out of caches, and from being taken for anything else.
pub fn private(mut response: Response) -> Response {
    if response.status() == StatusCode::METHOD_NOT_ALLOWED {
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    }
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn query(request: &Parts) -> Query {
    form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes())
        .into_owned()
        .collect()
}

pub async fn list(app: &App, query: &Query) -> Result<Listing, ApiError> {
    let filter = Filter::new(query.iter().map(|(key, value)| (&**key, &**value)));
    let filter = filter.map_err(|why| ApiError::new(StatusCode::BAD_REQUEST, "bad_filter", why))?;
    app.latest()
        .audit
        .incidents
        .with_store(move |store| store.list(&filter))
        .await
        .map_err(unreadable)
}

/// Without its users' text unless the request may read that. Then it also gives why not.
pub async fn find(
    app: &App,
    request: &Parts,
    id: &str,
) -> Result<(Incident, Option<ApiError>), ApiError> {
    let (configured, id) = (app.latest(), percent_decode_str(id).decode_utf8_lossy().into_owned());
    let missing = ApiError::new(
        StatusCode::NOT_FOUND,
        "unknown_incident",
        format!("there is no incident {id:?}"),
    );
    let found = configured.audit.incidents.with_store(move |store| store.find(&id)).await;
    let mut incident = found.map_err(unreadable)?.ok_or(missing)?;
    let refusal = access::may_read_text(&configured.generation.config, request)
        .err()
        .filter(|_| incident.has_text());
    if let Some(refusal) = &refusal {
        incident
            .remove_text(&format!("Its request and answers are not shown: {}.", refusal.message));
    }
    Ok((incident, refusal))
}

fn unreadable(error: io::Error) -> ApiError {
    ApiError::new(
        StatusCode::INTERNAL_SERVER_ERROR,
        "unreadable_incidents",
        format!("cannot read incidents: {error}"),
    )
}
