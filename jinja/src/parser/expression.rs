//! Operators, loosest first. The order is Jinja's and not quite Python's: `~` binds tighter than
//! `+`, a sign tighter than `**`, which groups to the left, and a filter tighter than them all.

use super::{Parser, Place, unexpected};
use crate::ast::Expr;
use crate::lexer::Token;
use crate::python::numbers::Arithmetic;
use crate::python::operators::Comparison;
use crate::python::{Kind, Result, Value};

type Rule = fn(&mut Parser) -> Result<Expr>;

const COMPARISONS: [(&str, Comparison); 7] = [
    ("==", Comparison::Equal),
    ("!=", Comparison::NotEqual),
    ("<", Comparison::Less),
    ("<=", Comparison::LessOrEqual),
    (">", Comparison::Greater),
    (">=", Comparison::GreaterOrEqual),
    ("in", Comparison::In),
];
const SUMS: &[(&str, Arithmetic)] = &[("+", Arithmetic::Add), ("-", Arithmetic::Subtract)];
const PRODUCTS: &[(&str, Arithmetic)] = &[
    ("*", Arithmetic::Multiply),
    ("/", Arithmetic::Divide),
    ("//", Arithmetic::FloorDivide),
    ("%", Arithmetic::Modulo),
];

impl Parser {
    /// One item, or a tuple without parentheses.
    pub(super) fn tuple(&mut self, item: Rule) -> Result<Expr> {
        let first = item(self)?;
        if !self.is(",") {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.eat(",") && !["}}", "%}", ")"].iter().any(|end| self.is(end)) {
            items.push(item(self)?);
        }
        Ok(Expr::Seq(Kind::Tuple, items))
    }

    pub(super) fn expression(&mut self) -> Result<Expr> {
        self.nested(|parser| {
            let unknown = parser.unknown.len();
            let mut value = parser.or()?;
            while parser.eat("if") {
                parser.link()?;
                parser.unknown.truncate(unknown);
                value = parser.within(Place { conditional: true, ..parser.place }, |parser| {
                    let condition = parser.or()?;
                    let otherwise = parser.eat("else").then(|| parser.expression()).transpose()?;
                    let otherwise = otherwise.unwrap_or(Expr::Constant(Value::UNDEFINED));
                    Ok(Expr::Conditional(Box::new([condition, value, otherwise])))
                })?;
            }
            Ok(value)
        })
    }

    pub(super) fn or(&mut self) -> Result<Expr> {
        self.series("or", Self::and, |operands| Expr::Until(true, operands))
    }

    fn and(&mut self) -> Result<Expr> {
        self.series("and", Self::not, |operands| Expr::Until(false, operands))
    }

    fn not(&mut self) -> Result<Expr> {
        if self.eat("not") { Ok(Expr::Not(self.nested(Self::not)?.into())) } else { self.compare() }
    }

    fn compare(&mut self) -> Result<Expr> {
        let first = self.sum()?;
        let mut rest = Vec::new();
        loop {
            let comparison = if self.is_at(1, "in") && self.eat("not") && self.eat("in") {
                Comparison::NotIn
            } else if let Some((_, found)) = COMPARISONS.iter().find(|(mark, _)| self.eat(mark)) {
                *found
            } else {
                return Ok(if rest.is_empty() { first } else { Expr::Compare(first.into(), rest) });
            };
            rest.push((comparison, self.sum()?));
        }
    }

    fn sum(&mut self) -> Result<Expr> {
        self.arithmetic(SUMS, |parser| parser.series("~", Self::product, Expr::Concat))
    }

    fn product(&mut self) -> Result<Expr> {
        self.arithmetic(PRODUCTS, Self::power)
    }

    fn power(&mut self) -> Result<Expr> {
        self.arithmetic(&[("**", Arithmetic::Power)], |parser| {
            parser.nested(|parser| parser.signed().and_then(|value| parser.filtered(value)))
        })
    }

    fn signed(&mut self) -> Result<Expr> {
        let value = match [("-", -1), ("+", 1)].into_iter().find(|(mark, _)| self.eat(mark)) {
            Some((_, factor)) => Expr::Sign(factor, self.nested(Self::signed)?.into()),
            None => self.primary()?,
        };
        self.postfix(value)
    }

    fn series(&mut self, mark: &str, operand: Rule, join: fn(Vec<Expr>) -> Expr) -> Result<Expr> {
        let first = operand(self)?;
        if !self.is(mark) {
            return Ok(first);
        }
        let mut operands = vec![first];
        while self.eat(mark) {
            operands.push(operand(self)?);
        }
        Ok(join(operands))
    }

    fn arithmetic(&mut self, operators: &[(&str, Arithmetic)], operand: Rule) -> Result<Expr> {
        let first = operand(self)?;
        let mut rest = Vec::new();
        while let Some((_, operator)) = operators.iter().find(|(mark, _)| self.eat(mark)) {
            rest.push((*operator, operand(self)?));
        }
        Ok(if rest.is_empty() { first } else { Expr::Arithmetic(first.into(), rest) })
    }

    pub(super) fn primary(&mut self) -> Result<Expr> {
        Ok(match self.next() {
            Token::Name(name) if let Some(value) = constant(&name) => Expr::Constant(value),
            Token::Name(name) => {
                let symbol = self.symbol(&name);
                self.note_read(symbol);
                Expr::Name(symbol)
            }
            Token::Literal(Value::Str(first)) => {
                let mut text = first.to_string();
                while let Token::Literal(Value::Str(more)) = self.peek() {
                    text.push_str(more);
                    self.next();
                }
                Expr::Constant(text.into())
            }
            Token::Literal(number) => Expr::Constant(number),
            Token::Mark("(") if self.eat(")") => Expr::Seq(Kind::Tuple, Vec::new()),
            Token::Mark("(") => {
                let inner = self.tuple(Self::expression)?;
                self.expect(")").map(|()| inner)?
            }
            Token::Mark("[") => Expr::Seq(Kind::List, self.list("]", Self::expression)?),
            Token::Mark("{") => Expr::Dict(self.list("}", |parser| {
                let key = parser.expression()?;
                parser.expect(":")?;
                Ok((key, parser.expression()?))
            })?),
            token => return Err(unexpected(&token, "an expression")),
        })
    }
}

pub fn constant(name: &str) -> Option<Value> {
    match name {
        "true" | "True" => Some(true.into()),
        "false" | "False" => Some(false.into()),
        "none" | "None" => Some(Value::None),
        _ => None,
    }
}
