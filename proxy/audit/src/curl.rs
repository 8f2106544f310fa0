//! The command that sends a request to a backend again.

use plumbline_fleet::backend::Backend;
use plumbline_protocol::json::RequestJson;

pub fn curl(backend: &Backend, request: &RequestJson) -> String {
    curl_to(backend, plumbline_protocol::chat::PATH, request)
}

pub fn curl_to(backend: &Backend, route: &str, request: &RequestJson) -> String {
    let quote = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let url = quote(&format!("{}{route}", backend.config.url));
    let key = if backend.config.probe_key.is_some() {
        " -H \"authorization: Bearer $PLUMBLINE_API_KEY\""
    } else {
        ""
    };
    // Outside its strings, where it can't hold them, JSON's line breaks mean nothing.
    let body = String::from_utf8_lossy(&request.to_bytes()).replace(['\n', '\r', '\t'], " ");
    format!("curl {url}{key} -H 'content-type: application/json' -d {}", quote(&body))
}
