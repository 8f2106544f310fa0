//! Filters for text.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{flag, given};
use crate::builtins::functions;
use crate::python::numbers::Arithmetic;
use crate::python::{
    Args, Buffer, Result, Value, exception, meter, operators, print, required, strings,
};

/// Calls a string method on the printed value.
pub fn method(value: &Value, name: &str, args: Args) -> Result<Value> {
    let text = print::to_str(value)?;
    strings::call(&text, text.str()?, name, args)
}

pub fn escape(value: Value, args: Args) -> Result<Value> {
    args.none()?;
    let mut out = Buffer::default();
    print::write_html(&mut out, &value)?;
    Ok(Value::Markup(out.into_string().into()))
}

pub fn format(value: Value, args: Args) -> Result<Value> {
    let operand = match (args.positional.is_empty(), args.keywords.is_empty()) {
        (_, true) => Value::tuple(args.positional)?,
        (true, _) => functions::dict(args)?.into(),
        _ => return Err(exception!("format takes positional or keyword arguments, not both")),
    };
    operators::arithmetic(Arithmetic::Modulo, &print::to_str(&value)?, &operand)
}

pub fn replace(value: Value, args: Args) -> Result<Value> {
    let [old, new, count] = args.bind(["old", "new", "count"])?;
    let (old, new) = (print::to_str(&required(old)?)?, print::to_str(&required(new)?)?);
    let args = Args::of([old, new].into_iter().chain(given(count)));
    method(&Value::Str(print::to_text(&value)?), "replace", args)
}

pub fn indent(value: Value, args: Args) -> Result<Value> {
    let [width, first, blank] = args.bind(["width", "first", "blank"])?;
    let indent = match width.unwrap_or(Value::Int(4)) {
        text if text.as_str().is_some() => text,
        width => Buffer::build(|out| out.repeat(" ", width.count()?))?,
    };
    let (first, blank, mut out) = (flag(first), flag(blank), Buffer::default());
    meter::scan(value.str()?)?;
    for (index, line) in strings::lines(&format!("{}\n", value.str()?), false).enumerate() {
        let indented = if index == 0 { first } else { blank || !line.is_empty() };
        out.push(if index > 0 { "\n" } else { "" })?;
        out.push(if indented { indent.str()? } else { "" })?;
        out.push(line)?;
    }
    Ok(value.like(out.into_string()))
}

/// Unlike the method, this starts a word only after white space, a hyphen or an opening bracket.
pub fn title(value: Value, args: Args) -> Result<Value> {
    args.none()?;
    let text = print::to_text(&value)?;
    meter::spend(text.len())?;
    Buffer::build(|out| {
        for word in text.split_inclusive(|c| strings::is_space(c) || "-({[<".contains(c)) {
            let (first, rest) = word.split_at(word.ceil_char_boundary(1));
            out.push(&first.to_uppercase())?;
            out.push(&rest.to_lowercase())?;
        }
        Ok(())
    })
}

pub fn truncate(value: Value, args: Args) -> Result<Value> {
    let [length, kill_words, end, leeway] = args.bind(["length", "killwords", "end", "leeway"])?;
    let length = length.map_or(Ok(255), |length| length.count())?;
    let end = end.unwrap_or_else(|| "...".into());
    let room = length
        .checked_sub(end.length()?)
        .ok_or_else(|| exception!("no room for truncate's end"))?;
    if value.length()? <= length.saturating_add(given(leeway).map_or(Ok(5), |v| v.count())?) {
        return Ok(value);
    }
    meter::scan(value.str()?)?;
    let kept: String = value.str()?.chars().take(room).collect();
    let words =
        kept.rsplit_once(' ').filter(|_| !flag(kill_words)).map_or(&*kept, |(words, _)| words);
    operators::arithmetic(Arithmetic::Add, &value.like(words), &end)
}

/// What Python's `urllib.parse.quote` escapes.
const QUOTED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b'/');

pub fn urlencode(value: Value, args: Args) -> Result<Value> {
    args.none()?;
    if matches!(value, Value::Seq(_) | Value::Dict(_) | Value::Generator(_)) {
        return Err(exception!("urlencode of {} is not supported", value.type_name()));
    }
    let text = print::to_text(&value)?;
    Buffer::build(|out| utf8_percent_encode(&text, QUOTED).try_for_each(|piece| out.push(piece)))
}

pub fn wordcount(value: Value, args: Args) -> Result<Value> {
    args.none()?;
    let text = print::to_text(&value)?;
    meter::spend(text.len())?;
    let words = text.split(|c: char| !strings::is_letter(c) && !c.is_numeric() && c != '_');
    Ok(words.filter(|word| !word.is_empty()).count().into())
}
