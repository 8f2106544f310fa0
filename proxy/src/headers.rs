//! Which headers cross the proxy.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};

/// Names the cause when another backend than the first choice, or a nudge, gave the response.
pub const RESCUED: HeaderName = HeaderName::from_static("x-plumbline-rescued");
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Where Anthropic's clients put their key.
pub const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

/// Removes what describes one connection only (RFC 9110, section 7.6.1).
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<HeaderName> = (headers.get_all(header::CONNECTION).iter())
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','))
        .filter_map(|name| name.trim().parse().ok())
        .collect();
    for name in named {
        headers.remove(name);
    }
    for name in [
        "connection",
        "keep-alive",
        "proxy-connection",
        "proxy-authorization",
        "te",
        "transfer-encoding",
        "upgrade",
    ] {
        headers.remove(name);
    }
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE);
    content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"))
}

pub fn set_key(headers: &mut HeaderMap, key: &str) {
    headers.remove(API_KEY);
    headers.remove(header::AUTHORIZATION);
    if let Ok(mut value) = HeaderValue::try_from(format!("Bearer {key}")) {
        value.set_sensitive(true);
        headers.insert(header::AUTHORIZATION, value);
    }
}
