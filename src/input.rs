//! Reads a command's input, a file or `-`, as people really save it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use plumbline_common::text;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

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

/// Reads JSON values: one on each line, or spread over several. A list gives its items.
///
/// Lines are read as they come, so that a pipe is answered at once and a file may have any size.
/// A line that isn't JSON is handed on, and costs only itself.
pub fn json_rows(path: &Path) -> Result<impl Iterator<Item = Result<Line>> + use<>> {
    let (mut lines, name) = (lines(path)?, path.display().to_string());
    let (mut waiting, mut is_first) = (VecDeque::new(), true);
    Ok(std::iter::from_fn(move || {
        while waiting.is_empty() {
            let line = lines.next()?;
            let is_first = std::mem::take(&mut is_first);
            waiting = match line {
                Ok(line) if is_first && is_unfinished(&line.text) => {
                    rest_as_values(line, &mut lines, &name)
                }
                Ok(line) if is_first && line.text.trim_start().starts_with('[') => {
                    values_in(&line).unwrap_or([Ok(line)].into())
                }
                line => [line].into(),
            };
        }
        waiting.pop_front()
    }))
}

fn is_unfinished(json: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(json).is_err_and(|error| error.is_eof())
}

fn rest_as_values(
    first: Line,
    rest: impl Iterator<Item = Result<Line>>,
    name: &str,
) -> VecDeque<Result<Line>> {
    let (mut whole, mut number) = (first, 0);
    for line in rest {
        let Ok(line) = line else { return [line].into() };
        if (whole.text.len() + line.text.len()) as u64 > MAX_BYTES {
            let error = describe(text::Error::TooLarge { max_bytes: MAX_BYTES });
            return [Err(error.context(format!("{name} has no row on each line, and is")))].into();
        }
        let breaks = line.number - std::mem::replace(&mut number, line.number).max(whole.number);
        whole.text.extend(["\n".repeat(breaks), line.text]);
    }
    values_in(&whole).unwrap_or_else(|error| {
        let rows = || whole.text.lines().zip(whole.number..).filter(|(text, _)| !text.is_empty());
        // It may be a file of lines after all, whose first is cut short.
        if rows().nth(1).is_some_and(|(text, _)| text.starts_with('{') && text.ends_with('}')) {
            return rows()
                .map(|(text, number)| Ok(Line { number, text: text.to_owned() }))
                .collect();
        }
        [Err(anyhow!("{name} is not JSON: {error}"))].into()
    })
}

/// Each with the number of the line that it begins on.
fn values_in(Line { number, text }: &Line) -> serde_json::Result<VecDeque<Result<Line>>> {
    let (mut rows, mut number, mut counted) = (VecDeque::new(), *number, 0);
    for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value?;
        let items = if value.get().starts_with('[') {
            serde_json::from_str(value.get())?
        } else {
            vec![value]
        };
        for item in items {
            let start = item.get().as_ptr().addr() - text.as_ptr().addr();
            number += text[std::mem::replace(&mut counted, start)..start].matches('\n').count();
            rows.push_back(Ok(Line { number, text: item.get().to_owned() }));
        }
    }
    Ok(rows)
}

/// `path` itself, or the JSON files in it if it is a folder. A state folder stands for its incidents.
pub fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let folder = Some(path.join("incidents")).filter(|it| it.is_dir()).unwrap_or(path.to_owned());
    let entries = std::fs::read_dir(&folder).and_then(|all| all.map(|it| Ok(it?.path())).collect());
    let mut files: Vec<PathBuf> =
        entries.with_context(|| format!("cannot read {}", folder.display()))?;
    let is_hidden = |file: &Path| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    files.retain(|file| {
        file.extension().is_some_and(|it| it == "json" || it == "jsonl") && !is_hidden(file)
    });
    files.sort();
    ensure!(!files.is_empty(), "{} has no .json or .jsonl file", folder.display());
    Ok(files)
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
