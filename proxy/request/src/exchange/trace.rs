//! The W3C trace that a request is part of. Its headers are passed on like any others.

use http::HeaderMap;

/// `None` unless `traceparent` reads `VERSION-TRACE-PARENT-FLAGS`.
pub fn id_in(headers: &HeaderMap) -> Option<&str> {
    let mut fields = headers.get("traceparent")?.to_str().ok()?.split('-');
    let mut hex = |digits| {
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        fields.next().filter(|field| field.len() == digits && field.bytes().all(is_digit))
    };
    let (version, trace, _parent, _flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    (version != "ff" && trace.bytes().any(|digit| digit != b'0')).then_some(trace)
}
