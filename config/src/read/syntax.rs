//! Mistakes of TOML itself.
//!
//! The parser can go on past one, but it then guesses: it drops keys, and takes secrets for other
//! values. So each broken line is blanked, and the text is parsed again.

use std::ops::Range;

use toml::de::DeTable;

use super::report::Mistake;

/// Each costs a pass over the file.
const MAX_BROKEN_LINES: usize = 10;

/// Valid TOML with everything in its old place, and what had to be blanked for that.
pub(super) fn blank_errors(text: &str) -> (String, Vec<Mistake>) {
    let (mut blanked, mut mistakes) = (text.to_owned(), Vec::new());
    while let Some((span, message)) = first_error(&blanked) {
        let start = text[..text.floor_char_boundary(span.start)].rfind('\n').map_or(0, |at| at + 1);
        let line = text[start..].lines().next().unwrap_or_default();
        let help = help(line.trim(), &message).map(str::to_owned);
        mistakes.push(Mistake::at(span, format!("not TOML: {message}"), help));

        let blank = if mistakes.len() > MAX_BROKEN_LINES || first_error(&blanked[..start]).is_some()
        {
            // The cause may lie in an earlier line.
            0..text.len()
        } else if stands_alone(line.trim()) && mistakes.len() < MAX_BROKEN_LINES {
            start..start + line.len()
        } else {
            start..text.len()
        };
        blanked.replace_range(blank.clone(), &" ".repeat(blank.len()));
    }
    (blanked, mistakes)
}

fn first_error(text: &str) -> Option<(Range<usize>, String)> {
    let (_, errors) = DeTable::parse_recoverable(text);
    let placed = errors.iter().map(|error| (error.span().unwrap_or_default(), error));
    let (span, error) = placed.min_by_key(|(span, _)| span.start)?;
    Some((span, error.message().to_owned()))
}

/// Whether the lines below mean the same without this one.
fn stands_alone(line: &str) -> bool {
    line.contains(['=', ':'])
        && !line.starts_with('[')
        && !line.ends_with(['[', '{', ',', '=', ':'])
        && !line.contains("'''")
        && !line.contains("\"\"\"")
}

fn help(line: &str, message: &str) -> Option<&'static str> {
    Some(match line.split_once('=').map(|(_, value)| value.trim_start()) {
        _ if line.contains('\r') => "save it with LF or CRLF line ends",
        _ if line.starts_with("```") => "leave out the Markdown fence",
        _ if line.contains(['“', '”', '‘', '’']) => "use straight quotes",
        _ if line.contains('\u{a0}') => "there is a no-break space in this line",
        _ if message.contains("duplicate") && line.starts_with('[') => {
            "a section appears once, and each entry of a list has double brackets"
        }
        _ if message.contains("duplicate") => return None,
        None if line.contains(':') => "this is TOML: write `key = value`",
        Some(value) if value.starts_with('"') && line.starts_with("when") => {
            "put single quotes around a condition, and double quotes within it"
        }
        Some(value) if value.starts_with(|c: char| c.is_alphanumeric() || c == '/') => {
            "anything but a number, `true` or `false` goes in quotes"
        }
        _ => return None,
    })
}
