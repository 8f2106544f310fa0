//! Transcripts and speech: a mock server, what it can answer, and the requests for it.

mod backend;
mod speech;
mod transcripts;

pub use backend::AudioBackend;
pub use speech::*;
pub use transcripts::*;

use serde_json::Value;

use crate::{Canned, NO_ADMISSION, OpenReply, Proxy, Reply, send};

/// Tells a test's requests from the proxy's own.
const CLIENT_HEADER: &str = "x-user";

/// `a` serves and `b` is its fallback. Neither is examined.
pub fn audio_pair(
    route: &'static str,
    a: Canned,
    b: Canned,
    settings: &str,
) -> (AudioBackend, AudioBackend, Proxy) {
    let (a, b) = (AudioBackend::start(route, a), AudioBackend::start(route, b));
    let proxy = Proxy::in_front_of(&[&a, &b], &[NO_ADMISSION, settings].concat());
    (a, b, proxy)
}

impl Proxy {
    /// Sends a request that an [`AudioBackend`] records, and returns at the response's head.
    #[track_caller]
    pub fn open_audio(&self, route: &str, content_type: &str, body: &[u8]) -> OpenReply {
        let headers = [(CLIENT_HEADER, "1"), ("content-type", content_type)];
        send("POST", &format!("{}{route}", self.url), &headers, body)
    }
}

impl Reply {
    /// The payloads of a stream's events. What isn't JSON is given as a string.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        let text = self.text();
        assert!(self.status == 200 && !self.broke && text.ends_with("\n\n"), "{text:.2000}");
        let data = text.lines().filter_map(|line| line.strip_prefix("data: "));
        data.map(|data| serde_json::from_str(data).unwrap_or(data.into())).collect()
    }
}
