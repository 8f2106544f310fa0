//! `a.b`, `a[b]` and `a[b:c]`, as Jinja's sandbox resolves them.
//!
//! A dot tries attributes before items, and brackets try items before attributes. So
//! `schema.items` is the dict's method even if there is such a key, and `schema["items"]` is the
//! method if there isn't.

use super::{Kind, Missing, Result, Text, Value, exception, meter, methods};

pub fn attribute(value: &Value, name: &Text) -> Result<Value> {
    let found = own_attribute(value, name)?.or_else(|| value.as_dict()?.get(name).cloned());
    Ok(found.unwrap_or_else(|| Value::Undefined(Missing::Named(name.clone()))))
}

/// Python's `getattr`, with no fallback to items.
pub fn own_attribute(value: &Value, name: &str) -> Result<Option<Value>> {
    meter::copy(name.len())?;
    Ok(match (value, name) {
        (Value::Undefined(_) | Value::Loop(_) | Value::Macro(..), _) => {
            return Err(value.is_not("something with attributes"));
        }
        (Value::Namespace(_), _) if name.starts_with('_') => None,
        (Value::Namespace(namespace), _) => namespace.attributes().get(name).cloned(),
        (Value::Seq(seq), "grouper") if seq.kind == Kind::Group => seq.items.first().cloned(),
        (Value::Seq(seq), "list") if seq.kind == Kind::Group => seq.items.last().cloned(),
        _ => methods::find(value, name),
    })
}

pub fn item(value: &Value, key: &Value) -> Result<Value> {
    let found = match (value, key.as_int()) {
        (Value::Undefined(_), _) => return Err(value.is_not("something with items")),
        (Value::Dict(dict), _) => dict.lookup(key).ok().flatten().cloned(),
        (Value::Seq(seq), Some(index)) if !matches!(seq.kind, Kind::View(_)) => {
            let index = if index < 0 { index + seq.items.len() as i128 } else { index };
            usize::try_from(index).ok().and_then(|index| seq.items.get(index)).cloned()
        }
        (Value::Str(text) | Value::Markup(text), Some(index)) => {
            let skip =
                usize::try_from(if index < 0 { !index } else { index }).unwrap_or(usize::MAX);
            meter::copy(skip.min(text.len()) * 4)?;
            let c = if index < 0 { text.chars().nth_back(skip) } else { text.chars().nth(skip) };
            c.map(|c| value.like(c.to_string()))
        }
        _ => None,
    };
    match (found, key) {
        (Some(found), _) => Ok(found),
        (None, Value::Str(name) | Value::Markup(name)) => attribute(value, name),
        (None, _) => Ok(Value::UNDEFINED),
    }
}

/// `value[start:stop:step]`, where none leaves a bound open.
pub fn slice(value: &Value, [start, stop, step]: &[Value; 3]) -> Result<Value> {
    let step = if step.is_none() { 1 } else { step.int()? };
    if step == 0 {
        return Err(exception!("a slice's step cannot be zero"));
    }
    let stride = usize::try_from(step.unsigned_abs()).unwrap_or(usize::MAX);
    let length = value.length()? as i128;
    // A backward slice is a forward one over the reversed items.
    let place = |bound: &Value, open: i128| -> Result<usize> {
        if bound.is_none() {
            return Ok(open as usize);
        }
        let index = bound.int()?;
        let index = if index < 0 { index + length } else { index }.clamp(-1, length);
        Ok(if step < 0 { length - 1 - index } else { index }.clamp(0, length) as usize)
    };
    let (start, stop) = (place(start, 0)?, place(stop, length)?);
    fn pick<T, C: FromIterator<T>>(
        items: impl DoubleEndedIterator<Item = T>,
        backward: bool,
        (start, stop, stride): (usize, usize, usize),
    ) -> C {
        if backward {
            items.rev().take(stop).skip(start).step_by(stride).collect()
        } else {
            items.take(stop).skip(start).step_by(stride).collect()
        }
    }
    let range = (start, stop, stride);
    match value {
        Value::Str(text) | Value::Markup(text) => {
            meter::copy(stop * 4)?;
            Ok(value.like(pick::<_, String>(text.chars(), step < 0, range)))
        }
        Value::Seq(seq) if !matches!(seq.kind, Kind::View(_)) => {
            let items: Vec<&Value> = pick(seq.items.iter(), step < 0, range);
            Value::seq(seq.kind.plain(), items.into_iter().cloned().collect())
        }
        _ => Err(value.is_not("something to slice")),
    }
}
