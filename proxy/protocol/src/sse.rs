//! Cuts a byte stream into server-sent events, keeping each event's exact bytes.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};

/// Collects bytes and hands out whole events, each with the blank line that ends it.
#[derive(Default)]
pub struct Splitter {
    /// A piece that came as exactly one event, as nearly all do. It comes before `buffer`.
    whole: Option<Bytes>,
    buffer: BytesMut,
    /// Everything before this has been searched, so a long event is read once.
    searched: usize,
}

impl Splitter {
    pub fn push(&mut self, bytes: &[u8]) {
        if self.whole.is_none()
            && self.buffer.is_empty()
            && event_end(bytes, 0) == Some(bytes.len())
        {
            self.whole = Some(Bytes::copy_from_slice(bytes));
        } else {
            self.buffer.extend_from_slice(bytes);
        }
    }

    pub fn next_event(&mut self) -> Option<Bytes> {
        if self.whole.is_some() || self.buffer.is_empty() {
            return self.whole.take();
        }
        let end = event_end(&self.buffer, self.searched);
        self.searched = if end.is_some() { 0 } else { self.buffer.len() };
        Some(self.buffer.split_to(end?).freeze())
    }

    /// Whether the event being collected has more than `limit` bytes.
    pub fn overflows(&self, limit: u64) -> bool {
        self.searched as u64 > limit
    }

    /// What has not been handed out.
    pub fn take_rest(&mut self) -> Bytes {
        let Self { whole, buffer, .. } = std::mem::take(self);
        [&whole.unwrap_or_default()[..], &buffer].concat().into()
    }
}

/// Just after the first blank line that ends at `from` or later.
fn event_end(bytes: &[u8], from: usize) -> Option<usize> {
    let mut line_ends = memchr::memchr_iter(b'\n', bytes.get(from..)?).map(|at| from + at);
    let is_blank =
        |&at: &usize| matches!(&bytes[..at], [] | [b'\r'] | [.., b'\n'] | [.., b'\n', b'\r']);
    line_ends.find(is_blank).map(|at| at + 1)
}

/// An event's payload: its `data` lines, joined. `None` for a comment.
pub fn data(event: &[u8]) -> Option<Cow<'_, [u8]>> {
    let ends = memchr::memchr_iter(b'\n', event).chain([event.len()]);
    let mut lines = ends
        .scan(0, |start, end| event.get(std::mem::replace(start, end + 1)..end))
        .filter_map(|line| line.strip_prefix(b"data:"))
        .map(<[u8]>::trim_ascii);
    let mut data = Cow::Borrowed(lines.next()?);
    for line in lines {
        data.to_mut().push(b'\n');
        data.to_mut().extend_from_slice(line);
    }
    Some(data)
}

/// What an event's `event` line calls it.
pub fn name(event: &[u8]) -> Option<&[u8]> {
    let mut lines = event.split(|&byte| byte == b'\n');
    lines.find_map(|line| line.strip_prefix(b"event:")).map(<[u8]>::trim_ascii)
}

/// An event that has only data.
pub fn event(json: &serde_json::Value) -> Bytes {
    format!("data: {json}\n\n").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_however_the_bytes_arrive() {
        let events = ["data: a\n\n", ": hi\r\n\r\n", "\n", "data:b \r\ndata: c\n\n"];
        let stream = events.concat() + "data: rest";
        for size in 1..=stream.len() {
            let mut splitter = Splitter::default();
            let mut found = Vec::new();
            for piece in stream.as_bytes().chunks(size) {
                splitter.push(piece);
                found.extend(std::iter::from_fn(|| splitter.next_event()));
            }
            assert_eq!(found, events);
            assert_eq!(splitter.take_rest(), "data: rest");
        }
        let payloads = events.map(|event| data(event.as_bytes()).map(Cow::into_owned));
        assert_eq!(payloads, [Some(b"a".to_vec()), None, None, Some(b"b\nc".to_vec())]);
    }
}
