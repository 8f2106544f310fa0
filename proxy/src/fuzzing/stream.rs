//! A backend's stream.

use bytes::Bytes;

use crate::api::{self, Event, Moulded, Payload};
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

    for mut reader in api::readers() {
        for raw in &events {
            assert_eq!(Event::read(raw.clone(), &mut *reader).raw, raw);
        }
        reader.whole(&rest);
    }
    let mut reader = Moulded::default();
    for event in events.into_iter().map(|raw| Event::read(raw, &mut reader)) {
        let (Payload::Chunk(chunk), json) = (&event.payload, event.to_json()) else { continue };
        for (slot, choice) in json["choices"].as_array().into_iter().flatten().enumerate() {
            let content = choice["delta"]["content"].as_str();
            assert!(content.is_none_or(|content| chunk.deltas[slot].content == content));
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
