//! Jinja's tests: what may follow `is`.

use std::sync::Arc;

use super::filters;
use crate::python::numbers::Arithmetic;
use crate::python::operators::{self, Comparison};
use crate::python::{Args, Kind, Result, Value, exception, meter, print, strings};

pub type Predicate = fn(Value, Args) -> Result<bool>;

/// A test without arguments that matches a pattern.
macro_rules! is {
    ($pattern:pat) => {
        |value, args| args.none().map(|()| matches!(value, $pattern))
    };
}

pub fn find(name: &str) -> Option<Predicate> {
    use Value::*;
    Some(match name {
        "defined" => |value, args| args.none().map(|()| !value.is_undefined()),
        "undefined" => is!(Undefined(_)),
        "none" => is!(None),
        "true" => is!(Bool(true)),
        "false" => is!(Bool(false)),
        "boolean" => is!(Bool(_)),
        "integer" => is!(Int(_) | BigInt(_)),
        "float" => is!(Float(_)),
        "number" => is!(Bool(_) | Int(_) | BigInt(_) | Float(_)),
        "string" => is!(Str(_) | Markup(_)),
        "escaped" => is!(Markup(_)),
        "mapping" => is!(Dict(_)),
        "iterable" => {
            is!(Undefined(_) | Str(_) | Markup(_) | Seq(_) | Dict(_) | Generator(_) | Loop(_))
        }
        "callable" => is!(Undefined(_) | Method(..) | Function(_) | Macro(..) | Loop(_)),
        "sequence" => |value, args| {
            args.none().map(|()| match value {
                Seq(seq) => !matches!(seq.kind, Kind::View(_)),
                _ => matches!(value, Undefined(_) | Str(_) | Markup(_) | Dict(_)),
            })
        },
        "odd" => |value, args| args.none().and_then(|()| leaves(&value, &Int(2), 1)),
        "even" => |value, args| args.none().and_then(|()| leaves(&value, &Int(2), 0)),
        "divisibleby" => |value, args| leaves(&value, &args.one("num")?, 0),
        "lower" => |value, args| has_case(&value, args, "islower"),
        "upper" => |value, args| has_case(&value, args, "isupper"),
        "filter" => {
            |value, args| args.none().map(|()| value.as_str().and_then(filters::find).is_some())
        }
        "test" => |value, args| args.none().map(|()| value.as_str().and_then(find).is_some()),
        "sameas" => |value, args| is_same(&value, &args.one("other")?),
        "in" => |value, args| Comparison::In.holds(&value, &args.one("seq")?),
        "==" | "eq" | "equalto" => |value, args| Comparison::Equal.holds(&value, &args.one("")?),
        "!=" | "ne" => |value, args| Comparison::NotEqual.holds(&value, &args.one("")?),
        "<" | "lt" | "lessthan" => |value, args| Comparison::Less.holds(&value, &args.one("")?),
        "<=" | "le" => |value, args| Comparison::LessOrEqual.holds(&value, &args.one("")?),
        ">" | "gt" | "greaterthan" => {
            |value, args| Comparison::Greater.holds(&value, &args.one("")?)
        }
        ">=" | "ge" => |value, args| Comparison::GreaterOrEqual.holds(&value, &args.one("")?),
        _ => return Option::None,
    })
}

fn leaves(value: &Value, divisor: &Value, remainder: i128) -> Result<bool> {
    let left = operators::arithmetic(Arithmetic::Modulo, value, divisor)?;
    operators::equal(&left, &Value::Int(remainder))
}

fn has_case(value: &Value, args: Args, method: &str) -> Result<bool> {
    args.none()?;
    let text = print::to_str(value)?;
    meter::scan(text.str()?)?;
    Ok(strings::classify(text.str()?, method) == Some(true))
}

fn is_same(left: &Value, right: &Value) -> Result<bool> {
    match (left, right) {
        (Value::Seq(a), Value::Seq(b)) => Ok(Arc::ptr_eq(a, b)),
        (Value::Dict(a), Value::Dict(b)) => Ok(Arc::ptr_eq(a, b)),
        _ if left.type_name() != right.type_name() || !operators::equal(left, right)? => Ok(false),
        (Value::None | Value::Bool(_) | Value::Int(-5..=256) | Value::Namespace(_), _) => Ok(true),
        // Whether two equal strings or large numbers are one object is an accident of CPython.
        _ => Err(exception!("`sameas` has no reliable answer for {}", left.type_name())),
    }
}
