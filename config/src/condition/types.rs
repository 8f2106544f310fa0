//! The types that conditions have, and what each operator and function makes of them.

use std::fmt;

use cel::common::ast::operators as op;

use Scalar::{Bool, Double, Int, Text};
use Type::{Headers, List, One};

pub(super) const FUNCTIONS: [&str; 12] = [
    "startsWith",
    "endsWith",
    "contains",
    "matches",
    "size",
    "int",
    "double",
    "string",
    "has",
    "exists",
    "exists_one",
    "all",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scalar {
    Bool,
    Int,
    Double,
    Text,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Type {
    One(Scalar),
    /// With the most items that it can have.
    List(Scalar, usize),
    Headers,
}

impl Scalar {
    /// The type that holds both. Unlike in plain CEL, `temperature * 2` needs no `2.0`.
    pub fn with(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Int, Double) | (Double, Int) => Some(Double),
            _ => (self == other).then_some(self),
        }
    }
}

/// What a call gives, or `None` if it doesn't take these. A method's receiver comes first.
pub(super) fn result(name: &str, is_method: bool, arguments: &[Type]) -> Option<Type> {
    let number = |scalar: &Scalar| matches!(scalar, Int | Double);
    Some(match (name, arguments) {
        (op::LOGICAL_AND | op::LOGICAL_OR, [One(Bool), One(Bool)])
        | (op::LOGICAL_NOT, [One(Bool)])
        | (op::IN, [One(Text), Headers])
        | ("matches", [One(Text), One(Text)]) => One(Bool),
        ("startsWith" | "endsWith" | "contains", [One(Text), One(Text)]) if is_method => One(Bool),
        (op::IN, [One(_), List(_, 0)]) => One(Bool),
        (op::IN, [One(a), List(b, _)])
        | (op::EQUALS | op::NOT_EQUALS | op::LESS | op::LESS_EQUALS, [One(a), One(b)])
        | (op::GREATER | op::GREATER_EQUALS, [One(a), One(b)]) => {
            a.with(*b).and(Some(One(Bool)))?
        }
        (op::CONDITIONAL, [One(Bool), One(a), One(b)]) => One(a.with(*b)?),
        (op::CONDITIONAL, [One(Bool), List(a, n), List(b, m)]) if a == b => List(*a, *n.max(m)),
        (op::ADD, [One(Text), One(Text)]) | (op::INDEX, [Headers, One(Text)]) => One(Text),
        (op::ADD | op::SUBSTRACT | op::MULTIPLY | op::DIVIDE, [One(a), One(b)]) => {
            One(a.with(*b).filter(number)?)
        }
        (op::NEGATE, [One(a)]) if number(a) => One(*a),
        (op::INDEX, [List(item, _), One(Int)]) => One(*item),
        (op::MODULO, [One(Int), One(Int)]) | ("size", [One(Text) | List(..) | Headers]) => One(Int),
        ("int", [One(Int | Double | Text)]) if !is_method => One(Int),
        ("double", [One(Int | Double | Text)]) if !is_method => One(Double),
        ("string", [One(_)]) if !is_method => One(Text),
        _ => return None,
    })
}

/// What someone who wrote a call that [`result`] refuses probably wanted.
pub(super) fn advice(name: &str, arguments: &[Type]) -> Option<String> {
    let has = |scalar| arguments.contains(&One(scalar));
    let has_number = has(Int) || has(Double);
    Some(match name {
        op::IN if arguments == [One(Text), One(Text)] => "write `text.contains(\"part\")`".into(),
        "startsWith" | "endsWith" | "contains" | "matches" => {
            format!("write `text.{name}(\"...\")`")
        }
        "size" if has_number => "`images` and `tools` are counts already".into(),
        op::LOGICAL_AND | op::LOGICAL_OR | op::LOGICAL_NOT | op::CONDITIONAL => COMPARE.into(),
        _ if has(Text) && has_number => {
            "a header is text: quote the number, or read the header with `int(...)`".into()
        }
        _ if has(Text) && has(Bool) => "`true` has no quotes, unless it is a header's text".into(),
        _ => return None,
    })
}

pub(super) const COMPARE: &str = "compare it, as in `images > 0` or `\"x-team\" in headers`";

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            One(Bool) => "a boolean",
            One(Int) => "a whole number",
            One(Double) => "a number",
            One(Text) => "text",
            List(Bool, _) => "a list of booleans",
            List(Int | Double, _) => "a list of numbers",
            List(Text, _) => "a list of texts",
            Headers => "the headers",
        })
    }
}
