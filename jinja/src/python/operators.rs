//! Comparison, membership and the arithmetic operators.

use std::cmp::Ordering;
use std::sync::Arc;

use super::numbers::{self, Arithmetic};
use super::{Buffer, Exception, Kind, Result, Value, collect, exception, format, meter, print};

#[derive(Clone, Copy)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    NotIn,
}

impl Comparison {
    pub fn holds(self, left: &Value, right: &Value) -> Result<bool> {
        let ordered = |test: fn(Ordering) -> bool| Ok(order(left, right)?.is_some_and(test));
        match self {
            Self::Equal => equal(left, right),
            Self::NotEqual => equal(left, right).map(|equal| !equal),
            Self::Less => ordered(Ordering::is_lt),
            Self::LessOrEqual => ordered(Ordering::is_le),
            Self::Greater => ordered(Ordering::is_gt),
            Self::GreaterOrEqual => ordered(Ordering::is_ge),
            Self::In => contains(right, left),
            Self::NotIn => contains(right, left).map(|found| !found),
        }
    }
}

pub fn equal(left: &Value, right: &Value) -> Result<bool> {
    if let (Some(left), Some(right)) = (left.as_str(), right.as_str()) {
        return meter::copy(left.len().min(right.len())).map(|()| left == right);
    }
    meter::spend(1)?;
    Ok(match (left, right) {
        (Value::Undefined(_), Value::Undefined(_)) | (Value::None, Value::None) => true,
        (Value::BigInt(a), Value::BigInt(b)) => **a == **b,
        (Value::Seq(a), Value::Seq(b)) => {
            if a.kind.plain() != b.kind.plain() || a.items.len() != b.items.len() {
                return Ok(false);
            }
            match a.kind {
                Kind::View("dict_values") => Arc::ptr_eq(a, b),
                Kind::View(_) => all(a.items.iter().map(|item| contains(right, item)))?,
                _ => all(a.items.iter().zip(&b.items).map(|(a, b)| equal(a, b)))?,
            }
        }
        (Value::Dict(a), Value::Dict(b)) => {
            let in_b = |(key, value)| b.lookup(key)?.map_or(Ok(false), |other| equal(value, other));
            Arc::ptr_eq(a, b) || a.len() == b.len() && all(a.iter().map(in_b))?
        }
        (Value::Generator(a), Value::Generator(b)) => Arc::ptr_eq(a, b),
        (Value::Namespace(a), Value::Namespace(b)) => Arc::ptr_eq(a, b),
        (Value::Function(a), Value::Function(b)) => a == b,
        (Value::Macro(a, _), Value::Macro(b, _)) => a == b,
        (Value::Loop(a), Value::Loop(b)) => a == b,
        _ => numbers::order(left, right) == Some(Some(Ordering::Equal)),
    })
}

fn all(mut tests: impl Iterator<Item = Result<bool>>) -> Result<bool> {
    meter::nested(|| tests.find(|test| !matches!(test, Ok(true))).unwrap_or(Ok(true)))
}

/// `None` if either is NaN.
pub fn order(left: &Value, right: &Value) -> Result<Option<Ordering>> {
    if let (Some(left), Some(right)) = (left.as_str(), right.as_str()) {
        return meter::copy(left.len().min(right.len())).map(|()| Some(left.cmp(right)));
    }
    meter::spend(1)?;
    if let Some((a, b, _)) = same_sequences(left, right) {
        for (a, b) in a.iter().zip(b) {
            if !equal(a, b)? {
                return meter::nested(|| order(a, b));
            }
        }
        return Ok(Some(a.len().cmp(&b.len())));
    }
    numbers::order(left, right).ok_or_else(|| mismatch("compare", left, right))
}

pub fn contains(container: &Value, item: &Value) -> Result<bool> {
    match container {
        Value::Str(text) | Value::Markup(text) => {
            meter::copy(text.len())?;
            Ok(text.contains(item.str()?))
        }
        Value::Dict(dict) => Ok(dict.lookup(item)?.is_some()),
        _ => Ok(!all(container.iter()?.map(|other| Ok(!equal(&other?, item)?)))?),
    }
}

pub fn arithmetic(operator: Arithmetic, left: &Value, right: &Value) -> Result<Value> {
    let is_repeatable = |v: &Value| v.as_str().is_some() || same_sequences(v, v).is_some();
    match (operator, left, right) {
        (Arithmetic::Add, Value::Str(a), Value::Str(b)) => Buffer::build(|out| {
            out.reserve(a.len() + b.len())?;
            out.push(a)?;
            out.push(b)
        }),
        (Arithmetic::Add, Value::Str(_) | Value::Markup(_), Value::Str(_) | Value::Markup(_)) => {
            let mut out = Buffer::default();
            [left, right].iter().try_for_each(|side| print::write_html(&mut out, side))?;
            Ok(Value::Markup(out.into_string().into()))
        }
        (Arithmetic::Add, ..) if let Some((a, b, kind)) = same_sequences(left, right) => {
            Value::seq(kind, collect(a.iter().chain(b).cloned().map(Ok))?)
        }
        (Arithmetic::Multiply, ..) if is_repeatable(left) => repeat(left, right.count()?),
        (Arithmetic::Multiply, ..) if is_repeatable(right) => repeat(right, left.count()?),
        (Arithmetic::Modulo, Value::Str(template), _) => format::percent(template, right),
        _ => operator
            .apply(left, right)
            .unwrap_or_else(|| Err(mismatch(operator.verb(), left, right))),
    }
}

fn repeat(value: &Value, count: usize) -> Result<Value> {
    if let Value::Seq(seq) = value {
        let items = seq.items.iter().cycle().take(seq.items.len().saturating_mul(count));
        return Value::seq(seq.kind.plain(), collect(items.cloned().map(Ok))?);
    }
    let mut out = Buffer::default();
    out.repeat(value.str()?, count)?;
    Ok(value.like(out.into_string()))
}

/// Two lists, or two tuples.
fn same_sequences<'a>(a: &'a Value, b: &'a Value) -> Option<(&'a [Value], &'a [Value], Kind)> {
    let lists = a.as_list().zip(b.as_list()).map(|(a, b)| (a, b, Kind::List));
    lists.or_else(|| a.as_tuple().zip(b.as_tuple()).map(|(a, b)| (a, b, Kind::Tuple)))
}

fn mismatch(verb: &str, left: &Value, right: &Value) -> Exception {
    match [left, right].into_iter().find(|side| side.is_undefined()) {
        Some(undefined) => undefined.is_not("an operand"),
        None => exception!("cannot {verb} {} and {}", left.type_name(), right.type_name()),
    }
}

/// A stable merge sort. The standard one can't stop when two keys turn out not to be comparable.
pub fn sorted<T>(
    mut items: Vec<T>,
    key: impl Fn(&T) -> &Value + Copy,
    reverse: bool,
) -> Result<Vec<T>> {
    if items.len() < 2 {
        return Ok(items);
    }
    let back = sorted(items.split_off(items.len() / 2), key, reverse)?;
    let mut front = sorted(items, key, reverse)?.into_iter().peekable();
    let goes_first = Some(if reverse { Ordering::Greater } else { Ordering::Less });
    let mut merged = Vec::new();
    for item in back {
        while let Some(earlier) = front.peek()
            && order(key(&item), key(earlier))? != goes_first
        {
            merged.extend(front.next());
        }
        merged.push(item);
    }
    merged.extend(front);
    Ok(merged)
}
