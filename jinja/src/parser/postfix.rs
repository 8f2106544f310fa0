//! What may follow a value: attributes, subscripts, calls, filters and tests.

use super::{Parser, unexpected};
use crate::ast::{Applied, Arguments, Expr, Passing};
use crate::builtins::filters::{self, Filter};
use crate::builtins::predicates;
use crate::lexer::Token;
use crate::python::{Result, Value, exception};

/// Each link of a chain puts all that came before it one level deeper, so links are counted over a
/// whole tag rather than by nesting.
const MAX_LINKS: usize = 500;

impl Parser {
    pub(super) fn postfix(&mut self, mut value: Expr) -> Result<Expr> {
        loop {
            value = if self.eat(".") {
                match self.next() {
                    Token::Name(name) => Expr::Attribute(value.into(), name.into()),
                    Token::Literal(index @ Value::Int(_)) => {
                        Expr::Item(value.into(), Expr::Constant(index).into())
                    }
                    token => return Err(unexpected(&token, "a name or an index")),
                }
            } else if self.eat("[") {
                let subscript = self.subscript(value)?;
                self.expect("]").map(|()| subscript)?
            } else if self.is("(") {
                Expr::Call(value.into(), self.arguments()?)
            } else {
                return Ok(value);
            };
            self.link()?;
        }
    }

    pub(super) fn filtered(&mut self, mut value: Expr) -> Result<Expr> {
        loop {
            value = if self.eat("|") {
                Expr::Filter(value.into(), self.filter()?)
            } else if self.eat("is") {
                self.test(value)?
            } else if self.is("(") {
                Expr::Call(value.into(), self.arguments()?)
            } else {
                return Ok(value);
            };
            self.link()?;
        }
    }

    pub(super) fn link(&mut self) -> Result<()> {
        self.links += 1;
        if self.links > MAX_LINKS {
            return Err(exception!("one tag has more than {MAX_LINKS} lookups, calls and filters"));
        }
        Ok(())
    }

    fn subscript(&mut self, value: Expr) -> Result<Expr> {
        let bound = |parser: &mut Self| match parser.is(":") || parser.is("]") {
            true => Ok(Expr::Constant(Value::None)),
            false => parser.expression(),
        };
        let start = if self.is(":") { bound(self)? } else { self.expression()? };
        if !self.eat(":") {
            return Ok(Expr::Item(value.into(), start.into()));
        }
        let stop = bound(self)?;
        self.eat(":");
        Ok(Expr::Slice(value.into(), Box::new([start, stop, bound(self)?])))
    }

    /// The arguments in parentheses, if there are any.
    fn arguments(&mut self) -> Result<Arguments> {
        if !self.eat("(") {
            return Ok(Vec::new());
        }
        let mut only_positional = true;
        self.list(")", |parser| {
            let passing = if parser.eat("*") {
                Passing::Items
            } else if parser.eat("**") {
                Passing::Entries
            } else if parser.is_at(1, "=") {
                let name = parser.word()?;
                parser.next();
                Passing::Keyword(name.into())
            } else if only_positional {
                Passing::Positional
            } else {
                return Err(exception!("a positional argument follows a keyword argument"));
            };
            only_positional = matches!(passing, Passing::Positional);
            Ok((passing, parser.expression()?))
        })
    }

    pub(super) fn filters(&mut self) -> Result<Vec<Applied<Filter>>> {
        std::iter::from_fn(|| self.eat("|").then(|| self.filter())).collect()
    }

    pub(super) fn filter(&mut self) -> Result<Applied<Filter>> {
        let (name, function) = self.function("filter", filters::find)?;
        Ok(Applied { name, function, arguments: self.arguments()? })
    }

    fn test(&mut self, value: Expr) -> Result<Expr> {
        let negated = self.eat("not");
        let (name, function) = self.function("test", predicates::find)?;
        // `is equalto 3` needs no parentheses, so whatever could be an argument is one.
        let has_bare_argument = match self.peek() {
            Token::Name(word) if word == "is" => return Err(exception!("tests cannot be chained")),
            Token::Name(word) => !["else", "or", "and"].contains(&word.as_str()),
            token => matches!(token, Token::Literal(_) | Token::Mark("[" | "{")),
        };
        let arguments = if has_bare_argument {
            let argument = self.primary()?;
            vec![(Passing::Positional, self.postfix(argument)?)]
        } else {
            self.arguments()?
        };
        let test = Expr::Test(value.into(), Applied { name, function, arguments });
        Ok(if negated { Expr::Not(test.into()) } else { test })
    }

    fn function<F>(
        &mut self,
        kind: &str,
        find: fn(&str) -> Option<F>,
    ) -> Result<(String, Option<F>)> {
        let mut name = self.word()?;
        while self.eat(".") {
            name.push('.');
            name.push_str(&self.word()?);
        }
        let function = find(&name);
        if function.is_none() && !self.place.conditional {
            self.unknown.push(exception!("unknown {kind} `{name}`").at(self.line));
        }
        Ok((name, function))
    }
}
