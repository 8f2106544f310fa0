//! Jinja's filters by name, and those for numbers.

mod items;
mod text;

use crate::python::numbers::{self, Arithmetic};
use crate::python::{Args, Result, Value, access, dumps, exception, operators, print};

pub type Filter = fn(Value, Args) -> Result<Value>;

pub fn find(name: &str) -> Option<Filter> {
    Some(match name {
        "abs" => abs,
        "attr" => |value, args| {
            Ok(access::own_attribute(&value, args.one("name")?.str()?)?.unwrap_or(Value::UNDEFINED))
        },
        "batch" => items::batch,
        "capitalize" => |value, args| text::method(&value, "capitalize", args),
        "center" => |value, args| {
            let [width] = args.bind(["width"])?;
            text::method(&value, "center", Args::of([width.unwrap_or(Value::Int(80))]))
        },
        "count" | "length" => {
            |value, args| args.none().and_then(|()| value.length()).map(Value::from)
        }
        "d" | "default" => default,
        "dictsort" => items::dictsort,
        "e" | "escape" => text::escape,
        "first" => {
            |value, args| args.none().and(value.iter()?.next().unwrap_or(Ok(Value::UNDEFINED)))
        }
        "float" => float,
        "forceescape" => |value, args| text::escape(print::to_str(&value)?.str()?.into(), args),
        "format" => text::format,
        "groupby" => items::groupby,
        "indent" => text::indent,
        "int" => int,
        "items" => items::entries,
        "join" => items::join,
        "last" => items::last,
        "list" => |value, args| args.none().and_then(|()| Value::list(value.to_vec()?)),
        "lower" => |value, args| text::method(&value, "lower", args),
        "map" => items::map,
        "max" => |value, args| items::extreme(&value, args, operators::Comparison::Greater),
        "min" => |value, args| items::extreme(&value, args, operators::Comparison::Less),
        "reject" => |value, args| items::select(&value, args, false, false),
        "rejectattr" => |value, args| items::select(&value, args, true, false),
        "replace" => text::replace,
        "reverse" => items::reverse,
        "round" => round,
        "safe" => {
            |value, args| args.none().and_then(|()| Ok(Value::Markup(print::to_text(&value)?)))
        }
        "select" => |value, args| items::select(&value, args, false, true),
        "selectattr" => |value, args| items::select(&value, args, true, true),
        "slice" => items::columns,
        "sort" => items::sort,
        "string" => |value, args| args.none().and_then(|()| print::to_str(&value)),
        "sum" => items::sum,
        "title" => text::title,
        "tojson" => dumps::tojson,
        "trim" => |value, args| {
            let [chars] = args.bind(["chars"])?;
            text::method(&value, "strip", Args::of(chars))
        },
        "truncate" => text::truncate,
        "unique" => items::unique,
        "upper" => |value, args| text::method(&value, "upper", args),
        "urlencode" => text::urlencode,
        "wordcount" => text::wordcount,
        "filesizeformat" | "pprint" | "random" | "striptags" | "urlize" | "wordwrap"
        | "xmlattr" => |_, _| Err(exception!("this filter is not supported")),
        _ => return None,
    })
}

/// An optional argument's truth.
fn flag(argument: Option<Value>) -> bool {
    argument.is_some_and(|value| value.is_true())
}

/// An optional argument for which none means the same as leaving it out.
fn given(argument: Option<Value>) -> Option<Value> {
    argument.filter(|value| !value.is_none())
}

fn default(value: Value, args: Args) -> Result<Value> {
    let [default, boolean] = args.bind(["default_value", "boolean"])?;
    let missing = value.is_undefined() || flag(boolean) && !value.is_true();
    Ok(if missing { default.unwrap_or_else(|| "".into()) } else { value })
}

fn abs(value: Value, args: Args) -> Result<Value> {
    args.none()?;
    let negative = value.as_float().ok_or_else(|| value.is_not("a number"))?.is_sign_negative();
    operators::arithmetic(Arithmetic::Multiply, &value, &Value::Int(if negative { -1 } else { 1 }))
}

/// Python's `float(value)`, or `None` where the filters fall back on their default.
fn to_float(value: &Value) -> Result<Option<f64>> {
    match value {
        Value::Undefined(_) => Err(value.is_not("a number")),
        Value::Str(text) | Value::Markup(text) | Value::BigInt(text) => numbers::parse_float(text),
        _ => Ok(value.as_float()),
    }
}

fn float(value: Value, args: Args) -> Result<Value> {
    let [default] = args.bind(["default"])?;
    Ok(to_float(&value)?.map(Value::Float).or(default).unwrap_or(Value::Float(0.0)))
}

fn int(value: Value, args: Args) -> Result<Value> {
    let [default, base] = args.bind(["default", "base"])?;
    let exact = match &value {
        Value::BigInt(_) => return Ok(value),
        Value::Float(float) if float.is_infinite() => {
            return Err(exception!("infinity is no integer"));
        }
        Value::Str(text) | Value::Markup(text) => {
            numbers::parse_int(text, base.map_or(Ok(10), |base| base.int())?)?
        }
        _ => value.as_int(),
    };
    let int = match exact {
        None => to_float(&value)?
            .filter(|float| float.is_finite())
            .map(numbers::truncate)
            .transpose()?,
        exact => exact,
    };
    Ok(int.map(Value::Int).or(default).unwrap_or(Value::Int(0)))
}

fn round(value: Value, args: Args) -> Result<Value> {
    let [digits, method] = args.bind(["precision", "method"])?;
    let digits = digits.unwrap_or(Value::Int(0));
    let to_whole = match method.as_ref().map_or(Ok("common"), Value::str)? {
        "common" => return numbers::round(&value, digits.int()?),
        "ceil" => f64::ceil,
        "floor" => f64::floor,
        _ => return Err(exception!("round's method is common, ceil or floor")),
    };
    let unit = operators::arithmetic(Arithmetic::Power, &Value::Int(10), &digits)?;
    let whole = match operators::arithmetic(Arithmetic::Multiply, &value, &unit)? {
        Value::Float(scaled) => Value::Int(numbers::truncate(to_whole(scaled))?),
        scaled => scaled,
    };
    operators::arithmetic(Arithmetic::Divide, &whole, &unit)
}
