//! The time that a template's `strftime_now` sees.

use std::str::FromStr;

use jiff::civil::DateTime;
use jiff::fmt::strtime;
use jiff::fmt::temporal::Pieces;

use crate::python::{self, Buffer, exception};

/// A date and a time of day with no zone, like Python's `datetime.now()`.
///
/// It parses from RFC 3339, and keeps the time as written whatever the offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalTime(DateTime);

impl FromStr for LocalTime {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let pieces =
            Pieces::parse(text).map_err(|_| "expected a time like 2026-01-15T12:00:00Z")?;
        Ok(Self(pieces.date().to_datetime(pieces.time().unwrap_or_default())))
    }
}

impl LocalTime {
    /// The present, in this machine's zone.
    pub fn now() -> Self {
        Self(jiff::Zoned::now().datetime())
    }

    /// The day, as in `2026-01-15`.
    pub fn date(self) -> String {
        self.0.date().to_string()
    }

    /// As glibc writes it in the C locale.
    pub(crate) fn strftime(self, mut rest: &str, out: &mut Buffer) -> python::Result<()> {
        while let Some(at) = rest.find('%').filter(|at| at + 1 < rest.len()) {
            out.push(&rest[..at])?;
            let flags = rest[at + 1..].bytes().take_while(|byte| b"-_0^".contains(byte)).count();
            let directive;
            (directive, rest) = rest[at..].split_at(rest[at..].ceil_char_boundary(flags + 2));
            let format = match directive {
                "%c" => "%a %b %e %H:%M:%S %Y",
                "%x" => "%m/%d/%y",
                "%X" => "%H:%M:%S",
                "%r" => "%I:%M:%S %p",
                "%f" => "%6f",
                "%z" | "%Z" => "",
                _ => directive,
            };
            let text = strtime::format(format, self.0);
            out.push(
                &text.map_err(|_| exception!("strftime_now does not support {directive:.8}"))?,
            )?;
        }
        out.push(rest)
    }
}
