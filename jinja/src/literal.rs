//! Number and string literals. Each function gives the value and its length in the source.

use crate::python::{Result, Value, exception, numbers, print};

pub fn number(source: &str, may_be_float: bool) -> Result<(Value, usize)> {
    let bytes = source.as_bytes();
    let is = |at: usize, any_of: &[u8]| bytes.get(at).is_some_and(|byte| any_of.contains(byte));
    // The end of the digits from `at` on, if there are any. One underscore may part two.
    let digits = |mut at: usize, radix: u32| {
        let is_digit = |at: usize| bytes.get(at).is_some_and(|&b| char::from(b).is_digit(radix));
        is_digit(at).then(|| {
            while is_digit(at) || is(at, b"_") && is_digit(at + 1) {
                at += 1;
            }
            at
        })
    };
    let invalid = || exception!("invalid number");
    let whole = digits(0, 10).ok_or_else(invalid)?;
    let fraction = digits(whole + 1, 10).filter(|_| is(whole, b".")).unwrap_or(whole);
    let exponent = digits(fraction + 1 + usize::from(is(fraction + 1, b"+-")), 10);
    let end = exponent.filter(|_| is(fraction, b"eE")).unwrap_or(fraction);
    if may_be_float && end > whole {
        return Ok((Value::Float(numbers::parse_float(&source[..end])?.ok_or_else(invalid)?), end));
    }
    let radix =
        [(b"xX", 16), (b"oO", 8), (b"bB", 2)].into_iter().find(|(c, _)| is(0, b"0") && is(1, *c));
    let end = radix.and_then(|(_, radix)| digits(2, radix)).unwrap_or(whole);
    let value = numbers::parse_int(&source[..end], 0)?;
    let value = value.filter(|&value| value == 0 || end > whole || !is(0, b"0"));
    Ok((Value::Int(value.ok_or_else(invalid)?), end))
}

/// Jinja reads a string with Python's `unicode-escape` codec.
pub fn string(source: &str, quote: char) -> Result<(String, usize)> {
    let mut chars = source[1..].chars();
    let mut text = String::new();
    let unended = || exception!("a string has no end");
    loop {
        match chars.next().ok_or_else(unended)? {
            c if c == quote => return Ok((text, source.len() - chars.as_str().len())),
            '\\' => {
                let escape = chars.as_str();
                let (rest, c) = unescape(escape, chars.next().ok_or_else(unended)?)?;
                text.push_str(&c);
                chars = rest.chars();
            }
            c => text.push(c),
        }
    }
}

/// Reads the escape that `source` begins with, after the backslash. Gives the rest and its meaning.
fn unescape(source: &str, first: char) -> Result<(&str, String)> {
    let code = |from: usize, to: usize, radix: u32| {
        let digits =
            source.get(from..to).filter(|digits| digits.chars().all(|c| c.is_digit(radix)));
        let c = digits.and_then(|digits| char::from_u32(u32::from_str_radix(digits, radix).ok()?));
        c.map(|c| (&source[to..], c.to_string()))
            .ok_or_else(|| exception!("invalid escape in a string"))
    };
    let meaning = match first {
        'x' => return code(1, 3, 16),
        'u' => return code(1, 5, 16),
        'U' => return code(1, 9, 16),
        '0'..='7' => {
            return code(0, source.chars().take(3).take_while(|c| c.is_digit(8)).count(), 8);
        }
        'N' => return Err(exception!("named escapes in strings are not supported")),
        '\n' => String::new(),
        '\\' | '\'' | '"' => first.into(),
        'a' => "\x07".into(),
        'b' => "\x08".into(),
        'f' => "\x0c".into(),
        'n' => "\n".into(),
        'r' => "\r".into(),
        't' => "\t".into(),
        'v' => "\x0b".into(),
        _ if first.is_ascii() => format!("\\{first}"),
        // Jinja first spells the character as an escape, whose backslash this one then cancels.
        _ => print::backslash_escape(first),
    };
    Ok((&source[first.len_utf8()..], meaning))
}
