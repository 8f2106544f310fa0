//! Jinja2's grammar, by recursive descent. This file has the cursor and what is known of names.

mod expression;
mod postfix;
mod scopes;
mod statement;

use std::collections::HashMap;

use crate::ast::{Program, SPECIAL_NAMES, Statement, Symbol};
use crate::lexer::Token;
use crate::python::{Exception, Result, exception, meter};
use scopes::Scopes;

/// Dropping a tree recurses, so its height is bounded. Python gives up earlier.
const MAX_HEIGHT: usize = 200;

pub fn parse(mut tokens: Vec<(Token, u32)>) -> Result<Program> {
    tokens.reverse();
    let program =
        Program { body: vec![], names: vec![], hidden: vec![], macros: vec![], loops: vec![] };
    let mut scopes = Scopes::default();
    let top = scopes.open(None);
    let mut parser = Parser {
        tokens,
        line: 1,
        program,
        symbols: HashMap::new(),
        scopes,
        mentions: Default::default(),
        unknown: Vec::new(),
        place: Place { scope: top, conditional: false, in_loop: false },
        height: 0,
        links: 0,
    };
    for name in SPECIAL_NAMES {
        parser.symbol(name);
    }
    parser.program.body = parser.statements(&[]).map_err(|error| error.at(parser.line))?.0;
    parser.program.body.insert(0, (Statement::Hide(top), 1));
    parser.program.hidden = parser.scopes.hidden();
    parser.unknown.into_iter().next().map_or(Ok(parser.program), Err)
}

struct Parser {
    /// The next token is the last.
    tokens: Vec<(Token, u32)>,
    line: u32,
    program: Program,
    symbols: HashMap<String, Symbol>,
    scopes: Scopes,
    /// Which special names the innermost macro has read so far.
    mentions: [bool; SPECIAL_NAMES.len()],
    /// Unknown filters and tests that no condition guards. Jinja refuses such a template whole.
    unknown: Vec<Exception>,
    place: Place,
    height: usize,
    /// Lookups, calls, filters and inline conditions in the current tag.
    links: usize,
}

#[derive(Clone, Copy)]
struct Place {
    scope: usize,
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
            return Err(exception!("it nests too deeply"));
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

    /// A new scope inside the current one.
    fn inner(&mut self, in_loop: bool) -> Place {
        Place { scope: self.scopes.open(Some(self.place.scope)), conditional: false, in_loop }
    }

    fn symbol(&mut self, name: &str) -> Symbol {
        *self.symbols.entry(name.to_owned()).or_insert_with(|| {
            self.program.names.push(name.into());
            self.program.names.len() - 1
        })
    }

    fn note_read(&mut self, symbol: Symbol) {
        self.scopes.mention(self.place.scope, symbol, false);
        if let Some(mentioned) = self.mentions.get_mut(symbol) {
            *mentioned = true;
        }
    }

    fn note_assignment(&mut self, symbol: Symbol) {
        self.scopes.mention(self.place.scope, symbol, !self.place.conditional);
    }
}

fn unexpected(token: &Token, wanted: &str) -> Exception {
    match token {
        Token::Name(name) => exception!("expected {wanted}, found `{name}`"),
        Token::Mark(mark) => exception!("expected {wanted}, found `{mark}`"),
        Token::Literal(value) => exception!("expected {wanted}, found {}", value.type_name()),
        Token::Text(_) | Token::End => exception!("expected {wanted}, found the end"),
    }
}
