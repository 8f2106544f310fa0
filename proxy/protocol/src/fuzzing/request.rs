//! A client's body.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Method};
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::depth::Depth;
use crate::json::RequestJson;
use crate::request::Content;
use crate::routes;

const JSON: &str = "application/json";
const ROUTES: [(&str, &str); 6] = [
    ("/v1/chat/completions", JSON),
    ("/v1/completions", JSON),
    ("/v1/responses", JSON),
    ("/v1/messages", JSON),
    ("/v1/audio/speech", JSON),
    ("/v1/audio/transcriptions", "multipart/form-data; boundary=b"),
];

/// Reading a body changes no byte of it, an edit changes one field, and its depth is measured
/// alike in any pieces. serde_json's tree is the oracle.
pub fn request(input: &[u8]) {
    let body = Bytes::copy_from_slice(input);
    for (route, content_type) in ROUTES {
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, content_type.parse().unwrap())]);
        let api = routes::api_of(&Method::POST, route).unwrap();
        let Some(read) = api.read(&headers, body.clone()) else { continue };
        serde_json::from_slice::<IgnoredAny>(&read.chat.to_bytes()).unwrap();
        assert_eq!(read.original.unwrap_or(Content::Json(read.chat)).to_bytes(), input);
    }

    let admits = |limit, size| {
        let mut depth = Depth::new(limit);
        input.chunks(size).all(|piece| depth.admits(piece))
    };
    assert!(super::piece_sizes(input).iter().all(|&size| admits(3, size) == admits(3, usize::MAX)));

    let Ok(mut fields) = serde_json::from_slice::<Map<String, Value>>(input) else { return };
    // Not its exact depth: the tree keeps only the last of two fields with one name.
    assert!(!admits(fields.values().map(depth).max().unwrap_or(0), usize::MAX));
    let mut request = RequestJson::parse(body).unwrap();
    for (name, value) in &fields {
        assert_eq!(&request.get::<Value>(name).unwrap_or_default(), value);
    }
    request.set("model", "other");
    request.remove("stream");
    fields.insert("model".into(), "other".into());
    fields.remove("stream");
    assert_eq!(serde_json::from_slice::<Map<_, _>>(&request.to_bytes()).unwrap(), fields);
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
