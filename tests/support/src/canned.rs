//! A response whose every byte a test chooses.

use std::io;

use bytes::Bytes;

use crate::server::{ResponseWriter, cut};

pub const EVENT_STREAM: &str = "text/event-stream";
pub const JSON: &str = "application/json";

#[derive(Clone)]
pub struct Canned {
    pub status: u16,
    /// With `content-length` or `connection: close` among them, the body isn't chunked.
    pub headers: Vec<(&'static str, String)>,
    pub pieces: Vec<Bytes>,
    pub then: Then,
}

/// What follows the last piece.
#[derive(Clone)]
pub enum Then {
    Ends,
    /// This piece comes for as long as anyone listens.
    Repeats(Bytes),
    Hangs,
    /// The connection closes.
    Breaks,
}

impl Canned {
    /// With a `Content-Length`.
    pub fn whole(content_type: &str, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        Self::stream(content_type, [body.clone()]).header("content-length", &body.len().to_string())
    }

    /// Each piece is one HTTP chunk.
    pub fn stream(content_type: &str, pieces: impl IntoIterator<Item: Into<Bytes>>) -> Self {
        let pieces = pieces.into_iter().map(Into::into).collect();
        Self { status: 200, headers: vec![], pieces, then: Then::Ends }
            .header("content-type", content_type)
    }

    /// In HTTP chunks of at most `piece` bytes.
    pub fn split(content_type: &str, body: impl AsRef<[u8]>, piece: usize) -> Self {
        Self::stream(content_type, body.as_ref().chunks(piece).map(Vec::from))
    }

    pub fn with_status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.to_owned()));
        self
    }

    pub fn then(self, then: Then) -> Self {
        Self { then, ..self }
    }

    pub fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.pieces.concat()
    }

    pub fn write_to(&self, out: &mut ResponseWriter) -> io::Result<()> {
        let headers: Vec<_> = self.headers.iter().map(|(name, value)| (*name, &**value)).collect();
        out.head(self.status, &headers)?;
        out.write_each(self.pieces.iter().map(|piece| &piece[..]))?;
        match &self.then {
            Then::Ends => out.end(),
            Then::Repeats(piece) => loop {
                out.write(piece)?;
            },
            Then::Hangs => out.hang(),
            Then::Breaks => cut(),
        }
    }
}
