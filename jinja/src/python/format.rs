//! `"%s" % x` and `"{}".format(x)`.

use super::{Args, Buffer, Exception, Result, Value, access, exception, meter, numbers, print};

/// No float has more decimals than this.
const MAX_PRECISION: usize = 1100;

/// How to write one value. Both syntaxes come down to this.
#[derive(Default)]
struct Spec {
    fill: Option<char>,
    align: Option<char>,
    sign: Option<char>,
    zeros: bool,
    width: usize,
    grouping: Option<char>,
    precision: Option<usize>,
    kind: Option<char>,
}

pub fn percent(mut rest: &str, operand: &Value) -> Result<Value> {
    meter::scan(rest)?;
    let mut values = operand.as_tuple().unwrap_or(std::slice::from_ref(operand)).iter();
    Buffer::build(|out| {
        while let Some((literal, after)) = rest.split_once('%') {
            out.push(literal)?;
            rest = after;
            if eat(&mut rest, "%").is_some() {
                out.push("%")?;
                continue;
            }
            let value = if eat(&mut rest, "(").is_some() {
                let key;
                (key, rest) = rest.split_once(')').ok_or_else(bad_format)?;
                operand.dict()?.get(key)
            } else {
                values.next()
            };
            let value = value.ok_or_else(|| exception!("a value for the format is missing"))?;
            write_percent(out, &mut rest, value)?;
        }
        // What has items may have been meant as a mapping, and so need not be used.
        let has_items = operand.as_list().is_some() || operand.as_dict().is_some();
        if values.next().is_some() && !has_items && !operand.is_undefined() {
            return Err(exception!("the format does not use all its values"));
        }
        out.push(rest)
    })
}

fn write_percent(out: &mut Buffer, rest: &mut &str, value: &Value) -> Result<()> {
    let mut spec = Spec::default();
    let flags: String = std::iter::from_fn(|| eat(rest, "-+ 0")).collect();
    spec.width = number(rest).unwrap_or(0);
    spec.precision = eat(rest, ".").map(|_| number(rest).unwrap_or(0));
    let kind = eat(rest, "srdiuxXoeEfFgG").ok_or_else(bad_format)?;
    if kind != 's' && kind != 'r' {
        spec.sign = ['+', ' '].into_iter().find(|&sign| flags.contains(sign));
        spec.zeros = flags.contains('0') && !flags.contains('-');
    }
    spec.align = Some(if flags.contains('-') {
        '<'
    } else if spec.zeros {
        '='
    } else {
        '>'
    });
    match (kind, value) {
        ('s' | 'r', _) => spec.write(out, &convert(value, kind)?),
        ('d' | 'i' | 'u', Value::Float(float)) => {
            spec.write(out, &Value::Int(numbers::truncate(*float)?))
        }
        ('d' | 'i' | 'u', _) => spec.write(out, &Value::Int(value.int()?)),
        _ => Spec { kind: Some(kind), ..spec }.write(out, value),
    }
}

pub fn braces(mut rest: &str, args: &Args) -> Result<Value> {
    meter::scan(rest)?;
    let (mut automatic, mut numbered) = (0, false);
    Buffer::build(|out| {
        while let Some(at) = rest.find(['{', '}']) {
            let brace = &rest[at..=at];
            out.push(&rest[..at])?;
            rest = &rest[at + 1..];
            if eat(&mut rest, brace).is_some() {
                out.push(brace)?;
                continue;
            }
            let mut field;
            (field, rest) = rest.split_once('}').filter(|_| brace == "{").ok_or_else(bad_format)?;
            let value = match until(&mut field, ".[!:") {
                "" => {
                    automatic += 1;
                    args.positional.get(automatic - 1)
                }
                name if let Ok(index) = name.parse::<usize>() => {
                    numbered = true;
                    args.positional.get(index)
                }
                name => {
                    meter::spend(args.keywords.len())?;
                    args.keywords.iter().find(|(key, _)| &**key == name).map(|(_, value)| value)
                }
            };
            let value = value.filter(|_| automatic == 0 || !numbered).ok_or_else(bad_format)?;
            write_field(out, field, value.clone())?;
        }
        out.push(rest)
    })
}

/// Writes a value as the rest of its field says: `.name[key]!r:>8`.
fn write_field(out: &mut Buffer, mut field: &str, mut value: Value) -> Result<()> {
    let rest = &mut field;
    while let Some(step) = eat(rest, ".[") {
        value = if step == '.' {
            access::attribute(&value, &until(rest, ".[!:").into())?
        } else {
            let key = until(rest, "]");
            eat(rest, "]").ok_or_else(bad_format)?;
            access::item(&value, &key.parse::<usize>().map_or_else(|_| key.into(), Value::from))?
        };
    }
    if eat(rest, "!").is_some() {
        value = convert(&value, eat(rest, "sr").ok_or_else(bad_format)?)?;
    }
    if rest.is_empty() || eat(rest, ":").is_some() && rest.is_empty() {
        return print::write(out, &value);
    }
    let mut spec = Spec::default();
    let mut after_fill = rest.chars();
    if let Some(fill) =
        after_fill.next().filter(|_| after_fill.as_str().starts_with(['<', '>', '^', '=']))
    {
        (spec.fill, *rest) = (Some(fill), after_fill.as_str());
    }
    spec.align = eat(rest, "<>^=");
    spec.sign = eat(rest, "+- ").filter(|&sign| sign != '-');
    spec.zeros = eat(rest, "0").is_some();
    spec.width = number(rest).unwrap_or(0);
    spec.grouping = eat(rest, ",_");
    spec.precision = eat(rest, ".").map(|_| number(rest).ok_or_else(bad_format)).transpose()?;
    spec.kind = eat(rest, "sdbxXoeEfFgG%");
    if rest.is_empty() { spec.write(out, &value) } else { Err(bad_format()) }
}

impl Spec {
    fn write(&self, out: &mut Buffer, value: &Value) -> Result<()> {
        let (sign, body) = match value.as_str() {
            Some(text)
                if matches!(
                    (self.kind, self.sign, self.grouping),
                    (None | Some('s'), None, None)
                ) =>
            {
                meter::scan(text)?;
                (None, text.chars().take(self.precision.unwrap_or(usize::MAX)).collect())
            }
            _ => {
                let digits = self.digits(value).ok_or_else(bad_format)?;
                meter::spend(4 * (digits.len() + self.precision.unwrap_or(0)))?;
                let sign = if digits.starts_with('-') { Some('-') } else { self.sign };
                (sign, self.group(digits.trim_start_matches('-')))
            }
        };
        let sign = sign.map(String::from).unwrap_or_default();
        let room = self.width.saturating_sub(sign.len() + body.chars().count());
        let fill = self.fill.unwrap_or(if self.zeros { '0' } else { ' ' }).to_string();
        let usual = if value.as_str().is_some() {
            '<'
        } else if self.zeros {
            '='
        } else {
            '>'
        };
        let (before, between) = match self.align.unwrap_or(usual) {
            '<' => (0, 0),
            '^' => (room / 2, 0),
            '=' => (0, room),
            _ => (room, 0),
        };
        out.repeat(&fill, before)?;
        out.push(&sign)?;
        out.repeat(&fill, between)?;
        out.push(&body)?;
        out.repeat(&fill, room - before - between)
    }

    /// A number with its minus sign, or `None` for a combination that is invalid or unsupported.
    fn digits(&self, value: &Value) -> Option<String> {
        let (float, precision) = (value.as_float()?, self.precision.unwrap_or(6));
        let kind = self.kind.map(|kind| kind.to_ascii_lowercase());
        let hard_grouping = self.zeros || matches!(kind, Some('b' | 'o' | 'x'));
        if precision > MAX_PRECISION || self.grouping.is_some() && hard_grouping {
            return None;
        }
        let int = value.as_int().filter(|_| self.precision.is_none());
        let minus = if float < 0.0 { "-" } else { "" };
        let text = match (kind, int.map(i128::unsigned_abs)) {
            (None | Some('d'), Some(int)) => format!("{minus}{int}"),
            (Some('b'), Some(int)) => format!("{minus}{int:b}"),
            (Some('o'), Some(int)) => format!("{minus}{int:o}"),
            (Some('x'), Some(int)) => format!("{minus}{int:x}"),
            (None, None) if self.precision.is_none() => print::float(float),
            (Some('e' | 'f' | 'g'), _) if !float.is_finite() => print::float(float),
            (Some('f'), _) => format!("{float:.precision$}"),
            (Some('%'), _) => format!("{:.precision$}%", float * 100.0).to_lowercase(),
            (Some('e'), _) => {
                let (mantissa, exponent) = print::split_exponent(&format!("{float:.precision$e}"));
                format!("{mantissa}e{exponent:+03}")
            }
            (Some('g'), _) => general(float, precision.max(1)),
            _ => return None,
        };
        Some(if kind == self.kind { text } else { text.to_uppercase() })
    }

    fn group(&self, digits: &str) -> String {
        let whole = digits.bytes().take_while(u8::is_ascii_digit).count();
        let mut grouped = digits.to_owned();
        if let Some(separator) = self.grouping {
            (1..whole.saturating_sub(2))
                .rev()
                .step_by(3)
                .for_each(|at| grouped.insert(at, separator));
        }
        grouped
    }
}

/// `%g`: so many significant digits, without trailing zeros.
fn general(value: f64, significant: usize) -> String {
    let trim = |text: &str| match text.contains('.') {
        true => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => text.to_owned(),
    };
    let (mantissa, exponent) = print::split_exponent(&format!("{value:.*e}", significant - 1));
    match usize::try_from(significant as i32 - 1 - exponent) {
        Ok(decimals) if exponent >= -4 => trim(&format!("{value:.decimals$}")),
        _ => format!("{}e{exponent:+03}", trim(&mantissa)),
    }
}

fn convert(value: &Value, how: char) -> Result<Value> {
    if how == 'r' {
        Buffer::build(|out| print::write_repr(out, value))
    } else {
        print::to_str(value)
    }
}

fn bad_format() -> Exception {
    exception!("a format is invalid, unsupported or does not fit its values")
}

fn eat(rest: &mut &str, any_of: &str) -> Option<char> {
    let c = rest.chars().next().filter(|&c| any_of.contains(c))?;
    *rest = &rest[c.len_utf8()..];
    Some(c)
}

fn until<'a>(rest: &mut &'a str, any_of: &str) -> &'a str {
    let taken;
    (taken, *rest) = rest.split_at(rest.find(|c| any_of.contains(c)).unwrap_or(rest.len()));
    taken
}

fn number(rest: &mut &str) -> Option<usize> {
    let digits: String = std::iter::from_fn(|| eat(rest, "0123456789")).collect();
    (!digits.is_empty()).then(|| digits.parse().unwrap_or(usize::MAX))
}
