//! The bearer key that clients must present.

use std::fmt;
use std::str::FromStr;

use http::HeaderMap;
use plumbline_common::key;
use plumbline_common::text::trim_bom;

/// A key that can be sent in a header. It is never printed.
#[derive(Clone)]
pub struct Key(String);

/// Why a text is no [`Key`]. It doesn't repeat the text.
#[derive(Debug, thiserror::Error)]
#[error("a key must be 1 to {} visible ASCII characters, without spaces", Key::MAX_BYTES)]
pub struct BadKey;

impl Key {
    /// The longest key.
    pub const MAX_BYTES: usize = 4096;

    pub(super) fn is_in(&self, headers: &HeaderMap) -> bool {
        key::is_accepted(key::bearer(headers), [self.0.as_str()])
    }
}

impl FromStr for Key {
    type Err = BadKey;

    /// Drops what editors and `echo` put around a key: a BOM, spaces and line ends.
    fn from_str(text: &str) -> Result<Self, BadKey> {
        let key = trim_bom(text).trim();
        let fits = (1..=Self::MAX_BYTES).contains(&key.len());
        let is_visible = key.bytes().all(|byte| byte.is_ascii_graphic());
        (fits && is_visible).then(|| Self(key.to_owned())).ok_or(BadKey)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Key(..)")
    }
}
