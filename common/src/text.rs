//! Reads UTF-8 text, up to a limit and without the byte order mark that Windows tools put first.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const BOM: &str = "\u{feff}";

/// Why a text could not be read. It follows "cannot read FILE: ", and never quotes the text.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system could not open or read it.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is over the caller's limit.
    #[error("it is larger than {}", size(*max_bytes))]
    TooLarge {
        /// The limit.
        max_bytes: u64,
    },
    /// It is in another encoding, or is not text.
    #[error("it is not saved as UTF-8")]
    NotUtf8 {
        /// The offset of the first bad byte, counted from after the byte order mark.
        at: usize,
    },
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            other => Self::new(io::ErrorKind::InvalidData, other),
        }
    }
}

/// Reads a file of at most `max_bytes`.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String, Error> {
    decode(read_bytes(File::open(path)?, max_bytes)?)
}

/// Reads `source` to its end, which must come within `max_bytes`. The bytes are left as they are.
pub fn read_bytes(source: impl Read, max_bytes: u64) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    source.take(max_bytes.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes { Err(Error::TooLarge { max_bytes }) } else { Ok(bytes) }
}

/// As [`read_text`], for bytes that are already in memory.
pub fn decode(mut bytes: Vec<u8>) -> Result<String, Error> {
    bytes.drain(..bytes.len() - without_bom(&bytes).len());
    String::from_utf8(bytes)
        .map_err(|error| Error::NotUtf8 { at: error.utf8_error().valid_up_to() })
}

/// For a parser that takes bytes, or a format such as PEM that need not be UTF-8 throughout.
pub fn without_bom(mut bytes: &[u8]) -> &[u8] {
    // A tool that adds a mark doesn't always look for one first.
    while let Some(rest) = bytes.strip_prefix(BOM.as_bytes()) {
        bytes = rest;
    }
    bytes
}

/// For text that something else decoded, such as a variable that was filled from a file.
pub fn trim_bom(text: &str) -> &str {
    text.trim_start_matches(BOM)
}

fn size(bytes: u64) -> String {
    match bytes.trailing_zeros() {
        20.. => format!("{} MiB", bytes >> 20),
        10.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} bytes"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_leading_marks_are_dropped() {
        for saved in ["a\u{feff}\r\n", "\u{feff}a\u{feff}\r\n", "\u{feff}\u{feff}a\u{feff}\r\n"] {
            assert_eq!(decode(saved.into()).unwrap(), "a\u{feff}\r\n");
            assert_eq!(trim_bom(saved).as_bytes(), without_bom(saved.as_bytes()));
        }
    }

    #[test]
    fn other_encodings_are_refused() {
        assert!(matches!(decode(b"\xEF\xBB\xBFcaf\xE9".into()), Err(Error::NotUtf8 { at: 3 })));
        assert!(matches!(decode(b"\xFF\xFEa\0".into()), Err(Error::NotUtf8 { at: 0 })));
    }

    #[test]
    fn reading_stops_at_the_limit() {
        assert_eq!(read_bytes(&b"abc"[..], 3).unwrap(), b"abc");
        for (max_bytes, named) in [(3, "3 bytes"), (8 << 10, "8 KiB"), (1 << 20, "1 MiB")] {
            let error = read_bytes(io::repeat(b'a'), max_bytes).unwrap_err();
            assert_eq!(error.to_string(), format!("it is larger than {named}"));
        }
    }

    #[test]
    fn a_missing_file_keeps_its_kind_of_error() {
        let error = read_text(Path::new("no such file"), 1).unwrap_err();
        assert_eq!(io::Error::from(error).kind(), io::ErrorKind::NotFound);
    }
}
