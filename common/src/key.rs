//! Checks the key that a client presents.
//!
//! `==` stops at the first byte that differs, so its timing would give a key away byte by byte.

use http::HeaderMap;
use http::header::AUTHORIZATION;
use subtle::{Choice, ConstantTimeEq};

/// The token of an `Authorization: Bearer` header (RFC 6750, 2.1).
pub fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"Bearer ";
    let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then(|| token.trim_ascii_start())
}

/// A client's key, from where OpenAI's clients put it or else Anthropic's.
pub fn presented(headers: &HeaderMap) -> Option<&[u8]> {
    bearer(headers).or_else(|| Some(headers.get("x-api-key")?.as_bytes()))
}

/// Whether a key was presented and is one of `keys`. The time taken depends only on lengths.
pub fn is_accepted<'a>(presented: Option<&[u8]>, keys: impl IntoIterator<Item = &'a str>) -> bool {
    let Some(presented) = presented else { return false };
    let matches = keys.into_iter().map(|key| key.as_bytes().ct_eq(presented));
    matches.fold(Choice::from(0), |any, this| any | this).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_listed_key_under_the_bearer_scheme_is_accepted() {
        let accepts = |value: &str| {
            let headers = HeaderMap::from_iter([(AUTHORIZATION, value.parse().unwrap())]);
            is_accepted(bearer(&headers), ["first", "second"])
        };
        for right in ["Bearer first", "bearer second", "BEARER   first"] {
            assert!(accepts(right), "{right}");
        }
        for wrong in ["", "first", "Bearer ", "Bearer firs", "Bearer firsts", "Basic first"] {
            assert!(!accepts(wrong), "{wrong}");
        }
        assert!(!is_accepted(bearer(&HeaderMap::new()), [""]));
        assert!(!is_accepted(Some(b"first"), []));
    }
}
