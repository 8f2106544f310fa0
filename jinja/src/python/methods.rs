//! Which methods each type has, and those of dicts, lists and numbers.

use std::sync::Arc;

use super::{Args, Dict, Kind, Missing, Result, Value, exception, operators, required, strings};

const DICT: &[&str] = &["items", "get", "keys", "values", "copy", "fromkeys"];
const DICT_CHANGES: &[&str] = &["clear", "pop", "popitem", "setdefault", "update"];
const LIST: &[&str] = &["count", "index", "copy"];
const LIST_CHANGES: &[&str] =
    &["append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"];
const TUPLE: &[&str] = &["count", "index"];
const FLOAT: &[&str] = &["is_integer", "as_integer_ratio", "hex"];
const INT: &[&str] = &["bit_length", "bit_count", "to_bytes"];

pub fn find(receiver: &Value, name: &str) -> Option<Value> {
    let (allowed, forbidden): (_, &[_]) = match receiver {
        Value::Dict(_) => (DICT, DICT_CHANGES),
        Value::Str(_) | Value::Markup(_) => (strings::METHODS, &[]),
        Value::Seq(seq) => match seq.kind {
            Kind::List | Kind::Parts => (LIST, LIST_CHANGES),
            Kind::Tuple | Kind::Group | Kind::Range(_) => (TUPLE, &[]),
            Kind::View(_) => return None,
        },
        Value::Float(_) => (FLOAT, &[]),
        Value::Int(_) => (INT, &[]),
        _ => return None,
    };
    let among = |names: &[&'static str]| names.iter().copied().find(|known| *known == name);
    let method = among(allowed).map(|name| Value::Method(Arc::new(receiver.clone()), name));
    method.or_else(|| among(forbidden).map(|name| Value::Undefined(Missing::Forbidden(name))))
}

pub fn call(receiver: &Value, name: &str, args: Args) -> Result<Value> {
    match (receiver, name) {
        (Value::Str(text) | Value::Markup(text), _) => strings::call(receiver, text, name, args),
        (Value::Dict(dict), "get") => {
            let [key, default] = args.unnamed()?;
            Ok(dict.lookup(&required(key)?)?.cloned().or(default).unwrap_or(Value::None))
        }
        (Value::Dict(dict), "items") => {
            args.none()?;
            Value::seq(Kind::View("dict_items"), pairs(dict)?)
        }
        (Value::Dict(_), "keys") => {
            args.none()?;
            Value::seq(Kind::View("dict_keys"), receiver.to_vec()?)
        }
        (Value::Dict(dict), "values") => {
            args.none()?;
            Value::seq(Kind::View("dict_values"), dict.iter().map(|(_, v)| v.clone()).collect())
        }
        (_, "copy") => args.none().map(|()| receiver.clone()),
        (Value::Seq(seq), "count") => {
            let wanted = args.one("")?;
            let count = |n, item| Ok(n + usize::from(operators::equal(item, &wanted)?));
            seq.items.iter().try_fold(0, count).map(Value::from)
        }
        (Value::Seq(seq), "index") => {
            let [wanted, start, stop] = args.unnamed()?;
            let wanted = required(wanted)?;
            let range = strings::bounds(seq.items.len(), start, stop)?;
            for (index, item) in seq.items.iter().enumerate().take(range.end).skip(range.start) {
                if operators::equal(item, &wanted)? {
                    return Ok(index.into());
                }
            }
            Err(exception!("the item is not in the list"))
        }
        (Value::Float(float), "is_integer") => args.none().map(|()| (float.fract() == 0.0).into()),
        _ => Err(exception!("the method '{name}' is not supported")),
    }
}

/// A dict's entries, as tuples.
pub fn pairs(dict: &Dict) -> Result<Vec<Value>> {
    dict.iter().map(|(key, value)| Value::tuple(vec![key.clone(), value.clone()])).collect()
}
