//! Values that check themselves as they are read, so that a mistake is shown at its line.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use http::Uri;
use http::uri::{Authority, Scheme};
use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

// The schema's titles for the types that the reader treats specially.
pub(crate) const ADDRESS: &str = "address";
pub(crate) const CONDITION: &str = "condition";
pub(crate) const SECRET: &str = "key";
pub(crate) const URL: &str = "URL";

/// Stands for a key that was not fetched.
pub(crate) const UNREAD: &str = "unread";

/// A server's address. A trailing `/` or `/v1` is dropped, as people copy both from clients.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", title = URL, example = &"http://127.0.0.1:8000")]
pub struct BaseUrl {
    scheme: Scheme,
    authority: Authority,
    prefix: String,
}

impl BaseUrl {
    /// The host and port.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// The address of a route on this server. `path` starts with `/` and may have a query.
    pub fn join(&self, path: &str) -> Result<Uri, http::Error> {
        Uri::builder()
            .scheme(self.scheme.clone())
            .authority(self.authority.clone())
            .path_and_query(format!("{}{path}", self.prefix))
            .build()
    }
}

impl FromStr for BaseUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.contains('@') {
            // The text holds a password, so it is not repeated.
            return Err("a URL can't hold credentials: use `probe_key` or `api_key`".into());
        }
        if text.contains('?') {
            return Err("a URL can't have a query".into());
        }
        let name = if text.contains('=') { "this".into() } else { format!("`{text}`") };
        let bad = |why: &str| format!("{name} is not a URL like http://127.0.0.1:8000: {why}");
        let uri: Uri = text.parse().map_err(|error| bad(&format!("{error}")))?;
        let scheme = uri.scheme().filter(|scheme| [Scheme::HTTP, Scheme::HTTPS].contains(scheme));
        let scheme = scheme.ok_or_else(|| bad("it must start with http:// or https://"))?;
        let authority = uri.authority().filter(|authority| !authority.host().is_empty());
        let authority = authority.ok_or_else(|| bad("it has no host"))?;
        if authority.as_str() != authority.host() && authority.port_u16().is_none() {
            return Err(bad("its port is not a number up to 65535"));
        }
        let path = uri.path().trim_end_matches('/');
        if path.ends_with("/completions") {
            return Err(bad("leave out the route, from /v1 on"));
        }
        let prefix = path.strip_suffix("/v1").unwrap_or(path).to_owned();
        Ok(Self { scheme: scheme.clone(), authority: authority.clone(), prefix })
    }
}

impl TryFrom<String> for BaseUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", self.scheme, self.authority, self.prefix)
    }
}

/// Where to listen: `HOST:PORT`, or a port alone for loopback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", title = ADDRESS)]
pub struct ListenAddress(pub SocketAddr);

impl ListenAddress {
    pub(crate) fn loopback(port: u16) -> Self {
        Self((Ipv4Addr::LOCALHOST, port).into())
    }
}

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(port) = text.parse() {
            return Ok(Self::loopback(port));
        }
        let bad = |why: &str| format!("`{text}` is not an address like 127.0.0.1:8080: {why}");
        if text.trim().starts_with(':') {
            return Err(bad("for every interface, put 0.0.0.0 before the port"));
        }
        let found = text.trim().to_socket_addrs().map_err(|error| bad(&error.to_string()))?;
        found.min_by_key(SocketAddr::is_ipv6).map(Self).ok_or_else(|| bad("it names no host"))
    }
}

impl TryFrom<String> for ListenAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// A number from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "f64")]
#[schemars(title = "share", extend("minimum" = 0, "maximum" = 1))]
pub struct Fraction(pub(crate) f64);

impl Fraction {
    /// The number.
    pub fn get(self) -> f64 {
        self.0
    }
}

impl TryFrom<f64> for Fraction {
    type Error = String;

    fn try_from(value: f64) -> Result<Self, String> {
        if (0.0..=1.0).contains(&value) {
            Ok(Self(value))
        } else {
            Err(format!("{value} is not a share from 0 to 1 (write 5% as 0.05)"))
        }
    }
}

/// A key, given as text, `{ env = "NAME" }` or `{ file = "PATH" }`. It never prints.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Secret(String);

/// The reader has fetched a variable's or a file's text by the time that this type sees it.
impl JsonSchema for Secret {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Secret".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let [env, file] = ["env", "file"].map(|from| {
            serde_json::json!({
                "type": "object",
                "properties": { from: { "type": "string" } },
                "required": [from],
                "additionalProperties": false,
            })
        });
        schemars::json_schema!({ "title": SECRET, "anyOf": [{ "type": "string" }, env, file] })
    }
}

impl Secret {
    /// The key itself: visible ASCII, so it fits in a header.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Secret {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl FromStr for Secret {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let key = text.trim();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("a key must be one word of visible ASCII characters".into());
        }
        Ok(Self(key.to_owned()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The schema of what [`duration`] reads.
#[derive(JsonSchema)]
#[schemars(with = "String", title = "time", example = &"2s")]
pub(crate) struct Time;

/// The schema of what [`size`] reads.
#[derive(JsonSchema)]
#[schemars(with = "String", title = "size", example = &"512MiB")]
pub(crate) struct Size;

/// Keeps every deadline that is computed from a setting far from overflow.
const MAX_DURATION: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(input)?;
    match humantime::parse_duration(&text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(D::Error::custom(format!("`{text}` is longer than a day"))),
        Err(_) => Err(D::Error::custom(format!("`{text}` is not a time like \"500ms\" or \"2s\""))),
    }
}

pub(crate) fn some_duration<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    duration(input).map(Some)
}

pub(crate) fn some_size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    size(input).map(Some)
}

pub(crate) fn size<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    let text = String::deserialize(input)?;
    let size: bytesize::ByteSize = text.trim().parse().map_err(|_| {
        D::Error::custom(format!("`{text}` is not a size like \"512MiB\" or \"3GiB\""))
    })?;
    Ok(size.as_u64())
}

pub(crate) fn time_text(time: Duration) -> String {
    humantime::format_duration(time).to_string()
}

/// In the largest unit that is exact.
pub(crate) fn size_text(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let exact = units.into_iter().find(|(bits, _)| bytes > 0 && bytes.trailing_zeros() >= *bits);
    let (bits, unit) = exact.unwrap_or((0, "B"));
    format!("{}{unit}", bytes >> bits)
}
