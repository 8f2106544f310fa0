//! The methods of `str`. Indices count code points.

use std::ops::Range;

use unicode_general_category::{GeneralCategory as Category, get_general_category};

use super::{Args, Buffer, Result, Value, collect, exception, format, meter, print, required};

/// All of Python's, so that one which is not supported fails instead of being undefined.
#[rustfmt::skip]
pub const METHODS: &[&str] = &[
    "strip", "startswith", "endswith", "split", "lstrip", "rstrip", "replace", "capitalize",
    "casefold", "center", "count", "encode", "expandtabs", "find", "format", "format_map", "index",
    "isalnum", "isalpha", "isascii", "isdecimal", "isdigit", "isidentifier", "islower", "isnumeric",
    "isprintable", "isspace", "istitle", "isupper", "join", "ljust", "lower", "maketrans",
    "partition", "removeprefix", "removesuffix", "rfind", "rindex", "rjust", "rpartition", "rsplit",
    "splitlines", "swapcase", "title", "translate", "upper", "zfill",
];

/// Python counts the four ASCII separators as white space, which Unicode does not.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

pub fn is_letter(c: char) -> bool {
    get_general_category(c).abbreviation().starts_with('L')
}

pub fn is_printable(c: char) -> bool {
    c == ' ' || !get_general_category(c).abbreviation().starts_with(['C', 'Z'])
}

/// `text` is the receiver's own, which may be markup.
pub fn call(receiver: &Value, text: &str, name: &str, args: Args) -> Result<Value> {
    meter::copy(text.len())?;
    let arguments = args.positional.iter().chain(args.keywords.iter().map(|(_, value)| value));
    arguments.filter_map(Value::as_str).try_for_each(meter::scan)?;
    let list =
        |pieces: &mut dyn Iterator<Item = &str>| collect(pieces.map(|p| Ok(receiver.like(p))));
    let is_markup = matches!(receiver, Value::Markup(_));
    // Markup escapes the strings that are put into it.
    let insert = |out: &mut Buffer, value: &Value| match value.str()? {
        _ if is_markup => print::write_html(out, value),
        text => out.push(text),
    };
    let mut out = Buffer::default();
    match name {
        "strip" | "lstrip" | "rstrip" => out.push(strip(text, name, args)?)?,
        "split" | "rsplit" => {
            let backward = name == "rsplit";
            let mut pieces = split(text, backward, args, list)?;
            if backward {
                pieces.reverse();
            }
            return Value::list(pieces);
        }
        "splitlines" => {
            let [keep_ends] = args.bind(["keepends"])?;
            meter::scan(text)?;
            return Value::list(list(&mut lines(text, keep_ends.is_some_and(|v| v.is_true())))?);
        }
        "partition" | "rpartition" => {
            let separator = args.one("")?;
            let separator = non_empty(separator.str()?)?;
            let around = |(before, after)| [before, separator, after];
            let pieces = match name {
                "partition" => text.split_once(separator).map_or([text, "", ""], around),
                _ => text.rsplit_once(separator).map_or(["", "", text], around),
            };
            return Value::tuple(list(&mut pieces.into_iter())?);
        }
        "startswith" | "endswith" | "find" | "rfind" | "index" | "rindex" | "count" => {
            return search(text, name, args);
        }
        "removeprefix" => out.push(text.strip_prefix(args.one("")?.str()?).unwrap_or(text))?,
        "removesuffix" => out.push(text.strip_suffix(args.one("")?.str()?).unwrap_or(text))?,
        "replace" => {
            let [old, new, count] = args.unnamed()?;
            let (old, new, mut done) = (required(old)?, required(new)?, 0);
            new.str()?;
            for (at, found) in text.match_indices(old.str()?).take(limit(count)?) {
                out.push(&text[done..at])?;
                insert(&mut out, &new)?;
                done = at + found.len();
            }
            out.push(&text[done..])?;
        }
        "join" => {
            for (index, item) in args.one("")?.iter()?.enumerate() {
                out.push(if index > 0 { text } else { "" })?;
                insert(&mut out, &item?)?;
            }
        }
        "center" | "ljust" | "rjust" | "zfill" => pad(&mut out, text, name, args)?,
        "format" if !is_markup => return format::braces(text, &args),
        _ => {
            meter::spend(text.len() / 2)?;
            if let Some(holds) = classify(text, name) {
                return args.none().map(|()| holds.into());
            }
            let unsupported = || exception!("the method '{name}' is not supported here");
            out.push(&change_case(text, name).ok_or_else(unsupported)?)?;
            args.none()?;
        }
    }
    Ok(receiver.like(out.into_string()))
}

fn non_empty(separator: &str) -> Result<&str> {
    if separator.is_empty() { Err(exception!("empty separator")) } else { Ok(separator) }
}

/// A maximum number of replacements or splits, where negative means no limit.
fn limit(count: Option<Value>) -> Result<usize> {
    Ok(count.map_or(Ok(-1), |count| count.int())?.try_into().unwrap_or(usize::MAX))
}

fn strip<'a>(text: &'a str, name: &str, args: Args) -> Result<&'a str> {
    let [chars] = args.unnamed()?;
    let chars = chars.as_ref().filter(|chars| !chars.is_none()).map(Value::str).transpose()?;
    // If the meter runs out, stripping stops, and so does the render.
    let strips = |c| match chars {
        Some(chars) => meter::copy(chars.len()).is_ok() && chars.contains(c),
        None => meter::spend(1).is_ok() && is_space(c),
    };
    let text = if name == "rstrip" { text } else { text.trim_start_matches(strips) };
    Ok(if name == "lstrip" { text } else { text.trim_end_matches(strips) })
}

/// Hands `gather` the pieces, last first if `backward`.
fn split(
    text: &str,
    backward: bool,
    args: Args,
    gather: impl Fn(&mut dyn Iterator<Item = &str>) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let [separator, most] = args.bind(["sep", "maxsplit"])?;
    let mut pieces = limit(most)?.saturating_add(1);
    if let Some(separator) = separator.filter(|separator| !separator.is_none()) {
        let separator = non_empty(separator.str()?)?;
        return match backward {
            true => gather(&mut text.rsplitn(pieces, separator)),
            false => gather(&mut text.splitn(pieces, separator)),
        };
    }
    meter::scan(text)?;
    let mut rest = text;
    gather(&mut std::iter::from_fn(|| {
        pieces = pieces.checked_sub(1)?;
        let (whole, cut) = if backward {
            let whole = rest.trim_end_matches(is_space);
            (whole, whole.rsplit_once(is_space).map(|(rest, word)| (word, rest)))
        } else {
            let whole = rest.trim_start_matches(is_space);
            (whole, whole.split_once(is_space))
        };
        let word;
        (word, rest) = cut.filter(|_| pieces > 0).unwrap_or((whole, ""));
        Some(word).filter(|word| !word.is_empty())
    }))
}

/// `str.splitlines`.
pub fn lines(mut rest: &str, keep_ends: bool) -> impl Iterator<Item = &str> {
    let is_end =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        let (at, end) = rest.match_indices(is_end).next().unwrap_or((rest.len(), ""));
        let next = at + if rest[at..].starts_with("\r\n") { 2 } else { end.len() };
        let line = &rest[..if keep_ends { next } else { at }];
        rest = &rest[next..];
        (next > 0).then_some(line)
    })
}

/// The optional `start` and `end` of a search. The start may lie past the end.
pub fn bounds(length: usize, start: Option<Value>, end: Option<Value>) -> Result<Range<usize>> {
    let place = |bound: Option<Value>, open: usize| {
        let Some(bound) = bound.filter(|bound| !bound.is_none()) else { return Ok(open) };
        let index = bound.int()?;
        Value::Int(if index < 0 { index + length as i128 } else { index }).count()
    };
    Ok(place(start, 0)?..place(end, length)?.min(length))
}

fn search(text: &str, name: &str, args: Args) -> Result<Value> {
    let [wanted, start, end] = args.unnamed()?;
    let wanted = required(wanted)?;
    let (skipped, window) = if start.is_none() && end.is_none() {
        (0, Some(text))
    } else {
        meter::scan(text)?;
        let range = bounds(text.chars().count(), start, end)?;
        let byte = |index| text.char_indices().nth(index).map_or(text.len(), |(at, _)| at);
        (range.start, (range.start <= range.end).then(|| &text[byte(range.start)..byte(range.end)]))
    };
    if name.ends_with("with") {
        for affix in wanted.as_tuple().unwrap_or(std::slice::from_ref(&wanted)) {
            let affix = affix.str()?;
            meter::copy(affix.len())?;
            let has = |t: &str| {
                if name == "endswith" { t.ends_with(affix) } else { t.starts_with(affix) }
            };
            if window.is_some_and(has) {
                return Ok(true.into());
            }
        }
        return Ok(false.into());
    }
    let wanted = wanted.str()?;
    meter::scan(text)?;
    if name == "count" {
        return Ok(window.map_or(0, |window| window.matches(wanted).count()).into());
    }
    let found = window.and_then(|window| {
        let at = if name.starts_with('r') { window.rfind(wanted) } else { window.find(wanted) }?;
        Some(Value::from(skipped + window[..at].chars().count()))
    });
    found
        .or(name.ends_with("find").then_some(Value::Int(-1)))
        .ok_or_else(|| exception!("substring not found"))
}

fn pad(out: &mut Buffer, mut text: &str, name: &str, args: Args) -> Result<()> {
    let [width, fill] = args.unnamed()?;
    let width = required(width)?.count()?;
    let fill = fill.as_ref().map_or(Ok(if name == "zfill" { "0" } else { " " }), Value::str)?;
    if fill.chars().count() != 1 {
        return Err(exception!("the fill must be one character"));
    }
    let room = width.saturating_sub(text.chars().count());
    if name == "zfill" && text.starts_with(['+', '-']) {
        out.push(&text[..1])?;
        text = &text[1..];
    }
    let before = match name {
        "ljust" => 0,
        "center" => room / 2 + (room & width & 1),
        _ => room,
    };
    out.repeat(fill, before)?;
    out.push(text)?;
    out.repeat(fill, room - before)
}

/// The `is…` methods.
pub fn classify(text: &str, name: &str) -> Option<bool> {
    let all = |test: fn(char) -> bool| !text.is_empty() && text.chars().all(test);
    let any = |test: fn(char) -> bool| text.chars().any(test);
    fn is_decimal(c: char) -> bool {
        get_general_category(c) == Category::DecimalNumber
    }
    Some(match name {
        "isspace" => all(is_space),
        "isalpha" => all(is_letter),
        "isalnum" => all(|c| is_letter(c) || c.is_numeric()),
        "isdecimal" => all(is_decimal),
        // Some other numerals, such as superscripts, are digits too; no table here tells which.
        "isdigit" if all(char::is_numeric) && !all(is_decimal) => return None,
        "isdigit" => all(is_decimal),
        "isnumeric" if all(|c| c.is_numeric() || ideograph(c)) && any(ideograph) => return None,
        "isnumeric" => all(char::is_numeric),
        "isascii" => text.is_ascii(),
        "isprintable" => text.chars().all(is_printable),
        "islower" => any(char::is_lowercase) && !any(char::is_uppercase),
        "isupper" => any(char::is_uppercase) && !any(char::is_lowercase),
        "istitle" => any(is_cased) && title(text) == text,
        "isidentifier" if text.is_ascii() => {
            all(|c| c.is_alphanumeric() || c == '_') && !text.starts_with(char::is_numeric)
        }
        _ => return None,
    })
}

fn ideograph(c: char) -> bool {
    get_general_category(c) == Category::OtherLetter
}

fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase() || get_general_category(c) == Category::TitlecaseLetter
}

fn change_case(text: &str, name: &str) -> Option<String> {
    let swap = |c: char| match c.is_uppercase() {
        true => c.to_lowercase().to_string(),
        false => c.to_uppercase().to_string(),
    };
    Some(match name {
        "lower" => text.to_lowercase(),
        "upper" => text.to_uppercase(),
        "casefold" if text.is_ascii() => text.to_lowercase(),
        "swapcase" => text.chars().map(swap).collect(),
        "capitalize" => capitalize(text),
        "title" => title(text),
        _ => return None,
    })
}

fn title(text: &str) -> String {
    let words = text.split_inclusive(|c| !is_cased(c));
    words.map(capitalize).collect()
}

fn capitalize(text: &str) -> String {
    let Some(first) = text.chars().next() else { return String::new() };
    // Lowering the whole keeps the context that a final sigma needs.
    let lowered = text.to_lowercase();
    let rest = lowered.chars().skip(first.to_lowercase().count());
    let titled = match first {
        // These letters' title case is not their upper case: four digraphs, and Georgian.
        'Ǆ'..='ǆ' => "ǅ".into(),
        'Ǉ'..='ǉ' => "ǈ".into(),
        'Ǌ'..='ǌ' => "ǋ".into(),
        'Ǳ'..='ǳ' => "ǲ".into(),
        'ა'..='ჿ' => first.to_string(),
        _ => first.to_uppercase().to_string(),
    };
    // Of a ligature that becomes several letters, only the first is a capital.
    let mut titled = titled.chars();
    titled.next().into_iter().chain(titled.flat_map(char::to_lowercase)).chain(rest).collect()
}
