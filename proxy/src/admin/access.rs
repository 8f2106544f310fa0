//! Who may change something through the admin listener.
//!
//! Loopback alone doesn't keep a web page out: the operator's browser is on loopback too. It can be
//! made to post across sites, or to take this listener for the page's own host by DNS rebinding.

use std::net::IpAddr;

use http::header::{CONTENT_TYPE, HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, StatusCode};
use plumbline_common::key;
use plumbline_config::Config;
use plumbline_net::body::ApiError;

pub fn check(config: &Config, request: &Parts) -> Result<(), ApiError> {
    let forbid = |code, message| Err(ApiError::new(StatusCode::FORBIDDEN, code, message));
    let headers = &request.headers;
    if could_be_from_a_page(headers) {
        let message = "this route takes nothing that a web page could send: no Origin, and no form";
        return forbid("from_a_page", message);
    }
    match &config.admin_token {
        Some(token) if key::is_accepted(key::bearer(headers), [token.expose()]) => Ok(()),
        Some(_) => {
            let message = "the admin token is missing or wrong";
            Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_admin_token", message))
        }
        None if !is_loopback(config.admin.0.ip()) => {
            let message =
                "the admin listener isn't on loopback, so this route needs an admin_token";
            forbid("no_admin_token", message)
        }
        None if !is_addressed_to_loopback(request) => {
            let message =
                "without an admin_token, the Host must be localhost or a loopback address";
            forbid("wrong_host", message)
        }
        None => Ok(()),
    }
}

/// Browsers name the origin of every POST. Old ones left it out for forms, which can't be JSON.
fn could_be_from_a_page(headers: &HeaderMap) -> bool {
    headers.contains_key(ORIGIN)
        || headers.contains_key("sec-fetch-site")
        || headers
            .get(CONTENT_TYPE)
            .is_some_and(|it| !it.as_bytes().starts_with(b"application/json"))
}

fn is_addressed_to_loopback(request: &Parts) -> bool {
    let named =
        request.headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    request.uri.authority().or(named.as_ref()).is_some_and(|authority| {
        let host = authority.host();
        host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
    })
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use http::header::AUTHORIZATION;

    use super::*;

    /// The tests through the binary listen on loopback only.
    #[test]
    fn a_listener_elsewhere_needs_a_token() {
        let refusal = |admin: &str, token: Option<&str>, sent: &str| {
            let mut config = Config::default();
            config.admin = admin.parse().unwrap();
            config.admin_token = token.map(|token| token.parse().unwrap());
            let request = http::Request::post("/").header(HOST, "[::1]:9090");
            let (head, ()) = request.header(AUTHORIZATION, sent).body(()).unwrap().into_parts();
            check(&config, &head).err().map(|error| error.code)
        };
        assert_eq!(refusal("[::1]:9090", None, ""), None);
        for admin in ["0.0.0.0:9090", "[::]:9090", "192.0.2.7:9090"] {
            assert_eq!(refusal(admin, None, "Bearer "), Some("no_admin_token"));
            assert_eq!(refusal(admin, Some("key"), "Bearer ke"), Some("invalid_admin_token"));
            assert_eq!(refusal(admin, Some("key"), "bearer key"), None);
        }
    }
}
