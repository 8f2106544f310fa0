//! Tags.

use super::{Parser, Place, unexpected};
use crate::ast::{Block, Expr, Loop, Macro, Statement, Symbol, Target};
use crate::lexer::Token;
use crate::python::{Result, exception};

impl Parser {
    /// Statements up to one of the tags in `ends`, or to the template's end if there are none.
    /// Also gives the name of that tag, whose rest is left to the caller.
    pub(super) fn statements(&mut self, ends: &[&str]) -> Result<(Block, String)> {
        let mut block = Vec::new();
        loop {
            let token = self.next();
            let line = self.line;
            self.links = 0;
            let statement = match (token, ends.last()) {
                (Token::Text(text), _) => Statement::Text(text),
                (Token::Mark("{{"), _) => {
                    let value = self.tuple(Self::expression)?;
                    self.expect("}}")?;
                    Statement::Print(value)
                }
                (Token::Mark("{%"), _) => {
                    let tag = self.word()?;
                    if ends.contains(&tag.as_str()) {
                        return Ok((block, tag));
                    }
                    let statement = self.nested(|parser| parser.tag(&tag))?;
                    self.expect("%}")?;
                    statement
                }
                (_, None) => return Ok((block, String::new())),
                (token, Some(end)) => return Err(unexpected(&token, &format!("`{end}`"))),
            };
            block.push((statement, line));
        }
    }

    /// Closes the current tag, and reads the statements that it governs.
    fn body(&mut self, ends: &[&str]) -> Result<(Block, String)> {
        self.eat(":");
        self.expect("%}")?;
        self.statements(ends)
    }

    fn body_in(&mut self, place: Place, ends: &[&str]) -> Result<(Block, String)> {
        let (mut block, end) = self.within(place, |parser| parser.body(ends))?;
        block.insert(0, (Statement::Hide(place.scope), self.line));
        Ok((block, end))
    }

    fn scoped_body(&mut self, in_loop: bool, end: &str) -> Result<Block> {
        let place = self.inner(in_loop);
        Ok(self.body_in(place, &[end])?.0)
    }

    fn tag(&mut self, name: &str) -> Result<Statement> {
        let in_loop = self.place.in_loop;
        Ok(match name {
            "if" => self.within(Place { conditional: true, ..self.place }, Self::if_tag)?,
            "for" => self.for_tag()?,
            "set" => self.set_tag()?,
            "with" => self.with_tag()?,
            "macro" => {
                let name = self.target_name()?;
                self.note_assignment(name);
                self.expect("(")?;
                let place = self.inner(false);
                let parameters = self.within(place, Self::parameters)?;
                Statement::Macro(name, self.macro_body(place, parameters, "endmacro")?)
            }
            "call" => {
                let place = self.inner(false);
                let parameters =
                    if self.eat("(") { self.within(place, Self::parameters)? } else { Vec::new() };
                let Expr::Call(callee, arguments) = self.expression()? else {
                    return Err(exception!("`call` needs a call"));
                };
                Statement::Call(*callee, arguments, self.macro_body(place, parameters, "endcall")?)
            }
            "filter" => {
                let mut filters = vec![self.filter()?];
                filters.extend(self.filters()?);
                Statement::Capture(None, filters, self.scoped_body(in_loop, "endfilter")?)
            }
            // It marks the assistant's tokens for training, and only adds a scope.
            "generation" => Statement::With(Vec::new(), self.scoped_body(false, "endgeneration")?),
            "print" => Statement::Print(self.expression()?),
            "break" | "continue" if !in_loop => {
                return Err(exception!("`{name}` is outside a loop"));
            }
            "break" => Statement::Break,
            "continue" => Statement::Continue,
            _ => return Err(exception!("unknown or unsupported tag `{name}`")),
        })
    }

    fn if_tag(&mut self) -> Result<Statement> {
        let mut branches = Vec::new();
        loop {
            let condition = self.tuple(Self::or)?;
            let (block, end) = self.body(&["elif", "else", "endif"])?;
            branches.push((condition, block));
            match end.as_str() {
                "elif" => {}
                "else" => return Ok(Statement::If(branches, self.body(&["endif"])?.0)),
                _ => return Ok(Statement::If(branches, Vec::new())),
            }
        }
    }

    fn for_tag(&mut self) -> Result<Statement> {
        let target = self.target(false)?;
        self.expect("in")?;
        let items = self.tuple(Self::or)?;
        let place = self.inner(false);
        let condition = self.eat("if").then(|| self.within(place, Self::expression)).transpose()?;
        let recursive = self.eat("recursive");
        let place = self.inner(true);
        self.note_target(&target, place.scope, false);
        let (body, end) = self.body_in(place, &["else", "endfor"])?;
        let in_loop = self.place.in_loop && !recursive;
        let otherwise =
            if end == "else" { self.scoped_body(in_loop, "endfor")? } else { Vec::new() };
        self.program.loops.push(Loop { target, items, condition, recursive, body, otherwise });
        Ok(Statement::For(self.program.loops.len() - 1))
    }

    fn set_tag(&mut self) -> Result<Statement> {
        let target = self.target(true)?;
        let value = self.eat("=").then(|| self.tuple(Self::expression)).transpose()?;
        self.note_target(&target, self.place.scope, !self.place.conditional);
        Ok(match value {
            Some(value) => Statement::Set(target, value),
            None => {
                let filters = self.filters()?;
                Statement::Capture(
                    Some(target),
                    filters,
                    self.scoped_body(self.place.in_loop, "endset")?,
                )
            }
        })
    }

    fn with_tag(&mut self) -> Result<Statement> {
        let (mut bindings, place) = (Vec::new(), self.inner(self.place.in_loop));
        while !self.is("%}") {
            if !bindings.is_empty() {
                self.expect(",")?;
            }
            let target = self.target(false)?;
            self.note_target(&target, place.scope, false);
            self.expect("=")?;
            bindings.push((target, self.expression()?));
        }
        Ok(Statement::With(bindings, self.body_in(place, &["endwith"])?.0))
    }

    fn parameters(&mut self) -> Result<Vec<(Symbol, Option<Expr>)>> {
        let parameters = self.list(")", |parser| {
            let name = parser.target_name()?;
            parser.scopes.mention(parser.place.scope, name, false);
            let default = parser.eat("=").then(|| parser.expression());
            Ok((name, default.transpose()?))
        })?;
        if !parameters.is_sorted_by_key(|(_, default)| default.is_some()) {
            return Err(exception!("a parameter without a default follows one with a default"));
        }
        Ok(parameters)
    }

    fn macro_body(
        &mut self,
        place: Place,
        parameters: Vec<(Symbol, Option<Expr>)>,
        end: &str,
    ) -> Result<usize> {
        let outer = std::mem::take(&mut self.mentions);
        let (body, _) = self.body_in(place, &[end])?;
        let mut mentions = self.mentions;
        self.mentions = std::array::from_fn(|symbol| outer[symbol] || mentions[symbol]);
        for (symbol, mentioned) in mentions.iter_mut().enumerate() {
            *mentioned &= parameters.iter().all(|(name, _)| *name != symbol);
        }
        self.program.macros.push(Macro { parameters, mentions, body });
        Ok(self.program.macros.len() - 1)
    }

    fn target(&mut self, allow_attribute: bool) -> Result<Target> {
        let mut targets = Vec::new();
        loop {
            let target = if self.eat("(") {
                let inner = self.nested(|parser| parser.target(false))?;
                self.expect(")").map(|()| inner)?
            } else {
                let name = self.target_name()?;
                match allow_attribute && self.eat(".") {
                    true => Target::Attribute(name, self.word()?.into()),
                    false => Target::Name(name),
                }
            };
            let comma = self.eat(",");
            if !comma && targets.is_empty() {
                return Ok(target);
            }
            targets.push(target);
            if !comma || self.is(")") {
                return Ok(Target::Tuple(targets));
            }
        }
    }

    fn target_name(&mut self) -> Result<Symbol> {
        let name = self.word()?;
        match super::expression::constant(&name) {
            Some(_) => Err(exception!("cannot assign to `{name}`")),
            None => Ok(self.symbol(&name)),
        }
    }

    fn note_target(&mut self, target: &Target, scope: usize, hides: bool) {
        match target {
            Target::Name(name) => self.scopes.mention(scope, *name, hides),
            Target::Attribute(name, _) => self.note_read(*name),
            Target::Tuple(targets) => {
                targets.iter().for_each(|target| self.note_target(target, scope, hides))
            }
        }
    }
}
