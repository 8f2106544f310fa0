//! Arithmetic, rounding and the parsing of numbers.

use std::cmp::Ordering;

use super::{Exception, Result, Value, exception, meter, strings};

#[derive(Clone, Copy)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Modulo,
    Power,
}

impl Arithmetic {
    pub fn verb(self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Subtract => "subtract",
            Self::Multiply => "multiply",
            Self::Divide | Self::FloorDivide | Self::Modulo => "divide",
            Self::Power => "exponentiate",
        }
    }

    /// `None` unless both are numbers.
    pub fn apply(self, left: &Value, right: &Value) -> Option<Result<Value>> {
        let (a, b) = (left.as_float()?, right.as_float()?);
        let divides = matches!(self, Self::Divide | Self::FloorDivide | Self::Modulo);
        if divides && b == 0.0 || matches!(self, Self::Power) && a == 0.0 && b < 0.0 {
            return Some(Err(exception!("division by zero")));
        }
        let gives_float = matches!(self, Self::Divide) || matches!(self, Self::Power) && b < 0.0;
        Some(match left.as_int().zip(right.as_int()).filter(|_| !gives_float) {
            Some((a, b)) => self.on_ints(a, b).map(Value::Int).ok_or_else(too_large),
            None => self.on_floats(a, b).map(Value::Float),
        })
    }

    fn on_ints(self, a: i128, b: i128) -> Option<i128> {
        // Python rounds a quotient down, so a remainder has the divisor's sign.
        let modulo =
            || a.checked_rem(b).map(|r| if r != 0 && (r < 0) != (b < 0) { r + b } else { r });
        match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide | Self::FloorDivide => a.checked_sub(modulo()?)?.checked_div(b),
            Self::Modulo => modulo(),
            Self::Power => a.checked_pow(b.try_into().ok()?),
        }
    }

    fn on_floats(self, a: f64, b: f64) -> Result<f64> {
        let wraps = a % b != 0.0 && (a % b < 0.0) != (b < 0.0);
        Ok(match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            Self::FloorDivide => ((a - a % b) / b - f64::from(wraps)).round().copysign(a / b),
            Self::Modulo => (if wraps { a % b + b } else { a % b }).copysign(b),
            Self::Power if a.is_finite() && b.is_finite() && !a.powf(b).is_finite() => {
                return Err(exception!("the power is too large, or not a real number"));
            }
            Self::Power => a.powf(b),
        })
    }
}

fn too_large() -> Exception {
    exception!("an integer needs more than 127 bits")
}

/// `None` unless both are numbers, and `Some(None)` for NaN.
pub fn order(left: &Value, right: &Value) -> Option<Option<Ordering>> {
    let approximate = |value: &Value| match value {
        Value::BigInt(digits) if digits.starts_with('-') => Some(f64::MIN),
        Value::BigInt(_) => Some(f64::MAX),
        _ => value.as_float(),
    };
    if matches!((left, right), (Value::BigInt(_), Value::BigInt(_))) {
        return None;
    }
    let (a, b) = (approximate(left)?, approximate(right)?);
    // Large integers that differ can round to the same float.
    let exact = |value: &Value, float: f64| value.as_int().unwrap_or(float as i128);
    Some(a.partial_cmp(&b).map(|order| order.then(exact(left, a).cmp(&exact(right, b)))))
}

/// `int(x)` for a float.
pub fn truncate(value: f64) -> Result<i128> {
    if value.abs() < i128::MAX as f64 { Ok(value as i128) } else { Err(too_large()) }
}

/// `round(x, digits)`: ties go to even, judged by the exact value.
pub fn round(value: &Value, digits: i128) -> Result<Value> {
    match (value, value.as_int()) {
        (_, Some(int)) if digits >= 0 => Ok(Value::Int(int)),
        (_, Some(int)) => round_int(int, digits, false).map(Value::Int).ok_or_else(too_large),
        (Value::Float(float), _) if digits >= 0 => {
            let text = format!("{float:.*}", digits.min(400) as usize);
            meter::spend(4 * text.len())?;
            Ok(Value::Float(text.parse().unwrap_or(*float)))
        }
        (Value::Float(float), _) => {
            let rounded = round_int(truncate(float.floor())?, digits, float.fract() != 0.0);
            Ok(Value::Float((rounded.ok_or_else(too_large)? as f64).copysign(*float)))
        }
        _ => Err(value.is_not("a number")),
    }
}

fn round_int(value: i128, digits: i128, a_little_more: bool) -> Option<i128> {
    let unit = 10i128.checked_pow(digits.unsigned_abs().try_into().ok()?)?;
    let (units, rest) = (value.div_euclid(unit), value.rem_euclid(unit));
    let up = rest > unit / 2 || rest == unit / 2 && (a_little_more || units % 2 != 0);
    (units + i128::from(up)).checked_mul(unit)
}

/// `int(text, base)`, or `None` where Python raises `ValueError`.
pub fn parse_int(text: &str, base: i128) -> Result<Option<i128>> {
    let Some(text) = numeral(text)? else { return Ok(None) };
    let digits = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2)]
        .into_iter()
        .filter(|&(_, radix)| base == 0 || base == radix)
        .find_map(|(prefix, radix)| Some((digits.strip_prefix(prefix)?, radix)));
    let (digits, radix) = prefixed.unwrap_or((digits, if base == 0 { 10 } else { base }));
    if !(2..=36).contains(&radix)
        || digits.is_empty()
        || !digits.chars().all(|c| c.is_digit(radix as u32))
    {
        return Ok(None);
    }
    let value = i128::from_str_radix(digits, radix as u32).map_err(|_| too_large())?;
    Ok(Some(if text.starts_with('-') { -value } else { value }))
}

/// `float(text)`, or `None` where Python raises `ValueError`.
pub fn parse_float(text: &str) -> Result<Option<f64>> {
    Ok(numeral(text)?.and_then(|text| text.parse().ok()))
}

/// The text in lower case, without padding and the underscores that may part digits.
fn numeral(text: &str) -> Result<Option<String>> {
    meter::scan(text)?;
    let text = text.trim_matches(strings::is_space);
    if !text.is_ascii() && text.chars().all(|c| c.is_ascii() || c.is_numeric()) {
        return Err(exception!("only ASCII digits can be read as a number"));
    }
    let bytes = text.as_bytes();
    let is_digit = |at: usize| bytes.get(at).is_some_and(u8::is_ascii_alphanumeric);
    let valid =
        text.match_indices('_').all(|(at, _)| is_digit(at.wrapping_sub(1)) && is_digit(at + 1));
    Ok(valid.then(|| text.replace('_', "").to_ascii_lowercase()))
}
