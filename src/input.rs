//! Reads a command's input, a file or `-`, as people really save it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use plumbline_common::text;

/// The most that one text or one line may hold: well above a request with many images.
const MAX_BYTES: u64 = 256 << 20;

/// One line that isn't blank, without its line end.
pub struct Line {
    /// Counted from 1, blank lines included.
    pub number: usize,
    pub text: String,
}

/// Reads the whole input as UTF-8, without a byte order mark.
pub fn text(path: &Path) -> Result<String> {
    match text::read_bytes(open(path)?, MAX_BYTES).and_then(text::decode) {
        Err(text::Error::Io(cause)) => {
            Err(cause).with_context(|| format!("cannot read {}", path.display()))
        }
        read => read.map_err(describe).with_context(|| path.display().to_string()),
    }
}

/// Reads the input a line at a time, skipping blank lines.
pub fn lines(path: &Path) -> Result<impl Iterator<Item = Result<Line>> + use<>> {
    let mut reader = open(path)?;
    let name = path.display().to_string();
    let mut number = 0;
    Ok(std::iter::from_fn(move || {
        loop {
            number += 1;
            match read_line(&mut reader).with_context(|| format!("{name}, line {number}")) {
                Ok(Some(text)) if text.trim().is_empty() => {}
                line => return line.transpose().map(|text| Ok(Line { number, text: text? })),
            }
        }
    }))
}

fn read_line(reader: &mut impl BufRead) -> Result<Option<String>> {
    let mut bytes = Vec::new();
    if reader.take(MAX_BYTES + 1).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(None);
    }
    if bytes.len() as u64 > MAX_BYTES {
        return Err(describe(text::Error::TooLarge { max_bytes: MAX_BYTES }));
    }
    let mut line = text::decode(bytes).map_err(describe)?;
    line.truncate(line.trim_end_matches(['\r', '\n']).len());
    Ok(Some(line))
}

fn open(path: &Path) -> Result<Box<dyn BufRead>> {
    let cannot_read = || format!("cannot read {}", path.display());
    let mut reader: Box<dyn BufRead> = if path == Path::new("-") {
        Box::new(io::stdin().lock())
    } else {
        Box::new(BufReader::new(File::open(path).with_context(cannot_read)?))
    };
    let start = reader.fill_buf().with_context(cannot_read)?;
    if start.starts_with(b"\xFF\xFE") || start.starts_with(b"\xFE\xFF") {
        bail!("{} is UTF-16; save it as UTF-8", path.display());
    }
    Ok(reader)
}

/// In words that suit a line as well as a file.
fn describe(error: text::Error) -> anyhow::Error {
    match error {
        text::Error::Io(cause) => cause.into(),
        text::Error::TooLarge { max_bytes } => anyhow!("longer than {} MiB", max_bytes >> 20),
        text::Error::NotUtf8 { at } => anyhow!("not UTF-8 at byte {at}"),
    }
}
