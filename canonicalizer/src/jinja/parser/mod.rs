//! Jinja2's grammar, by recursive descent. This file has the cursor and what is known of names.

mod expression;
mod postfix;
mod statement;

use std::collections::HashMap;

use super::ast::{Name, Program, SPECIAL_NAMES, Symbol};
use super::lexer::Token;
use crate::python::{Fault, Result, fault, meter};

/// Dropping a tree recurses, so its height is bounded. Python gives up earlier.
const MAX_HEIGHT: usize = 200;

pub fn parse(mut tokens: Vec<(Token, u32)>) -> Result<Program> {
    tokens.reverse();
    let program = Program { body: vec![], names: vec![], macros: vec![], loops: vec![] };
    let mut parser = Parser {
        tokens,
        line: 1,
        program,
        symbols: HashMap::new(),
        seen_at_top: Vec::new(),
        mentions: Default::default(),
        unknown: Vec::new(),
        place: Place { top: true, conditional: false, in_loop: false },
        height: 0,
        links: 0,
    };
    for name in SPECIAL_NAMES {
        parser.symbol(name);
    }
    parser.program.body = parser.statements(&[]).map_err(|fault| fault.at(parser.line))?.0;
    parser.unknown.into_iter().next().map_or(Ok(parser.program), Err)
}

struct Parser {
    /// The next token is the last.
    tokens: Vec<(Token, u32)>,
    line: u32,
    program: Program,
    symbols: HashMap<String, Symbol>,
    /// By symbol: whether the top level has read or assigned it so far.
    seen_at_top: Vec<bool>,
    /// Which special names the innermost macro has read so far.
    mentions: [bool; SPECIAL_NAMES.len()],
    /// Unknown filters and tests that no condition guards. Jinja refuses such a template whole.
    unknown: Vec<Fault>,
    place: Place,
    height: usize,
    /// Lookups, calls, filters and inline conditions in the current tag.
    links: usize,
}

#[derive(Clone, Copy)]
struct Place {
    /// In the outermost scope, which an `if` does not leave.
    top: bool,
    /// Inside an `if` of the innermost scope.
    conditional: bool,
    in_loop: bool,
}

impl Parser {
    fn peek_at(&self, ahead: usize) -> &Token {
        self.tokens.iter().nth_back(ahead).map_or(&Token::End, |(token, _)| token)
    }

    fn peek(&self) -> &Token {
        self.peek_at(0)
    }

    fn next(&mut self) -> Token {
        let token;
        (token, self.line) = self.tokens.pop().unwrap_or((Token::End, self.line));
        token
    }

    /// Whether a token ahead is this operator or word.
    fn is_at(&self, ahead: usize, text: &str) -> bool {
        match self.peek_at(ahead) {
            Token::Mark(mark) => *mark == text,
            Token::Name(name) => name == text,
            _ => false,
        }
    }

    fn is(&self, text: &str) -> bool {
        self.is_at(0, text)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.is(text).then(|| self.next()).is_some()
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(unexpected(&self.next(), &format!("`{text}`"))) }
    }

    fn word(&mut self) -> Result<String> {
        match self.next() {
            Token::Name(name) => Ok(name),
            token => Err(unexpected(&token, "a name")),
        }
    }

    /// Items with commas between them, and perhaps one after, up to and including `close`.
    fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.is(close) {
            items.push(item(self)?);
            if !self.eat(",") {
                break;
            }
        }
        self.expect(close).map(|()| items)
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.height >= MAX_HEIGHT {
            return Err(fault!("it nests too deeply"));
        }
        self.height += 1;
        let parsed = meter::nested(|| parse(self));
        self.height -= 1;
        parsed
    }

    fn within<T>(&mut self, place: Place, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = std::mem::replace(&mut self.place, place);
        let parsed = parse(self);
        self.place = outer;
        parsed
    }

    fn in_scope<T>(
        &mut self,
        in_loop: bool,
        parse: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.within(Place { top: false, conditional: false, in_loop }, parse)
    }

    fn symbol(&mut self, name: &str) -> Symbol {
        *self.symbols.entry(name.to_owned()).or_insert_with(|| {
            self.program.names.push(Name { text: name.into(), hidden: false });
            self.seen_at_top.push(false);
            self.program.names.len() - 1
        })
    }

    fn note_read(&mut self, symbol: Symbol) {
        self.seen_at_top[symbol] |= self.place.top;
        if let Some(mentioned) = self.mentions.get_mut(symbol) {
            *mentioned = true;
        }
    }

    fn note_assignment(&mut self, symbol: Symbol) {
        if self.place.top && !std::mem::replace(&mut self.seen_at_top[symbol], true) {
            self.program.names[symbol].hidden = !self.place.conditional;
        }
    }
}

fn unexpected(token: &Token, wanted: &str) -> Fault {
    match token {
        Token::Name(name) => fault!("expected {wanted}, found `{name}`"),
        Token::Mark(mark) => fault!("expected {wanted}, found `{mark}`"),
        Token::Literal(value) => fault!("expected {wanted}, found {}", value.type_name()),
        Token::Text(_) | Token::End => fault!("expected {wanted}, found the end"),
    }
}
