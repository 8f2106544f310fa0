//! Clients: [`send`] for most requests, [`Connection`] to choose the HTTP version or TLS, and
//! [`RawConnection`] for what no HTTP library will send.

mod connection;
mod raw;

use std::io::Read;

use http::HeaderMap;
use serde_json::Value;

pub(crate) use connection::Duplex;
pub use connection::{Connection, Http};
pub use raw::RawConnection;

use crate::{JSON, TIMEOUT};

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    /// The connection broke before the body's end.
    pub broke: bool,
}

/// A response whose head has arrived. Dropping it hangs up.
pub struct OpenReply {
    reply: Reply,
    body: ureq::BodyReader<'static>,
}

/// A URL's host and port.
pub fn address(url: &str) -> &str {
    url.split_once("://").unwrap().1
}

/// Sends a request on a connection of its own. A body is JSON unless `headers` say otherwise.
#[track_caller]
pub fn send(
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: impl AsRef<[u8]>,
) -> OpenReply {
    try_send(method, url, headers, body).unwrap()
}

/// An error if no head arrives.
pub fn try_send(
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: impl AsRef<[u8]>,
) -> Result<OpenReply, ureq::Error> {
    exchange(method, url, headers, body.as_ref())
}

/// Not generic, so that it is compiled once and not in every test binary.
fn exchange(
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> Result<OpenReply, ureq::Error> {
    let config = ureq::config::Config::builder().proxy(None).http_status_as_error(false);
    let agent = config.timeout_global(Some(TIMEOUT)).build().new_agent();
    let mut request = http::Request::builder().method(method).uri(url);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    let response = if body.is_empty() {
        agent.run(request.body(())?)
    } else if headers.iter().any(|(name, _)| *name == "content-type") {
        agent.run(request.body(body)?)
    } else {
        agent.run(request.header("content-type", JSON).body(body)?)
    };
    let (head, body) = response?.into_parts();
    let (status, headers) = (head.status.as_u16(), head.headers);
    let reply = Reply { status, headers, body: Vec::new(), broke: false };
    Ok(OpenReply { reply, body: body.into_reader() })
}

impl OpenReply {
    pub fn status(&self) -> u16 {
        self.reply.status
    }

    /// Reads until `text` has arrived, and gives everything so far.
    #[track_caller]
    pub fn until(&mut self, text: &str) -> String {
        self.read_until(text, |reply| reply.text().contains(text));
        self.reply.text()
    }

    /// Reads until what has arrived meets a condition.
    #[track_caller]
    pub fn read_until(&mut self, what: &str, is_enough: impl Fn(&Reply) -> bool) {
        while !is_enough(&self.reply) {
            let mut buffer = [0; 1 << 14];
            let length = self.body.read(&mut buffer).unwrap_or(0);
            assert!(length > 0, "no {what:?} in {}", self.reply.text());
            self.reply.body.extend(&buffer[..length]);
        }
    }

    pub fn finish(mut self) -> Reply {
        self.reply.broke = self.body.read_to_end(&mut self.reply.body).is_err();
        self.reply
    }
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Without the comments that the proxy sends if a rescue keeps it waiting.
    pub fn without_keep_alives(&self) -> Vec<u8> {
        self.text().replace(": plumbline is waiting for a backend\n\n", "").into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {}", self.text()))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        Some(self.headers.get(name)?.to_str().unwrap())
    }

    /// Checks that it is OpenAI's error, with this status, and names the limit.
    #[track_caller]
    pub fn assert_refused(&self, status: u16, limit: &str) {
        assert_eq!(self.status, status, "{}", self.text());
        assert_eq!(self.header("content-type"), Some(JSON));
        let error = &self.json()["error"];
        assert!(error["type"].is_string() && error["code"].is_string(), "{error}");
        assert!(error["message"].as_str().unwrap().contains(&format!("limits.{limit}")), "{error}");
    }
}
