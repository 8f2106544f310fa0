//! Cuts a template into text and the tokens of its tags, applying Jinja's white space rules.

use crate::literal;
use crate::python::strings::is_space;
use crate::python::{Result, Value, exception};

/// Longest first, so that `**` is not read as two `*`.
const OPERATORS: [&str; 26] = [
    "**", "//", "==", "!=", ">=", "<=", "+", "-", "/", "*", "%", "~", "[", "]", "(", ")", "{", "}",
    ">", "<", "=", ".", ":", "|", ",", ";",
];

#[derive(Clone)]
pub enum Token {
    Text(String),
    Name(String),
    /// A string or a number.
    Literal(Value),
    /// An operator, or one of `{{`, `}}`, `{%` and `%}`.
    Mark(&'static str),
    End,
}

/// The tokens, each with its line. The last is [`Token::End`].
pub fn tokenize(source: &str) -> Result<Vec<(Token, u32)>> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rest = source.strip_suffix('\n').unwrap_or(&source);
    let mut lexer = Lexer { rest, previous: '\n', line: 1, tokens: Vec::new() };
    lexer.run().map_err(|error| error.at(lexer.line))?;
    lexer.push(Token::End);
    Ok(lexer.tokens)
}

struct Lexer<'a> {
    rest: &'a str,
    previous: char,
    line: u32,
    tokens: Vec<(Token, u32)>,
}

impl<'a> Lexer<'a> {
    fn push(&mut self, token: Token) {
        self.tokens.push((token, self.line));
    }

    fn advance(&mut self, bytes: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(bytes);
        self.line += taken.matches('\n').count() as u32;
        self.previous = taken.chars().next_back().unwrap_or(self.previous);
        taken
    }

    fn advance_to(&mut self, rest: &str) -> &'a str {
        self.advance(self.rest.len() - rest.len())
    }

    fn run(&mut self) -> Result<()> {
        loop {
            let mut braces = self.rest.match_indices('{').map(|(at, _)| at);
            let Some(at) = braces.find(|at| self.rest[at + 1..].starts_with(['{', '%', '#']))
            else {
                let text = self.advance(self.rest.len());
                self.push_text(text);
                return Ok(());
            };
            self.text_before_tag(at);
            if let Some(after) = raw_tag(self.rest, "raw") {
                self.raw(after)?;
                continue;
            }
            let open = self.advance(2);
            self.advance(usize::from(self.rest.starts_with(['-', '+'])));
            match open {
                "{{" => self.tag("{{", "}}")?,
                "{%" => self.tag("{%", "%}")?,
                _ => self.comment()?,
            }
        }
    }

    fn push_text(&mut self, text: &str) {
        if !text.is_empty() {
            self.push(Token::Text(text.to_owned()));
        }
    }

    /// Takes the text up to a tag, less the white space that the tag removes.
    fn text_before_tag(&mut self, at: usize) {
        let starts_line = self.previous == '\n';
        let text = self.advance(at);
        let line = text.rfind('\n').map_or(0, |at| at + 1);
        let sign = &self.rest[2..];
        let strips_indent = !sign.starts_with('+') && !self.rest.starts_with("{{");
        self.push_text(if sign.starts_with('-') {
            text.trim_end_matches(is_space)
        } else if strips_indent && (line > 0 || starts_line) && text[line..].chars().all(is_space) {
            &text[..line]
        } else {
            text
        });
    }

    fn comment(&mut self) -> Result<()> {
        let end = self.rest.find("#}").ok_or_else(|| exception!("a comment has no end"))?;
        self.advance(end - usize::from(self.rest[..end].ends_with(['-', '+'])));
        self.advance_to(after_close(self.rest, "#}").unwrap_or_default());
        Ok(())
    }

    fn raw(&mut self, after: &str) -> Result<()> {
        self.advance_to(after);
        let mut tags = self.rest.match_indices("{%");
        let end = tags.find_map(|(at, _)| Some((at, raw_tag(&self.rest[at..], "endraw")?)));
        let (at, after) = end.ok_or_else(|| exception!("a raw block has no end"))?;
        self.text_before_tag(at);
        self.advance_to(after);
        Ok(())
    }

    fn tag(&mut self, open: &'static str, close: &'static str) -> Result<()> {
        self.push(Token::Mark(open));
        // Inside brackets, `}}` is two operators. The parser checks that brackets match.
        let mut brackets = 0;
        loop {
            self.advance_to(self.rest.trim_start_matches(is_space));
            if let Some(after) = after_close(self.rest, close).filter(|_| brackets <= 0) {
                self.push(Token::Mark(close));
                self.advance_to(after);
                return Ok(());
            }
            let token = self.token(close)?;
            brackets += match token {
                Token::Mark("(" | "[" | "{") => 1,
                Token::Mark(")" | "]" | "}") => -1,
                _ => 0,
            };
            self.push(token);
        }
    }

    fn token(&mut self, close: &str) -> Result<Token> {
        let first =
            self.rest.chars().next().ok_or_else(|| exception!("a tag lacks its `{close}`"))?;
        let (token, length) = if first.is_ascii_digit() {
            // In `pairs.0.1`, `0.1` is two indices.
            let (number, length) = literal::number(self.rest, self.previous != '.')?;
            (Token::Literal(number), length)
        } else if first == '"' || first == '\'' {
            let (string, length) = literal::string(self.rest, first)?;
            (Token::Literal(string.into()), length)
        } else if first.is_alphabetic() || first == '_' {
            let name = self.rest.split(|c: char| !c.is_alphanumeric() && c != '_').next();
            name.map(|name| (Token::Name(name.into()), name.len())).unwrap_or((Token::End, 0))
        } else {
            let operator = OPERATORS.into_iter().find(|operator| self.rest.starts_with(operator));
            let operator = operator.ok_or_else(|| exception!("unexpected character {first:?}"))?;
            (Token::Mark(operator), operator.len())
        };
        self.advance(length);
        Ok(token)
    }
}

/// If `text` begins with a tag's end, what follows it and the white space that it removes.
fn after_close<'a>(text: &'a str, close: &str) -> Option<&'a str> {
    let after = text.strip_prefix(['-', '+']).unwrap_or(text).strip_prefix(close)?;
    match (text.as_bytes()[0], close) {
        (b'-', _) => Some(after.trim_start_matches(is_space)),
        (b'+', "}}") => None,
        (b'+', _) | (_, "}}") => Some(after),
        _ => Some(after.strip_prefix('\n').unwrap_or(after)),
    }
}

/// If `text` begins with `{% raw %}` or `{% endraw %}`, what follows.
fn raw_tag<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let inside = text.strip_prefix("{%")?;
    let inside = inside.strip_prefix(['-', '+']).unwrap_or(inside).trim_start_matches(is_space);
    let close = inside.strip_prefix(name)?.trim_start_matches(is_space);
    // Unlike every other block tag, `{% raw %}` keeps the newline after it.
    close.strip_prefix("%}").filter(|_| name == "raw").or_else(|| after_close(close, "%}"))
}
