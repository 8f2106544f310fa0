//! A backend's stream.

use bytes::Bytes;
use http::Method;

use crate::chat::TemplateReader;
use crate::event::{Event, Payload};
use crate::json::RequestJson;
use crate::request::{Content, RequestInfo};
use crate::routes;
use crate::sse::{self, Splitter};

/// Any chunking gives the same events and loses no byte, and an event's text is its JSON's.
pub fn stream(input: &[u8]) {
    let (events, rest) = split(input, usize::MAX);
    assert_eq!([events.concat(), rest.to_vec()].concat(), input);
    for size in super::piece_sizes(input) {
        assert_eq!(split(input, size), (events.clone(), rest.clone()));
    }
    if !input.contains(&b'\r') {
        let with_crlf = Vec::from_iter(input.split(|&byte| byte == b'\n')).join(&b"\r\n"[..]);
        let (same, _) = split(&with_crlf, usize::MAX);
        assert!(same.iter().map(|it| sse::data(it)).eq(events.iter().map(|it| sse::data(it))));
    }

    for path in [
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/messages",
        "/v1/responses",
        "/v1/audio/transcriptions",
        "/v1/audio/speech",
    ] {
        let format = routes::api_of(&Method::POST, path).unwrap().format();
        let mut reader =
            format.reader(&RequestInfo::default(), &Content::Json(RequestJson::default()));
        for raw in &events {
            assert_eq!(Event::read(raw.clone(), &mut *reader).raw, raw);
        }
        reader.whole(&rest);
    }
    let mut reader = TemplateReader::default();
    for event in events.into_iter().map(|raw| Event::read(raw, &mut reader)) {
        let (Payload::Chunk(chunk), json) = (&event.payload, event.to_json()) else { continue };
        for (slot, choice) in json["choices"].as_array().into_iter().flatten().enumerate() {
            let content = choice["delta"]["content"].as_str();
            assert!(content.is_none_or(|content| chunk.deltas[slot].content == content));
            let arguments = choice["delta"]["tool_calls"][0]["function"]["arguments"].as_str();
            assert!(arguments.is_none_or(|it| chunk.deltas[slot].calls[0].arguments == it));
        }
    }
}

fn split(input: &[u8], size: usize) -> (Vec<Bytes>, Bytes) {
    let (mut splitter, mut events) = (Splitter::default(), Vec::new());
    for piece in input.chunks(size) {
        splitter.push(piece);
        events.extend(std::iter::from_fn(|| splitter.next_event()));
    }
    (events, splitter.take_rest())
}
