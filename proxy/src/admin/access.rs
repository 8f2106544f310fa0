//! Who may change something through the admin listener, or read users' text on it.
//!
//! Loopback alone doesn't keep a web page out: the operator's browser is on loopback too. It can be
//! made to post across sites, or to take this listener for the page's own host by DNS rebinding.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, StatusCode};
use plumbline_common::key;
use plumbline_config::Config;
use plumbline_net::body::ApiError;

pub fn may_order(config: &Config, request: &Parts) -> Result<(), ApiError> {
    if could_be_from_a_page(&request.headers) {
        let message = "this route takes nothing that a web page could send: no Origin, and no form";
        return forbid("from_a_page", message);
    }
    is_operator(config, request, key::bearer(&request.headers))
}

/// The operator's own browser may, and can only give the token as a password. It sends that along
/// with any site's requests, so no order is taken on it.
pub fn may_read_text(config: &Config, request: &Parts) -> Result<(), ApiError> {
    let headers = &request.headers;
    let is_own_site =
        headers.get("sec-fetch-site").is_none_or(|it| it == "none" || it == "same-origin");
    if headers.contains_key(ORIGIN) || !is_own_site {
        return forbid("from_a_page", "it was asked for by another site");
    }
    is_operator(config, request, key::bearer(headers).or(password(headers).as_deref()))
}

fn password(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, encoded) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let pair = BASE64_STANDARD
        .decode(encoded.trim())
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    pair.splitn(2, |&byte| byte == b':').nth(1).map(<[u8]>::to_vec)
}

fn forbid(code: &'static str, message: &str) -> Result<(), ApiError> {
    Err(ApiError::new(StatusCode::FORBIDDEN, code, message))
}

fn is_operator(config: &Config, request: &Parts, presented: Option<&[u8]>) -> Result<(), ApiError> {
    match &config.admin_token {
        Some(token) if key::is_accepted(presented, [token.expose()]) => Ok(()),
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
            may_order(&config, &head).err().map(|error| error.code)
        };
        assert_eq!(refusal("[::1]:9090", None, ""), None);
        for admin in ["0.0.0.0:9090", "[::]:9090", "192.0.2.7:9090"] {
            assert_eq!(refusal(admin, None, "Bearer "), Some("no_admin_token"));
            assert_eq!(refusal(admin, Some("key"), "Bearer ke"), Some("invalid_admin_token"));
            assert_eq!(refusal(admin, Some("key"), "bearer key"), None);
        }
    }
}
