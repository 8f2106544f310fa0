//! `str()`, `repr()` and HTML escaping.

use super::{Buffer, Dict, Kind, Result, Text, Value, exception, meter, strings};

/// `str(value)`, except that markup stays markup.
pub fn to_str(value: &Value) -> Result<Value> {
    Ok(value.like(to_text(value)?))
}

/// `str(value)`.
pub fn to_text(value: &Value) -> Result<Text> {
    if let Value::Str(text) | Value::Markup(text) = value {
        return Ok(text.clone());
    }
    let mut out = Buffer::default();
    write(&mut out, value).map(|()| out.into_string().into())
}

pub fn write(out: &mut Buffer, value: &Value) -> Result<()> {
    match value {
        Value::Undefined(_) => Ok(()),
        Value::Str(text) | Value::Markup(text) => out.push(text),
        _ => write_repr(out, value),
    }
}

pub fn write_repr(out: &mut Buffer, value: &Value) -> Result<()> {
    match value {
        Value::Undefined(_) => out.push("Undefined"),
        Value::None => out.push("None"),
        Value::Bool(value) => out.push(if *value { "True" } else { "False" }),
        Value::Int(value) => out.push_display(value),
        Value::BigInt(digits) => out.push(digits),
        Value::Float(value) => out.push(&float(*value)),
        Value::Str(text) => write_quoted(out, text),
        Value::Markup(text) => wrap(out, "Markup(", ")", |out| write_quoted(out, text)),
        Value::Seq(seq) => {
            let items = |out: &mut Buffer| write_all(out, &seq.items, write_repr);
            match seq.kind {
                Kind::List => wrap(out, "[", "]", items),
                Kind::Tuple if seq.items.len() == 1 => wrap(out, "(", ",)", items),
                Kind::Tuple | Kind::Group => wrap(out, "(", ")", items),
                Kind::View(name) => wrap(out, &format!("{name}(["), "])", items),
                Kind::Parts => Err(exception!("it would print content parts as a Python list")),
                Kind::Range(Some([start, stop, 1])) => out.push(&format!("range({start}, {stop})")),
                Kind::Range(Some([start, stop, step])) => {
                    out.push(&format!("range({start}, {stop}, {step})"))
                }
                Kind::Range(None) => Err(exception!("printing this range is not supported")),
            }
        }
        Value::Dict(dict) => write_dict(out, dict),
        Value::Namespace(namespace) => {
            // A copy, because a namespace may hold itself.
            let attributes = namespace.attributes().filtered(|_, _| true)?;
            wrap(out, "<Namespace ", ">", |out| write_dict(out, &attributes))
        }
        // Python would print a memory address.
        _ => Err(exception!("cannot print {}", value.type_name())),
    }
}

fn write_dict(out: &mut Buffer, dict: &Dict) -> Result<()> {
    wrap(out, "{", "}", |out| {
        write_all(out, dict.iter(), |out, (key, value)| {
            write_repr(out, key)?;
            out.push(": ")?;
            write_repr(out, value)
        })
    })
}

fn wrap(
    out: &mut Buffer,
    open: &str,
    close: &str,
    inside: impl FnOnce(&mut Buffer) -> Result<()>,
) -> Result<()> {
    out.push(open)?;
    meter::nested(|| inside(out))?;
    out.push(close)
}

fn write_all<T>(
    out: &mut Buffer,
    items: impl IntoIterator<Item = T>,
    write: impl Fn(&mut Buffer, T) -> Result<()>,
) -> Result<()> {
    for (index, item) in items.into_iter().enumerate() {
        out.push(if index > 0 { ", " } else { "" })?;
        write(out, item)?;
    }
    Ok(())
}

fn write_quoted(out: &mut Buffer, text: &str) -> Result<()> {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push_char(quote)?;
    write_escaped(out, text, |c| match c {
        '\n' => Some("\\n".into()),
        '\r' => Some("\\r".into()),
        '\t' => Some("\\t".into()),
        _ if c == '\\' || c == quote => Some(format!("\\{c}")),
        ' '..='~' => None,
        _ if strings::is_printable(c) => None,
        _ => Some(backslash_escape(c)),
    })?;
    out.push_char(quote)
}

pub fn backslash_escape(c: char) -> String {
    match u32::from(c) {
        code @ ..=0xFF => format!("\\x{code:02x}"),
        code @ ..=0xFFFF => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    }
}

/// Writes `text`, with the characters replaced for which `escape` has a replacement.
pub fn write_escaped(
    out: &mut Buffer,
    text: &str,
    escape: impl Fn(char) -> Option<String>,
) -> Result<()> {
    meter::scan(text)?;
    let mut done = 0;
    for (at, c) in text.char_indices() {
        if let Some(escaped) = escape(c) {
            out.push(&text[done..at])?;
            out.push(&escaped)?;
            done = at + c.len_utf8();
        }
    }
    out.push(&text[done..])
}

/// MarkupSafe's `escape`, which leaves markup as it is.
pub fn write_html(out: &mut Buffer, value: &Value) -> Result<()> {
    if let Value::Markup(text) = value {
        return out.push(text);
    }
    write_escaped(out, to_str(value)?.str()?, |c| match c {
        '&' => Some("&amp;".into()),
        '<' => Some("&lt;".into()),
        '>' => Some("&gt;".into()),
        '"' | '\'' => Some(format!("&#{};", u32::from(c))),
        _ => None,
    })
}

/// The shortest digits that read back the same, with an exponent below 1e-4 and from 1e16 on.
pub fn float(value: f64) -> String {
    if !value.is_finite() {
        return value.to_string().to_lowercase();
    }
    let shortest = format!("{value:e}");
    // Of two equally near shortest forms Rust takes the larger, and Python the even one.
    let digits =
        shortest.bytes().take_while(|&byte| byte != b'e').filter(u8::is_ascii_digit).count();
    let nearest = Some(format!("{value:.*e}", digits - 1)).filter(|text| text.parse() == Ok(value));
    let (mantissa, exponent) = split_exponent(&nearest.unwrap_or(shortest));
    if !(-4..16).contains(&exponent) {
        return format!("{mantissa}e{exponent:+03}");
    }
    let sign = if value.is_sign_negative() { "-" } else { "" };
    let digits = mantissa.replace(['-', '.'], "");
    let Ok(last_whole) = usize::try_from(exponent) else {
        return format!("{sign}0.{}{digits}", "0".repeat(exponent.unsigned_abs() as usize - 1));
    };
    let digits = format!("{digits:0<width$}", width = last_whole + 2);
    format!("{sign}{}.{}", &digits[..=last_whole], &digits[last_whole + 1..])
}

/// The two halves of Rust's `{:e}`.
pub fn split_exponent(scientific: &str) -> (String, i32) {
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or((scientific, "0"));
    (mantissa.to_owned(), exponent.parse().unwrap_or(0))
}
