//! Which headers cross the proxy.

use http::Request;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};

/// Names the cause when another backend than the first choice, or a nudge, gave the response.
pub const RESCUED: HeaderName = HeaderName::from_static("x-plumbline-rescued");
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// The same in a response, where a backend's own can't take its place.
pub const OUR_REQUEST_ID: HeaderName = HeaderName::from_static("x-plumbline-request-id");
/// Where Anthropic's clients put their key.
pub const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

/// What describes one connection only, besides the headers that `Connection` names.
fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authentication-info"
            | "proxy-authorization"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

/// Removes what describes one connection only (RFC 9110, sections 7.6.1 and 11.7).
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    while let Some(name) = headers.keys().find(|name| is_hop_by_hop(name)).cloned() {
        if name == header::CONNECTION {
            let named: Vec<HeaderName> = (items(headers, &name))
                .filter_map(|item| HeaderName::from_bytes(item).ok())
                .collect();
            for name in named {
                headers.remove(name);
            }
        } else if name == header::TRANSFER_ENCODING {
            // It was overruled, and the next hop would believe it (RFC 9112, section 6.3).
            headers.remove(header::CONTENT_LENGTH);
        }
        headers.remove(name);
    }
}

/// Whether a header that is a list has this item.
pub fn lists(headers: &HeaderMap, name: &HeaderName, item: &str) -> bool {
    items(headers, name).any(|listed| listed.eq_ignore_ascii_case(item.as_bytes()))
}

fn items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let lines = headers.get_all(name).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

/// Gives an HTTP/2 request the `Host` and the one `Cookie` that it would have in HTTP/1.1
/// (RFC 9113, sections 8.2.3 and 8.3.1), so that rules and backends see no difference.
pub fn spell_as_http1<B>(request: &mut Request<B>) {
    if let Some(Ok(host)) = request.uri().authority().map(|host| host.as_str().try_into()) {
        request.headers_mut().insert(header::HOST, host);
    }
    let crumbs = request.headers().get_all(header::COOKIE);
    let crumbs: Vec<&[u8]> = crumbs.iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(cookie) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        request.headers_mut().insert(header::COOKIE, cookie);
    }
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE);
    content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"))
}

/// Removes all by which a client proves who it is.
pub fn remove_credentials(headers: &mut HeaderMap) {
    for name in [header::AUTHORIZATION, API_KEY, HeaderName::from_static("api-key"), header::COOKIE]
    {
        headers.remove(name);
    }
}

/// Puts `key` in place of the client's credentials.
pub fn set_key(headers: &mut HeaderMap, key: &str) {
    remove_credentials(headers);
    if let Ok(mut value) = HeaderValue::try_from(format!("Bearer {key}")) {
        value.set_sensitive(true);
        headers.insert(header::AUTHORIZATION, value);
    }
}
